"""Train with GRPO: `ray job submit -- python jobs/grpo.py [--config RECIPE|FILE]... [key=value ...]`."""

import sys

from rollmesh.jobs.cli import main
from rollmesh.jobs.common import with_hydra_flags

if __name__ == "__main__":
    main(with_hydra_flags(["train", *sys.argv[1:]]))
