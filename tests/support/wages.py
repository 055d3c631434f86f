"""An environment whose score a sweep can set. This file is also copied into working folders."""

import asyncio
import os
from pathlib import Path

from rollmesh import Env, Observation, Outcome


class Wage(Env):
    """Pays `pay`, and is broken if that is negative.

    While the file `gate` exists, an episode that pays `held` hangs, once its process has played `after` episodes.
    """

    played = 0

    async def reset(self, seed):
        if self.config["pay"] < 0:
            raise ValueError("no funds")
        return Observation("Work.")

    async def step(self, reply):
        Wage.played += 1
        if self.config["pay"] == self.config.get("held") and Wage.played > self.config["after"]:
            gate = Path(self.config["gate"])
            while gate.exists():
                gate.with_suffix(".reached").write_text(str(os.getpid()))
                await asyncio.sleep(0.05)
        return Outcome(Observation(""), reward=self.config["pay"], done=True)
