"""An environment with each of the ailments that `rollmesh doctor` should find."""

import os
import time

from rollmesh import Env, EnvFault, Observation, Outcome


class FaultyEnv(Env):
    """`ails` names what is wrong with it."""

    @classmethod
    async def checks(cls, config):
        if config.get("ails") == "checks block":
            time.sleep(600)
        return [("the bridge", "refused\x1b[2J" if config.get("ails") == "bridge" else None, "Start socat.")]

    @classmethod
    async def probe(cls, config):
        return config.get("ails") != "unfit"

    async def reset(self, seed):
        print("noise")
        if self.config.get("ails") == "bridge":
            raise EnvFault("no route")
        return Observation("Go.")

    async def step(self, reply):
        if self.config.get("ails") == "exit":
            os._exit(3)
        return Outcome(Observation(""), valid=reply == "go")

    async def finish(self):
        return Outcome(Observation(""), float(self.config.get("ails") == "generous"))
