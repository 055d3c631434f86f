"""The real episode path, loop and run folder, around an environment and a sampler that fail on request."""

import asyncio
import io
import json
from dataclasses import replace

import numpy as np

from rollmesh import Env, Observation, Outcome
from rollmesh.config import load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.driver.run import Run
from rollmesh.harness.guard import GuardedEnv
from rollmesh.loop import Training
from rollmesh.rollout.collect import Collection
from rollmesh.rollout.render import Renderer
from rollmesh.store.folder import RunFolder
from rollmesh.store.paths import run_dir
from rollmesh.types import Completion, GroupSpec
from rollmesh.utils.console import Console

SETTINGS = [
    "tasks.walk.env=tests.support.rig:Walk",
    "engine={name: scripted, replies: [go]}",
    "rollout={n: 2, groups: 1}",
    "eval={every: 0, episodes: 2}",
    "faults.patience=0",
    "run.steps=1",
]


def configure(*overrides):
    return load_config(overrides=[*SETTINGS, *overrides])


class Walk(Env):
    """Each step pays 1, the last ends the walk, and the final scoring pays 0.5. `sights` are the observations."""

    rig = None

    def __init__(self, config):
        self.sights = config.get("sights", ["start", "middle", "end"])

    @classmethod
    def size(cls, config):
        return config.get("size")

    async def reset(self, seed):
        return await self.rig.enter("reset", seed) or Observation(self.sights.pop(0))

    async def step(self, reply):
        instead = await self.rig.enter("step", reply)
        return instead or Outcome(Observation(self.sights.pop(0)), 1.0, done=not self.sights, success=not self.sights)

    async def finish(self):
        return await self.rig.enter("finish") or Outcome(Observation("scored"), 0.5)

    async def close(self):
        await self.rig.enter("close")


class Counter:
    """A learner whose only weight counts its updates."""

    def __init__(self, width=1):
        self.weight = np.zeros(width, np.float32)

    async def update(self, samples, lr, seed, critic_only):
        self.weight += 1
        return {}

    async def publish(self, version):
        pass

    async def restore(self, chunk):
        self.weight = chunk.get("model", self.weight).copy()

    async def state(self, part):
        yield {part: self.weight}


async def hang():
    await asyncio.Event().wait()


class Rig:
    """Both the sampler and the sessions. `events` holds a (phase, argument) pair for each call of either."""

    def __init__(self, config, model=None):
        Walk.rig = self
        found = run_preflight(config, training=True)
        config = found.applied_to(config)
        self.config, self.renderer = (
            config,
            Renderer(replace(found.model, **({"image_token": None, **model} if model else {}))),
        )
        self.replies = [self.renderer.encode(text) + self.renderer.model.stop_ids for text in config.engine.replies]
        self.events, self.isolated, self._troubles = [], [], []
        self.output = io.StringIO()
        self.run = Run(config, found.schedule, RunFolder(run_dir(config)), Console(self.output))
        self.collection = Collection(config.tasks, self, self, self.renderer, config.faults.retries)

    def trouble(self, phase, what, when=lambda count, argument: True):
        """In the calls that `when` picks, counted from 1, raise, await or return `what`."""
        self._troubles.append((phase, what, when))
        return self

    def seen(self, phase):
        return [argument for name, argument in self.events if name == phase]

    async def enter(self, phase, argument=None):
        self.events.append((phase, argument))
        for name, what, when in self._troubles:
            if name == phase and when(len(self.seen(phase)), argument):
                if isinstance(what, BaseException):
                    raise what
                return await what() if callable(what) else what

    async def open(self, task, isolated):
        self.isolated.append(isolated)
        await self.enter("open")
        return GuardedEnv(self.config.tasks[task])

    async def sample(self, request, affinity=0):
        ids = self.replies[min(request.turn, len(self.replies) - 1)][: request.max_tokens]
        return await self.enter("generate", request) or Completion(ids, (-1.0,) * len(ids), request.min_version)

    async def group(self, n=1):
        (group,) = await self.collection.collect([GroupSpec("walk", 7, 11, n, 32, 1.0)], 0)
        return group

    async def episode(self):
        (episode,) = (await self.group()).episodes
        return episode

    async def train(self, learner=None):
        run = self.run
        with run.folder.claimed("train", self.config):
            training = Training(run, run.folder.checkpoints.latest(run.console.warn))
            run.folder.write_config(self.config)
            with run.summarised():
                await training.train(self.collection, learner)
        return self.rows

    @property
    def rows(self):
        return [json.loads(line) for line in (self.run.folder.path / "metrics.jsonl").read_text().splitlines()]

    @property
    def summary(self):
        return json.loads((self.run.folder.path / "summary.json").read_text())


def first(times):
    return lambda count, argument: count <= times


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
