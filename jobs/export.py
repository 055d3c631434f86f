"""`rollmesh export`."""

from enum import StrEnum
from typing import Annotated

import typer

from rollmesh.jobs.common import Files, Overrides, PrintConfig, Which, console_for, resolve


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


def export(
    overrides: Overrides = None,
    config: Files = None,
    checkpoint: Which = "last",
    out: Annotated[str | None, typer.Option(help="A new folder; by default export/step-N in run.dir.")] = None,
    dtype: Dtype = Dtype.FLOAT32,
    print_config: PrintConfig = False,
) -> None:
    """Write a checkpoint of the run in run.dir as a folder that from_pretrained loads."""
    resolved = resolve(config, overrides, print_config, stored=True)
    from rollmesh.export import export_model
    from rollmesh.store.folder import find_checkpoint
    from rollmesh.store.paths import durable, run_dir

    console, folder = console_for(resolved), run_dir(resolved)
    found = find_checkpoint(folder, console.warn, checkpoint)
    target = durable(out) if out else folder / "export" / found.path.name
    export_model(found, target, dtype, resolved.model.processor_kwargs)
    console.say(f"exported step {found.step} to {target}")
