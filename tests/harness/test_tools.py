import json
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import PIL.Image
import psutil
import pytest
import trl
from pydantic import Field

from rollmesh import InputError
from tests.support import mcp_server
from tests.support.datasets import Played, call, exact
from tests.support.processes import wait_for

ADD = call("add", '{"a": 2, "b": "3"}')
STDIO = {"tasks": {"dataset": {"config": {"mcp": [[sys.executable, "-P", mcp_server.__file__]]}}}}


def add(a: int, b: int = 0) -> int:
    """Add two numbers."""
    if a == 13:
        raise ValueError("unlucky")
    if a == 404:
        raise ConnectionError("the adder is down")
    return a + b


def results(episode):
    return [message.text for turn in episode.turns[:-1] for message in turn.outcome.observation.messages]


def qwen(model):
    template = (Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja").read_text()
    return replace(model, template=template, image_token=None)


def test_calls_are_answered_until_a_reply_makes_none():
    async def echo(json: Annotated[str, Field(description="Any text.")], mood: Literal["up", "down"] = "up"):
        return [json, mood]

    seen = []
    replies = ["Well. " + ADD + call("echo", '{"json": 1}'), "5"]
    rewards = [exact, lambda messages: seen.extend(messages) or 0]
    (episode,) = Played([replies], tools=[add, echo], rewards=rewards).episodes
    assert (results(episode), episode.reward, episode.stop) == (["5", "['1', 'up']"], 1, "done")
    assert episode.components.items() >= {"tool_calls": 2, "tool_errors": 0}.items()
    assert [(one["role"], one.get("name"), one["content"]) for one in seen] == [
        *[("user", None, "2+3?"), ("assistant", None, "Well.")],
        *[("tool", "add", "5"), ("tool", "echo", "['1', 'up']"), ("assistant", None, "5")],
    ]
    assert seen[1]["tool_calls"][0] == {
        "type": "function",
        "function": {"name": "add", "arguments": {"a": 2, "b": "3"}},
    }
    adder, echoer = (tool["function"] for tool in episode.opening.tools)
    properties = {"a": {"type": "integer"}, "b": {"default": 0, "type": "integer"}}
    parameters = {"properties": properties, "required": ["a"], "type": "object"}
    assert adder == {"name": "add", "description": "Add two numbers.", "parameters": parameters}
    assert echoer["parameters"]["properties"]["json"] == {"description": "Any text.", "type": "string"}


def test_a_template_with_tools_gives_what_transformers_makes_of_the_same_chat():
    from transformers.utils.chat_template_utils import render_jinja_template

    chat = []
    rewards = lambda messages: chat.extend(messages[:-1]) or 0  # noqa: E731
    played = Played([[f"{ADD}\n{ADD}", "5"]], tools=add, rewards=rewards, template=qwen)
    template, tools = played._renderer.model.template, played.episodes[0].opening.tools
    (expected,), _ = render_jinja_template([chat], tools, chat_template=template, add_generation_prompt=True)
    assert played.contexts[1] == expected and expected.count("<tool_response>\n5\n") == 2


def test_a_template_without_tools_gets_them_and_their_results_as_text():
    first, second = Played([[ADD, "5"]], tools=add, rewards=exact).contexts
    assert first.startswith('system: You have these tools:\n{"name": "add", "description": "Add two numbers."')
    assert second == f"{first}{ADD}<|end|>user: <tool_response>\n5\n</tool_response><|end|>assistant: "


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        (call("ad", "{}"), "Error: there is no tool 'ad'; did you mean add?"),
        (call("add", "{}"), "Error: a: Field required"),
        (call("add", '{"a": "two"}'), "Error: a: Input should be a valid integer"),
        (call("add", '{"a": 1, "c": 1}'), "Error: c: Extra inputs are not permitted"),
        (call("add", '{"a": 13}'), "Error: ValueError: unlucky"),
        (call("add", "{a: 1}"), "Error: this call cannot be read. Write:\n<tool_call>"),
        (ADD * 17, "Error: a reply may hold 16 calls at most"),
    ],
)
def test_a_bad_call_is_feedback_and_the_episode_goes_on(reply, feedback):
    played = Played([[reply, "5"]], tools=add, rewards=exact)
    (episode,) = played.episodes
    assert results(episode)[-1].startswith(feedback) and not episode.turns[0].outcome.valid
    assert (episode.reward, episode.components["tool_errors"], played.faults) == (1, 1, ())


