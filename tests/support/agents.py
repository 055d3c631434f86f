"""Agents that reach the model through the official client, and the episode path around them."""

import asyncio
import itertools
import threading

from openai import AsyncOpenAI

from rollmesh.types import Completion
from tests.support.models import CHATML, make_tokenizer
from tests.support.rig import Rig, configure, first, hang

TOKENIZER = make_tokenizer()
END = 1
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("look", "walk")]
WITH_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}" + CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}",
)
_NUMBERS = itertools.count()


def ids(text):
    return tuple(TOKENIZER.encode(text).ids)


def spelled(text):
    """A token for each character: a split that the tokenizer itself would not choose."""
    return tuple(token for character in text for token in ids(character))


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


async def say(client, *messages, **options):
    """The model's answer to these messages, of which text is the user's."""
    messages = [user(one) if isinstance(one, str) else one for one in messages]
    return (await client.chat.completions.create(model="any", messages=messages, **options)).choices[0].message


def named(function):
    """The name under which a task finds a function that a test has defined."""
    globals()[name := f"agent_{next(_NUMBERS)}"] = function
    return f"{__name__}:{name}"


def with_client(body):
    async def agent(base_url, seed, config):
        async with AsyncOpenAI(base_url=base_url, api_key="any") as client:
            return await body(client)

    return agent


class AgentRig(Rig):
    """Plays `agent`. The model's replies are spelled a character at a time, so that re-encoding one would show."""

    def __init__(self, agent, *overrides, replies=("Escape",), template=CHATML, **model):
        model |= {"tokenizer": TOKENIZER.to_str(), "template": template, "stop_ids": (END,)}
        super().__init__(configure(f"tasks.walk.env={named(agent)}", *overrides), model)
        self.replies = [(*spelled(reply), END) for reply in replies]

    @property
    def contexts(self):
        return [request.prompt for request in self.seen("generate")]

    async def sample(self, request, affinity=0):
        reply = self.replies[min(request.turn, len(self.replies) - 1)]
        await self.enter("generate", request)
        return Completion(reply[: request.max_tokens], (-1.0,) * len(reply[: request.max_tokens]), request.min_version)


class Impatient(AgentRig):
    """Its first reply never comes. Once that is being sampled, the agent is `leave(client, the request's task)`."""

    def __init__(self, leave, *overrides):
        sampling, self.aborted = threading.Event(), False

        async def body(client):
            asking = asyncio.create_task(say(client, "slow"))
            await asyncio.to_thread(sampling.wait, 60)
            return await leave(client, asking)

        async def never():
            sampling.set()
            try:
                await hang()
            finally:
                self.aborted = True

        super().__init__(with_client(body), "faults.retries=0", *overrides)
        self.trouble("generate", never, first(1))


async def ask_again(client, asking):
    asking.cancel()
    return (await say(client, "again")).content == "Escape"


async def fan_out(base_url, seed, config):
    """Three sub-agents at once, then a summary of what they said. The reward varies with any model's text."""
    async with AsyncOpenAI(base_url=base_url, api_key="any") as client:
        parts = await asyncio.gather(*(say(client, f"Look {way}.", top_p=1, stop="e") for way in ("n", "s", "w")))
        summary = await say(client, "Look n.", parts[0], "".join(part.content for part in parts[1:]), temperature=0)
    return sum(map(ord, summary.content)) % 7 / 6
