"""Sweep: `ray job submit -- python jobs/sweep.py [--grid KEY=A,B]... [--config RECIPE|FILE]... [key=value ...]`."""

import sys

from rollmesh.jobs.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