@pytest.mark.parametrize("reply", [f"<think>{ADD}</think>5", f"{ADD}</think>5", f"<think>5 {ADD}"])
def test_thoughts_call_nothing(reply):
    (episode,) = Played([[reply]], tools=add, rewards=exact).episodes
    assert (len(episode.turns), episode.components["tool_calls"]) == (1, 0)


def test_a_tool_whose_connection_fails_is_a_fault():
    played = Played([[call("add", '{"a": 404}'), "5"]], tools=add, rewards=exact)
    assert not played.episodes and "the adder is down" in played.faults[0]


def test_the_turn_limit_ends_the_loop_and_the_last_reply_is_scored():
    (episode,) = Played([[ADD] * 3], "tasks.dataset.max_turns=2", tools=add, rewards=exact).episodes
    assert (len(episode.turns), episode.stop, episode.reward) == (2, "turn_limit", 0)


def test_a_tool_may_return_a_picture():
    def draw():
        return PIL.Image.new("RGB", (5, 4))

    (episode,) = Played([[call("draw", "{}") + ADD, "5"]], tools=[draw, add], rewards=exact).episodes
    assert [image.size for image in episode.calls[1].images] == [(5, 4)]


def test_tools_that_cannot_work_are_refused_before_anything_starts():
    def odd(connection: socket.socket): ...

    with pytest.raises(InputError, match="tool odd: JSON cannot describe its parameters"):
        Played(["x"], tools=odd, rewards=exact)
    with pytest.raises(InputError, match="two tools are named add"):
        Played(["x"], tools=[add, add], rewards=exact)
    with pytest.raises(InputError, match="the MCP server absent-program --flag failed: FileNotFoundError"):
        Played(["x"], "tasks.dataset.config.mcp=absent-program --flag", rewards=exact)


@pytest.mark.slow
def test_each_episode_has_an_mcp_server_of_its_own_which_ends_with_it():
    calls = [call("add", json.dumps({"amount": amount})) for amount in (2, -1, "many", 3)]
    played = Played([[*calls, "5"]] * 2, STDIO, rewards=exact)
    pids = set()
    for episode in played.episodes:
        first, negative, mistyped, last = results(episode)
        assert (first[:7], last[:7]) == ("total 2", "total 5") and "only more" in negative and "integer" in mistyped
        assert episode.components["tool_errors"] == 2
        pids.add(int(last.split()[-1]))
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
    assert played.episodes[0].opening.tools[0]["function"]["description"] == "Add to the total."


@pytest.mark.slow
def test_an_mcp_server_that_dies_is_a_fault_on_either_transport():
    played = Played([[call("die", "{}"), "5"]], STDIO, "faults.retries=0", rewards=exact)
    assert not played.episodes and "the MCP server" in played.faults[0]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen([sys.executable, "-P", mcp_server.__file__, str(port)]) as server:
        try:
            wait_for(lambda: any(one.status == "LISTEN" for one in psutil.Process(server.pid).net_connections()), 60)
            remote = f"tasks.dataset.config.mcp=http://127.0.0.1:{port}/mcp"
            (episode,) = Played([[call("add", '{"amount": 5}'), "5"]], remote, rewards=exact).episodes
            assert results(episode)[0].startswith("total 5")
            played = Played([[call("die", "{}"), "5"]], remote, rewards=exact)
            assert not played.episodes and len(played.faults) == 3
            assert all(f"the MCP server http://127.0.0.1:{port}/mcp failed" in fault for fault in played.faults)
        finally:
            server.kill()


def test_a_default_may_be_a_pydantic_field_and_further_arguments_reach_a_tool_that_takes_them():
    def find(word: str = Field(description="Any word."), most: int = Field(3, le=5), **options):
        return [word, most, options]

    replies = [call("find", '{"word": "a", "fuzzy": true}') + call("find", '{"most": 9}'), "5"]
    (episode,) = Played([replies], tools=find, rewards=exact).episodes
    found, refused = results(episode)
    assert found == "['a', 3, {'fuzzy': True}]" and "word: Field required; most: " in refused
    schema = episode.opening.tools[0]["function"]["parameters"]
    assert (schema["required"], schema["properties"]["word"]["description"]) == (["word"], "Any word.")
