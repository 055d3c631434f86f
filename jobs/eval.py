"""Evaluate: `ray job submit -- python jobs/eval.py [--config RECIPE|FILE]... [key=value ...]`."""

import sys

from rollmesh.jobs.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
