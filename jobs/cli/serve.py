"""`rollmesh serve`."""

from typing import Annotated

import typer

from rollmesh.jobs.cli.eval import Weights, resolve_for
from rollmesh.jobs.cli.options import Files, Overrides, PrintConfig, Terminal, console_for


def serve(
    overrides: Overrides = None,
    config: Files = None,
    name: Annotated[str | None, typer.Option(help="For engine.attach. By default that key, or else policy.")] = None,
    checkpoint: Weights = "last",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Of the OpenAI API. By default 8000, or else a free one.")
    ] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token in ROLLMESH_API_KEY.")] = "127.0.0.1",
    print_config: PrintConfig = False,
) -> None:
    """Keep a Policy up until stopped, for runs to attach to and for any OpenAI client."""
    from rollmesh.config import load_config

    files, overrides = config or [], overrides or []
    # Unlike `eval`, this takes nothing from the default folder's run unless it is asked for a checkpoint.
    of_a_run = checkpoint not in ("last", "base") or any(text.startswith("run.dir=") for text in overrides)
    of_a_run = of_a_run or bool(load_config(files, overrides, training=False).run.dir)
    resolved = resolve_for(checkpoint, files, overrides, print_config, stored=of_a_run, plays=False)
    from rollmesh.web.server import Access

    access = Access.at(host, "ROLLMESH_API_KEY", "use your model")
    from rollmesh.cluster.policy_server import run

    name = (resolved.engine.attach or "policy") if name is None else name
    with run.listen(access, port) as listener:
        run.serve(resolved, name, access, listener, console_for(resolved), Terminal.divert, checkpoint)
