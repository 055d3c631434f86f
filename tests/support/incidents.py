"""Incident episodes, played by hand or by the scripted responder."""

from contextlib import asynccontextmanager, suppress

from rollmesh.config import Task
from rollmesh.envs.incident.responder import reply, respond
from rollmesh.harness.guard import GuardedEnv


class Shift:
    """An episode under way. Each method gives the text that its action led to."""

    def __init__(self, env, alert):
        self.env, self.alert = env, alert

    async def act(self, action, **params):
        outcome = await self.env.step(reply(action, **params))
        assert outcome.valid and outcome.reward == 0
        return outcome.observation.text

    async def kubectl(self, command):
        return await self.act("exec_kubectl", command=f"kubectl {command}")

    async def end(self, root_cause):
        await self.act("submit_postmortem", root_cause=root_cause)
        return await self.env.finish()

    async def scripted(self):
        script, seen = respond(self.alert), None
        with suppress(StopIteration):
            while True:
                seen = (await self.env.step(script.send(seen))).observation.text
                print(seen)
        return await self.env.finish()


@asynccontextmanager
async def shift(*faults, seed=0, env="incident", **config):
    guarded = GuardedEnv(Task(env=env, config=config | ({"faults": list(faults)} if faults else {})))
    try:
        yield Shift(guarded, (await guarded.reset(seed)).observation.text)
    finally:
        await guarded.close()
