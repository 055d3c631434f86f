"""`rollmesh eval`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from rollmesh.jobs.cli.options import Files, Overrides, PrintConfig, Terminal, console_for, resolve

if TYPE_CHECKING:
    from rollmesh.config import Config

Weights = Annotated[
    str,
    typer.Option("--checkpoint", help="Of the run: last, best or a step. Or a checkpoint's folder; or base, for none."),
]


def evaluate(
    overrides: Overrides = None,
    config: Files = None,
    checkpoint: Weights = "last",
    url: Annotated[str | None, typer.Option(help="An OpenAI-compatible server to evaluate, as engine.url.")] = None,
    print_config: PrintConfig = False,
) -> None:
    """Evaluate the run in run.dir, a checkpoint or a server; with none of them, the model as it is."""
    server = [] if url is None else ["engine.attach=null", f"engine.url={json.dumps(url)}"]
    resolved = resolve_for(checkpoint, config or [], [*(overrides or []), *server], print_config)
    from rollmesh.cluster import launch

    launch.evaluate(resolved, console_for(resolved), Terminal.on_logs(resolved), checkpoint)


def resolve_for(
    which: str, files: list[str], overrides: list[str], show: bool, stored: bool = True, plays: bool = True
) -> "Config":
    """The given config, on top of what is known about the weights that `which` picks."""
    from rollmesh.driver.checkpoint_choice import as_path, run_of
    from rollmesh.store.folder import find_checkpoint
    from rollmesh.store.s3.client import shown

    if not files:  # the Policy that a run was trained on is an address of that day, and no part of the run
        overrides = ["engine.attach=null", *overrides]
    if not (path := as_path(which)):
        return resolve(files, overrides, show, stored=stored, plays=plays)
    found = find_checkpoint(path, lambda _: None)  # first, since this also brings a run's small files from S3
    if run := run_of(path):
        return resolve([str(run / "config.yaml"), *files], [f"run.dir={shown(run)}", *overrides], show, plays=plays)
    model = [f"model.path={found.model}"] if found.model else []  # copied out of its run, it still knows its model
    adapter = found.adapter.describe().split() if found.adapter else []
    return resolve(files, [*model, *adapter, *overrides], show, plays=plays)
