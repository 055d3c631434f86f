"""Plays a data set's rows through the real episode path, with replies that a test writes."""

import asyncio

from rollmesh.api.arguments import Arguments
from rollmesh.driver.preflight import run_preflight
from rollmesh.harness.local_sessions import LocalSessions
from rollmesh.rollout.collect import Collection
from rollmesh.rollout.render import Renderer
from rollmesh.rollout.schedule import derive_seed
from rollmesh.types import Completion, GroupSpec, Progress

DRY = ["cluster.local=true", "engine={name: scripted, replies: [x]}", "eval.every=0", "run.viewer=false"]
ROWS = [{"prompt": "2+3?", "answer": "5"}, {"prompt": "3+4?", "answer": "7"}]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class Played:
    """`replies` has a reply, or one for each turn, for each member of the group. `contexts` are what the model saw."""

    def __init__(self, replies, *settings, dataset=ROWS, item=0, template=None, env=None, **functions):
        given = dict.fromkeys(["model", "eval_dataset", "rewards", "tools", "loss", "advantage", "callbacks"])
        with Arguments([*DRY, *settings], dataset=None if env else dataset, env=env, **given | functions) as arguments:
            config = arguments.for_training()
            found = run_preflight(config, training=True)
            config = found.applied_to(config)
            self.schedule, self.contexts = found.schedule, []
            self._renderer = Renderer(template(found.model) if template else found.model)
            self._replies = {
                derive_seed(0, member, turn): text
                for member, own in enumerate(replies)
                for turn, text in enumerate([own] if isinstance(own, str) else own)
            }
            spec = GroupSpec(config.data.train[0].task, item, 0, len(replies), 4000, 1.0, progress=Progress(3, 9))

            async def play():
                sessions = LocalSessions(config.tasks, found.machines)
                collection = Collection(config.tasks, sessions, self, self._renderer, config.faults.retries)
                return await collection.collect([spec], 0)

            (self.group,) = asyncio.run(play())
        self.episodes, self.faults = self.group.episodes, self.group.faults
        self.rewards = [episode.reward for episode in self.episodes]

    async def sample(self, request, affinity=0):
        self.contexts.append(self._renderer.decode(request.prompt, ()))
        ids = self._renderer.encode(self._replies[request.seed]) + self._renderer.model.stop_ids
        return Completion(ids, (-1.0,) * len(ids), request.min_version)


def exact(completion, answer):
    return float(answer in completion)
