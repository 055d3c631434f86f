"""`rollmesh train`."""

from rollmesh.jobs.cli.options import Files, Overrides, PrintConfig, Terminal, console_for, resolve


def train(overrides: Overrides = None, config: Files = None, print_config: PrintConfig = False) -> None:
    """Train; or go on from the last checkpoint in run.dir."""
    resolved = resolve(config, overrides, print_config, training=True)
    from rollmesh.cluster import launch

    launch.train(resolved, console_for(resolved), Terminal.on_logs(resolved))
