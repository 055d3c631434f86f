"""Train with PPO: `ray job submit -- python jobs/ppo.py [--config RECIPE|FILE]... [key=value ...]`."""

import sys

from rollmesh.jobs.cli import main

if __name__ == "__main__":
    main(["train", "--config", "ppo", *sys.argv[1:]])
