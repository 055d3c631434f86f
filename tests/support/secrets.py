"""Secrets to plant in a task's config, and a search for them."""

import logging
import subprocess
from pathlib import Path

from rollmesh import Env, Observation, Outcome

PLANTED = "planted-s3cret"
CONFIG = {"api_key": f"{PLANTED}-key", "url": f"http://me:{PLANTED}-password@vm.test/?token={PLANTED}-token"}


class Careless(Env):
    """Shows its config in every way it can, and raises with it until the file `once` exists."""

    async def reset(self, seed):
        if not (once := Path(self.config["once"])).exists():
            once.touch()
            print("printed", self.config)
            logging.getLogger(__name__).error("logged %s", self.config)
            subprocess.run(["echo", "echoed", self.config["api_key"]], check=True)
            raise ValueError(self.config)
        return Observation(self.config["url"])

    async def step(self, reply):
        return Outcome(Observation(""), done=True, info=dict(self.config))


def leaks(folder):
    """The files anywhere in the folder that hold a planted secret."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [str(path.relative_to(folder)) for path in files if PLANTED.encode() in path.read_bytes()]
