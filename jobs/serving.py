"""`rollmesh serve`. The scripts beside this file put their folder on the path, where a serve.py would shadow one."""

from typing import Annotated

import typer

from rollmesh.jobs.common import Files, Overrides, PrintConfig, Terminal, console_for
from rollmesh.jobs.evaluate import Weights, resolve_for


def serve(
    overrides: Overrides = None,
    config: Files = None,
    name: Annotated[str | None, typer.Option(help="For engine.attach. By default that key, or else policy.")] = None,
    checkpoint: Weights = "last",
    print_config: PrintConfig = False,
) -> None:
    """Keep a Policy up until stopped, for training and evaluation to attach to."""
    files, overrides = config or [], overrides or []
    of_a_run = checkpoint not in ("last", "base") or bool(files) or any(one.startswith("run.dir=") for one in overrides)
    resolved = resolve_for(checkpoint, files, overrides, print_config, stored=of_a_run)
    from rollmesh.cluster import serving

    name = (resolved.engine.attach or "policy") if name is None else name
    serving.serve(resolved, name, console_for(resolved), Terminal.divert, checkpoint)
