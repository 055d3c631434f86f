"""An environment whose score a sweep can set. This file is also copied into working folders."""

import asyncio
from pathlib import Path

from rollmesh import Env, Observation, Outcome


class Wage(Env):
    """Pays `pay`. If that is `held`, episodes are counted in the file `gate`, and those past `after` hang."""

    async def reset(self, seed):
        return Observation("Work.")

    async def step(self, reply):
        if self.config["pay"] == self.config["held"]:
            gate = Path(self.config["gate"])
            gate.write_text(played := gate.read_text() + ".")
            if len(played) > self.config["after"]:
                gate.with_suffix(".reached").touch()
                await asyncio.Event().wait()
        return Outcome(Observation(""), reward=self.config["pay"], done=True)
