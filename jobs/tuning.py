"""`rollmesh sweep`."""

from typing import Annotated

import typer

from rollmesh.jobs.common import Files, Overrides, PrintConfig, Terminal

Grid = Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,...", help="Try each value. May be repeated.")]


def sweep(
    overrides: Overrides = None, config: Files = None, grid: Grid = None, print_config: PrintConfig = False
) -> None:
    """Check the config of each point of a grid, and list the points."""
    from rollmesh.cluster.sweep_space import make_points, resolve_points, spell
    from rollmesh.config import dump_config

    for candidate in resolve_points(make_points(grid or [], []), config or [], overrides or []):
        print(dump_config(candidate.config) + "---" if print_config else spell(candidate.point), file=Terminal.out)
