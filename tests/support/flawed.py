"""A sound environment, and one with each flaw that `rollmesh check` should find."""

import asyncio
import itertools
import os
import random
import time

from rollmesh import Env, Observation, Outcome, Rules
from tests.support.machine import Driven

_COUNT = itertools.count()


class Sound(Env):
    async def reset(self, seed):
        self.seed, self.draw = seed, random.Random(seed)
        return Observation(f"Room {seed}.")

    async def step(self, reply):
        return Outcome(Observation(f"A {self.draw.randrange(10**6)}."), info={"time": time.time()})


class Gym(Sound):
    async def step(self, reply):
        return "seen", 0.0, False, {}


class Wordy(Sound):
    async def step(self, reply):
        return Outcome(Observation(""), done="no")


class Tooled(Sound):
    def tools(self):
        return {"name": "search"}


class Rows(Sound):
    @classmethod
    def size(cls, config):
        return config.get("size")

    async def reset(self, seed):
        return await super().reset(range(10)[seed])


class Unscorable(Sound):
    async def step(self, reply):
        return Outcome(Observation(""), reward=float("nan") if self.seed == 3 else 0.0)


class Forgetful(Sound):
    async def reset(self, seed):
        return await super().reset(next(_COUNT))


class Monotone(Sound):
    async def reset(self, seed):
        return await super().reset(0)


class Hashing(Sound):
    async def reset(self, seed):
        return await super().reset(hash(f"room {seed}"))


class Trusting(Sound):
    async def step(self, reply):
        return Outcome(Observation(""), valid=reply.isdigit() and int(reply) > 0)


class TrustingRules(Rules):
    def start(self, seed):
        return Observation(f"Room {seed}.")

    def act(self, action):
        return Outcome(Observation(action.encode("ascii").decode()))


class Generous(Sound):
    async def finish(self):
        return Outcome(Observation(""), reward=1.0)


class Unready(Sound):
    async def step(self, reply):
        self.last = await super().step(reply)
        return self.last

    async def finish(self):
        return self.last


class Unclosable(Sound):
    async def close(self):
        del self.draw


class Leaky(Sound):
    async def reset(self, seed):
        self.heartbeat = asyncio.create_task(asyncio.sleep(600))
        return await super().reset(seed)


class Spawning(Sound):
    async def reset(self, seed):
        with open(self.config["pids"], "a") as pids:
            print(os.posix_spawnp("sleep", ["sleep", "60"], os.environ), file=pids)
        raise RuntimeError("after starting a server")


class Sharing(Sound):
    async def reset(self, seed):
        Sharing.draw = random.Random(seed)
        return Observation(f"Room {seed}.")


class Slow(Sound):
    async def finish(self):
        time.sleep(0.06) if self.config["blocks"] else await asyncio.sleep(0.06)


class Fatal(Sound):
    async def step(self, reply):
        if not reply:
            os._exit(3)
        return await super().step(reply)


class Desk(Driven):
    async def reset(self, seed):
        await super().reset(seed)
        return Observation(f"Desk {seed}.")

    async def step(self, reply):
        outcome = await super().step(reply)
        assert self.told == "ok"
        return outcome


class Unranked(Sound):
    async def score_group(self, seed, episodes):
        return 1 / 0
