"""`rollmesh proxy`."""

from typing import Annotated

import typer

from rollmesh.errors import InputError
from rollmesh.jobs.cli.options import Files, Overrides, PrintConfig, Terminal, console_for, resolve

_MAX_IDLE = 86_400


def proxy(
    overrides: Overrides = None,
    config: Files = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8700,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token in ROLLMESH_PROXY_TOKEN.")] = "127.0.0.1",
    idle: Annotated[float, typer.Option(help="Seconds without a request after which a session expires.")] = 300,
    print_config: PrintConfig = False,
) -> None:
    """Serve the tasks over HTTP, with no model, under the machine locks that training uses."""
    if not 0 < idle <= _MAX_IDLE:
        raise InputError(f"--idle is {idle:g}; give seconds, above 0 and up to {_MAX_IDLE}")
    resolved = resolve(config, overrides, print_config)
    from rollmesh.serve.api.auth import proxy_access

    access = proxy_access(host)
    from rollmesh.cluster import env_server

    env_server.proxy(resolved, access, port, idle, console_for(resolved), Terminal.divert)
