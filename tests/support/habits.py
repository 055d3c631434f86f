"""Environments and rewards with the habits of real ones."""

import asyncio
import os
import signal
import time
import uuid
from contextlib import suppress
from pathlib import Path

import httpx

from rollmesh import Env, Observation, Outcome


def within_a_moment(work):
    """As math and code checkers guard themselves: any failure is a wrong answer."""
    try:
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        work()
        return 1.0
    except Exception:
        return 0.0
    finally:
        signal.alarm(0)


def guarded(completion, sleeps):
    return within_a_moment(lambda: time.sleep(sleeps))


class Alarm(Env):
    """Pays 1 for a check that is quick, and 1 for a check that hangs and is cut short."""

    async def reset(self, seed):
        return Observation("go")

    async def step(self, reply):
        reward = within_a_moment(lambda: None) + 1 - within_a_moment(lambda: time.sleep(600))
        return Outcome(Observation(""), reward, done=True)


class Blocker(Env):
    """Each step blocks, and the last one wins. Its `info` names its process."""

    def reset(self, seed):
        self.left = self.config["turns"]
        return Observation("go")

    def step(self, reply):
        time.sleep(self.config["block"])
        self.left -= 1
        won = not self.left
        return Outcome(Observation("ok"), float(won), won, won, info={"pid": os.getpid()})


async def impatient(base_url, seed, config):
    """Gives up on a sampler that the test has frozen. A request that is too long needs no sampler for its answer."""
    folder, name = Path(config["folder"]), uuid.uuid4().hex
    async with httpx.AsyncClient(base_url=base_url, trust_env=False) as client:

        async def ask(text, timeout=60):
            body = {"model": "any", "messages": [{"role": "user", "content": text}]}
            return (await client.post("/chat/completions", json=body, timeout=timeout)).status_code

        first = await ask("first")
        (folder / f"ready-{name}").touch()
        while not (folder / "frozen").exists():
            await asyncio.sleep(0.05)
        with suppress(httpx.ReadTimeout):
            await ask("given up", timeout=1)
        overflow = await ask("long " * 1000, timeout=10)
        (folder / f"answered-{name}").touch()
        return (first, overflow, await ask("last")) == (200, 400, 200)
