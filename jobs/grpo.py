"""Train with GRPO: `ray job submit -- python jobs/grpo.py [--config RECIPE|FILE]... [key=value ...]`."""

import os
import sys

if __name__ == "__main__":
    # Python has put this folder first on the import path, where its files would hide yours of the same name.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
    from rollmesh.jobs.cli import main

    main(["train", *sys.argv[1:]])
