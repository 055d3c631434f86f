"""Train with GRPO: `ray job submit -- python jobs/grpo.py [--config RECIPE|FILE]... [key=value ...]`."""

import sys

from rollmesh.jobs.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
