"""Parsers of what a model or a server says. A model's reply is an action or an invalid one, and never a crash."""

import ast
import copy
import json
import math
from contextlib import suppress
from fractions import Fraction
from functools import cache

from rollmesh.config.compat.grl import AgentConfig
from rollmesh.envs.agentgym.dialects import DIALECTS
from rollmesh.envs.openenv.text import Actions
from rollmesh.envs.text.gsm8k_numbers import last_number, readings
from rollmesh.envs.waa.actions import InvalidAction, Verb
from rollmesh.envs.waa.commands import source_of
from rollmesh.envs.waa.parser import Screen, parse_action
from rollmesh.envs.waa.practice.script import Refused, interpret
from rollmesh.harness.answer_tags import actions_in
from rollmesh.harness.registry import find_env
from rollmesh.utils import redaction
from tests.support.parsers.listing import as_sampled, parser


@parser("so</think><answer>Up || Left</answer>", "<think>a</think> <answer><answer>7</answer>", refusals=())
def answer_tags(text):
    for think in (True, False):
        for custom in (True, False):
            agent = AgentConfig(enable_think=think, use_custom_prompt=custom, max_actions_per_turn=3)
            actions = actions_in(as_sampled(text), agent)
            assert len(actions) <= 3 and all(one and one == one.strip() and "||" not in one for one in actions)


@parser("So \\boxed{-$1,234.50} or 3/4", "#### 1.234,5e2 and \\frac{1}{2}, 2½", "(1 234,5 €)", refusals=())
def numbers(text):
    text = as_sampled(text)
    for value in (last_number(text), last_number(text, ","), *readings(text).values()):
        assert value is None or isinstance(value, Fraction)
        if value is not None and len(spelled := str(value)) < 100:
            assert last_number(spelled) == value


@parser("search[red shoes, size 9]", "click[Buy Now]", "(move block 1 to the table)", "Up", refusals=())
def game_moves(text):
    for name in ("webshop", "blocksworld", "sokoban", "tetris"):
        outcome = copy.copy(_started(name)).act(as_sampled(text))
        assert math.isfinite(outcome.reward) and outcome.observation.text.encode()


@cache
def _started(name):
    rules = find_env(name)({}).env
    rules.start(0)
    return rules


@parser(
    '<think>x</think>CLICK(x=0.29, y=".5")',
    r"""TYPE(text='it\'s é\n\u00e9\U0001f600')""",
    'KEY("Ctrl + Shift+S")',
    "SCROLL(up, 0.1, 1e-1) DRAG(0, 0, end_x=1, end_y=1)",
    refusals=(InvalidAction,),
)
def desktop_actions(text):
    action = parse_action(as_sampled(text), Screen(1000, 500))
    assert all(0 < x < 1000 and 0 < y < 500 for x, y in action.points)
    if action.verb not in (Verb.WAIT, Verb.DONE, Verb.FAIL):
        for node in ast.parse(source_of(action).encode("ascii")).body:
            if not isinstance(node, ast.Import):
                assert node.value.func.value.id in ("pyautogui", "pyperclip")
                assert all(isinstance(ast.literal_eval(one), str | int) for one in node.value.args)


class _Recorder:
    """In place of the practice desktop's screen."""

    def __init__(self):
        self.machine, self.calls = self, []

    def __getattr__(self, name):
        return lambda *values, **named: self.calls.append(name)


# Like Python, it answers an error in the source with that error, which its caller turns into a failed command.
@parser("import pyautogui, pyperclip\npyautogui.PAUSE = 0\npyperclip.copy('é'); pyautogui.click(1, y=-2)", refusals=())
def practice_scripts(text):
    screen = _Recorder()
    try:
        if "sleep" not in text:
            interpret(as_sampled(text), screen)
    except Exception as error:
        assert not (isinstance(error, Refused) and screen.calls), "a part of a refused script ran"


@parser('I go {"move": "north", "speed": [1, {"a": 2.5}]}', "17", refusals=())
def openenv_actions(text):
    for fields in (["move"], ["speed"], ["move", "speed"]):
        schema = {"properties": {name: {"type": "string" if name == "move" else "number"} for name in fields}}
        action = Actions(schema, None).parse(as_sampled(text))
        assert action is None or json.loads(json.dumps(action, allow_nan=False, ensure_ascii=False).encode()) == action


@parser("Thought: so\nAction: get 2 oak logs", "```click [12]```", "<search>a</search>", refusals=())
def agentgym_actions(text):
    for dialect in DIALECTS.values():
        action = dialect.action(as_sampled(text))
        assert action is None or action.strip()


@parser(
    '{"observation": "a", "reward": 1, "score": 100, "done": true, "terminated": false, "task_description": "b"}',
    '{"observation": "Invalid action", "reward": 0, "terminated": false, "info": null}',
    '"a"',
    refusals=(),
)
def agentgym_answers(text):
    with suppress(ValueError, RecursionError):
        answer = json.loads(as_sampled(text))
        for dialect in DIALECTS.values():
            for read in (dialect.started, dialect.observed, dialect.stepped):
                with suppress(ValueError):
                    assert math.isfinite(read(answer).score)


@parser("http://user:hunter2@host/?api_key=abc&b=1 --password 'x' Bearer abcdefgh12345678", refusals=())
def secrets_in_text(text):
    spans = list(redaction.embedded(text))
    assert all(start < end for start, end in spans) and sorted(spans) == spans
    assert "Zq7Xv9Lk" not in redaction.redact(f"{text} http://me:Zq7Xv9Lk@host")
