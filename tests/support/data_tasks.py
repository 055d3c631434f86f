"""Plays the data tasks through the guard and the agent layer. As a script, prints episodes or questions as JSON."""

import asyncio
import json
import random
import re
import sys

from rollmesh.config import Task
from rollmesh.data.sources import SAMPLES
from rollmesh.envs.text.gsm8k import Settings, problems_of
from rollmesh.errors import InputError
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.registry import find_env


def sample(name):
    return [json.loads(line) for line in (SAMPLES / name).read_text("utf-8").splitlines()]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


async def play(name, seed, policy, **config):
    """The opening text and the outcomes. A policy is a list of answers, or a generator that is sent each text."""
    env = GuardedEnv(Task(env=name, config=config))
    opening = (await env.reset(seed)).observation.text
    answers = (answer for answer in policy) if isinstance(policy, list) else policy(opening)
    outcomes, text = [], None
    for _ in range(find_env(name).turn_limit(config)):
        try:
            answer = answers.send(text)
        except StopIteration:
            break
        outcomes.append(await env.step(f"<think>Well.</think><answer>{answer}</answer>"))
        text = outcomes[-1].observation.text
        if outcomes[-1].done:
            break
    await env.close()
    return opening, outcomes


async def wins(name, policy, **config):
    """Of 100 seeds."""
    return sum([(await play(name, seed, policy, **config))[1][-1].success for seed in range(100)])


def shop_at_random(text):
    chance = random.Random(text)
    words = re.findall(r"[a-z]+", (SAMPLES / "webshop_attributes.json").read_text())
    while True:
        clicks = re.findall(r"click\[[^]]+\]", text.rpartition("Available actions:")[2])
        text = yield chance.choice(clicks) if clicks else f"search[{chance.choice(words)}]"


async def episodes():
    policies = {"gsm8k": ["7", "155"], "bird": ["```sql SELECT 1```"], "webshop": shop_at_random}
    seeds = {"gsm8k": range(20), "bird": range(3), "webshop": range(0, 200, 10)}
    return [repr(await play(name, seed, policy)) for name, policy in policies.items() for seed in seeds[name]]


def questions(config):
    try:
        return [problem.question for problem in problems_of(Settings.of(config))]
    except InputError as error:
        return str(error)


if __name__ == "__main__":
    print(json.dumps(list(map(questions, json.loads(sys.argv[1]))) if sys.argv[1:] else asyncio.run(episodes())))
