"""`rollmesh sweep`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from rollmesh.errors import InputError
from rollmesh.jobs.cli.options import Files, Overrides, PrintConfig, Terminal, console_for, resolve

if TYPE_CHECKING:
    from rollmesh.cluster.sweep.space import Candidate
    from rollmesh.config import Config

_DRAWS = "uniform:LOW:HIGH, loguniform:LOW:HIGH, int:LOW:HIGH or choice:A,B. May be repeated."
_METRIC = "A key of metrics.jsonl; by default held-out success, or training reward where evaluation is off."
_CONCURRENCY = "The most trials at a time; by default one on CPUs, and on GPUs as many as fit."
_GRACE = "ASHA: the first step at which trials are compared; by default that of the first evaluation."


class Mode(StrEnum):
    MAX = "max"
    MIN = "min"


def sweep(
    overrides: Overrides = None,
    config: Files = None,
    grid: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Try each value. May be repeated.")] = None,
    random: Annotated[list[str] | None, typer.Option(metavar="KEY=DRAW", help=_DRAWS)] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Random draws; 8 by default.")] = None,
    seed: Annotated[int, typer.Option(help="For the random draws. The trials' own seed is run.seed.")] = 0,
    metric: Annotated[str | None, typer.Option(help=_METRIC)] = None,
    mode: Annotated[Mode, typer.Option(help="Whether more or less of the metric is better.")] = Mode.MAX,
    asha: Annotated[bool, typer.Option("--asha", help="Stop trials that fall behind the others.")] = False,
    grace: Annotated[int | None, typer.Option(min=1, help=_GRACE)] = None,
    reduction: Annotated[int | None, typer.Option(min=2, help="ASHA: one trial in N goes on; 2 by default.")] = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help=_CONCURRENCY)] = None,
    print_config: PrintConfig = False,
) -> None:
    """Train with several settings and rank them; or go on with the sweep in run.dir.

    With neither --grid nor --random, it tries optim.lr=1e-6,2e-5 with rollout.n=4,8.
    """
    from rollmesh.cluster.sweep.results import Objective
    from rollmesh.cluster.sweep.space import make_points, resolve_points, spell
    from rollmesh.config import dump_config

    if (grace or reduction) and not asha:
        raise InputError(f"--{'grace' if grace else 'reduction'} is a setting of ASHA, so it needs --asha")
    files, overrides = config or [], overrides or []
    points = make_points(grid or [], random or [], samples, seed)
    candidates = resolve_points(points, files, overrides)
    objective = Objective.choose(metric, mode == Mode.MAX, [candidate.config for candidate in candidates])
    base = _base(files, overrides, candidates[0])
    if print_config:
        trials = "".join(f"# trial: {' '.join(spell(candidate.point).splitlines())}\n" for candidate in candidates)
        Terminal.out.buffer.write((dump_config(base) + trials).encode())
        return

    from rollmesh.cluster.sweep import run
    from rollmesh.cluster.sweep.folder import SweepFolder, sweep_dir

    console, folder = console_for(base), SweepFolder(sweep_dir(base))
    if fixed := [text for text in overrides if text.partition("=")[0].strip() in points[0]]:
        console.warn(f"the swept values take the place of {' '.join(fixed)}")
    if repeats := len(points) - len(candidates):
        console.warn(f"{repeats} point(s) come to the same config as an earlier one, and are left out")
    options = run.SweepOptions(objective, concurrency, asha, grace, reduction or 2)
    run.sweep(candidates, folder, options, console, Terminal.divert)


def _base(files: list[str], overrides: list[str], first: "Candidate") -> "Config":
    """The config beneath the swept values; or the first trial's, where it makes sense only with them."""
    from rollmesh.cluster.sweep.space import as_overrides
    from rollmesh.config import load_config

    resolve(files, [*overrides, *as_overrides(first.point)], False, training=True)  # for what it says about the keys
    try:
        return load_config(files, overrides)
    except InputError:
        return first.config
