"""`rollmesh eval`."""

from rollmesh.jobs.common import Files, Overrides, PrintConfig, Terminal, Which, console_for, resolve


def evaluate(
    overrides: Overrides = None, config: Files = None, checkpoint: Which = "last", print_config: PrintConfig = False
) -> None:
    """Evaluate the run in run.dir on held-out items; where there is none, the model as it is."""
    resolved = resolve(config, overrides, print_config, stored=True)
    from rollmesh.cluster import launch

    launch.evaluate(resolved, console_for(resolved), Terminal.divert, checkpoint)
