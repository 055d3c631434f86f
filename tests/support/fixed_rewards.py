"""An environment whose score a sweep can set. This file is also copied into working folders."""

import asyncio
from pathlib import Path

from rollmesh import Env, Observation, Outcome


class FixedReward(Env):
    """Pays `pay`. If that is `held`, episodes are counted in the file `counter`, and those past `after` hang."""

    async def reset(self, seed):
        return Observation("Work.")

    async def step(self, reply):
        if self.config["pay"] == self.config["held"]:
            counter = Path(self.config["counter"])
            counter.write_text(played := counter.read_text() + ".")
            if len(played) > self.config["after"]:
                counter.with_suffix(".reached").touch()
                await asyncio.Event().wait()
        return Outcome(Observation(""), reward=self.config["pay"], done=True)
