"""A user's own environments, for runs through the whole mesh. This file is also copied into working folders."""

import asyncio
import os
import time
import zlib
from pathlib import Path

import PIL.Image

from rollmesh import Env, Observation, Outcome


class Parity(Env):
    """Pays by a checksum of the reply, so that any model's episodes differ."""

    @classmethod
    def size(cls, config):
        return 40

    async def reset(self, seed):
        return Observation(f"Say something about {seed}.")

    async def step(self, reply):
        await asyncio.sleep(self.config.get("seconds", 0))
        return Outcome(Observation("Go on."), reward=zlib.crc32(reply.encode()) % 8 / 8)


class ByItem(Parity):
    """Pays the same for any reply to an item."""

    async def reset(self, seed):
        self.item = seed
        return await super().reset(seed)

    async def step(self, reply):
        return Outcome(Observation(""), reward=1.0 + self.item, done=True)


class Letters(Env):
    """Pays for a reply of letters and charges for any other, which a tiny model can learn."""

    async def reset(self, seed):
        return Observation("Write.")

    async def step(self, reply):
        return Outcome(Observation("Again."), reward=1.0 if reply.strip().isalpha() else -1.0)


class Slides(Parity):
    """Shows the same four pictures in every episode, each wider than the last."""

    async def reset(self, seed):
        self.turn = 0
        return self.slide()

    async def step(self, reply):
        self.turn += 1
        return Outcome(self.slide(), (await super().step(reply)).reward)

    def slide(self):
        return Observation(
            "Look: <image>", [PIL.Image.new("RGB", (60 + 30 * self.turn, 60), (80 * self.turn, 50, 200))]
        )


class Logged(Env):
    """Writes a line to `log` as each episode begins and ends. While the file `stall` exists, a step waits."""

    def note(self, event):
        with open(self.config["log"], "a") as log:
            log.write(f"{self.config.get('machine')} {event} {os.getpid()} {os.environ.get('OWNER')}\n")

    async def reset(self, seed):
        self.note("begin")
        return Observation("Go.")

    async def step(self, reply):
        await asyncio.sleep(0.05)
        while Path(self.config.get("stall", "/nonexistent")).exists():
            await asyncio.sleep(0.05)
        return Outcome(Observation(""), reward=1.0, done=True, success=True)

    async def close(self):
        self.note("end")


class Unruly(Env):
    """A step ends or blocks its process (`does`): the first time only, if the file `once` is named."""

    async def reset(self, seed):
        return Observation("Go.")

    async def step(self, reply):
        if "once" not in self.config or not Path(self.config["once"]).exists():
            Path(self.config.get("once", os.devnull)).touch()
            os._exit(3) if self.config["does"] == "exit" else time.sleep(3600)
        return Outcome(Observation(""), reward=1.0, done=True, success=True)
