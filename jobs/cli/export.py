"""`rollmesh export`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollmesh.errors import InputError
from rollmesh.jobs.cli.options import Files, Overrides, PrintConfig, Which, console_for, resolve

if TYPE_CHECKING:
    from rollmesh.utils.console import Console


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


class Episodes(StrEnum):
    TRAIN = "train"
    EVAL = "eval"
    ALL = "all"


def export(
    overrides: Overrides = None,
    config: Files = None,
    checkpoint: Which = "last",
    out: Annotated[str | None, typer.Option(help="A new folder; by default export/step-N in run.dir.")] = None,
    dtype: Dtype = Dtype.FLOAT32,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a LoRA adapter alone, and not merged.")] = False,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Send the model to the Hugging Face hub.")] = None,
    public: Annotated[bool, typer.Option("--public", help="With --push: not as a private repository.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="With --push: over the model that is there.")] = False,
    chat: Annotated[str | None, typer.Option(metavar="FILE", help="Write successful episodes as chat data.")] = None,
    episodes: Annotated[Episodes | None, typer.Option(help="With --chat; by default train, or a folder's own.")] = None,
    unique: Annotated[bool, typer.Option("--unique", help="With --chat: each conversation only once.")] = False,
    print_config: PrintConfig = False,
) -> None:
    """Write a checkpoint of the run in run.dir as a folder that from_pretrained loads, or its episodes as chat data."""
    if "" in (out, push, chat):
        raise InputError("--out, --push and --chat each need a name")
    if (public or replace) and not push:
        raise InputError("--public and --replace go with --push")
    if (episodes or unique) and not chat:
        raise InputError("--episodes and --unique go with --chat")
    resolved = resolve(config, overrides, print_config, stored=True, plays=False)
    from rollmesh.store.folder import find_checkpoint
    from rollmesh.store.outputs import check_new, deliver, scratch
    from rollmesh.store.paths import durable, run_dir
    from rollmesh.store.s3.client import shown

    console, folder = console_for(resolved), run_dir(resolved)
    if chat:
        check_new(durable(chat), "--chat", folder=False)
        if not (out or push or adapter):
            return _export_chats(folder, durable(chat), episodes, unique, console)
    from rollmesh.jobs.cli.push import Push
    from rollmesh.store.export import export_model

    hub = Push(push, public, replace) if push else None
    found = find_checkpoint(folder, console.warn, checkpoint)
    name = found.path.name + ("-adapter" if adapter else "")
    target = durable(out) if out else None if hub else folder / "export" / name
    if target:
        check_new(target, "--out", folder=True)
    if chat:
        _export_chats(folder, durable(chat), episodes, unique, console)
    with scratch(target) as made:
        export_model(found, made, dtype, adapter_only=adapter, settings=resolved.model)
        if target:
            made = deliver(made, target)
            console.say(f"exported step {found.step} to {shown(target)}")
        if hub:
            console.say(f"pushed step {found.step} to {hub.send(made, f'Upload step {found.step}')}")


def _export_chats(path: Path, target: Path, episodes: Episodes | None, unique: bool, console: "Console") -> None:
    from rollmesh.store.chats import write_chats
    from rollmesh.store.folder import RunFolder
    from rollmesh.store.outputs import deliver, scratch
    from rollmesh.store.s3.client import shown

    folder = RunFolder(path, console.warn)
    if not (kind := folder.kind()):
        raise InputError(f"run.dir: {folder.name} holds no run")
    # A training run's evaluation items are held out, so training on them must be asked for.
    sides = ["train", "eval"] if episodes == Episodes.ALL else [str(episodes or kind)]
    with scratch(target) as made:
        if not (count := write_chats(path, sides, made, unique)):
            raise InputError(f"{folder.name} has no successful {' or '.join(sides)} episode")
        deliver(made, target)
    console.say(f"wrote {count} successful episode(s) to {shown(target)}")
