"""`rollmesh view`."""

from typing import Annotated

import typer

from rollmesh.jobs.cli.options import Terminal


def view(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUNS]...", help="Runs, folders of them, or s3:// runs. Default: runs"),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8600,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token in ROLLMESH_VIEW_TOKEN.")] = "127.0.0.1",
) -> None:
    """Show runs, live or finished, as web pages."""
    import asyncio
    from contextlib import suppress

    from rollmesh.errors import Interrupted
    from rollmesh.utils.shutdown import Stopper
    from rollmesh.viewer.app import TOKEN_VARIABLE, make_app
    from rollmesh.viewer.run_index import RunIndex
    from rollmesh.web.server import Access, serving, url_of

    access = Access.at(host, TOKEN_VARIABLE, "read your runs")
    index = RunIndex.of(runs or ["runs"])
    app, count = make_app(index, access), len(index.runs())

    async def main() -> None:
        stopper = Stopper.on_signals()
        with access.listen(port) as listener:
            async with serving(app, listener) as server:
                password = f", with {TOKEN_VARIABLE} as the password" if access.token else ""
                print(f"viewing {count} run(s) at {url_of(listener)}{password}\nCtrl-C stops it", file=Terminal.out)
                await stopper.unless_asked(asyncio.shield(server))

    with suppress(Interrupted):  # the way to stop it
        asyncio.run(main())
