"""`/v1/responses`, through the official client and a real socket."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from rollmesh.types import GroupSpec
from rollmesh.web.openai.request import parse_request
from rollmesh.web.openai.responses_request import parse_responses_request
from rollmesh.web.server import Refusal
from tests.serve.test_chat_api import CALL, LOOK, data_url, image, served
from tests.support.agents import END, WITH_TOOLS, AgentRig, assistant, spelled, user, with_client

TOOLS = [{"type": "function", "name": "look", "parameters": {}, "strict": False}]
THINKING = "{# <think></think> #}" + WITH_TOOLS


@pytest.mark.slow
async def test_a_response_follows_its_request():
    async with served() as (rig, client):
        whole = await client.responses.create(model="any", instructions="Be brief.", input="A", store=False)
        await client.chat.completions.create(
            model="any", messages=[{"role": "system", "content": "Be brief."}, user("A")]
        )
        cut = await client.responses.create(model="any", input="A", max_output_tokens=3, temperature=0.5)
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            await client.responses.create(model="any", input="x" * 400, stream=True)
    Response.model_validate(whole.to_dict())  # the client itself checks nothing
    assert (whole.output_text, whole.status, rig.contexts[0]) == ("Escape", "completed", rig.contexts[1])
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (len(rig.contexts[0]), 7)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("Esc", "incomplete", "max_output_tokens")
    assert rig.seen("generate")[2].temperature == 0.5


@pytest.mark.slow
async def test_a_stream_adds_up_to_the_response():
    asked = {"model": "any", "input": "A", "tools": TOOLS}
    async with served(replies=[f"<think>Hm.</think>So {CALL}{CALL}"], template=THINKING) as (_, client):
        whole = await client.responses.create(**asked)
        events = [event async for event in await client.responses.create(**asked, stream=True)]
        async with client.responses.stream(**asked) as stream:
            streamed = await stream.get_final_response()
    validate = TypeAdapter(ResponseStreamEvent).validate_python
    assert [validate(event.to_dict()).sequence_number for event in events] == list(range(len(events)))
    assert [event.delta for event in events if event.type.endswith(".delta")] == ["Hm.", "So", *[LOOK.arguments] * 2]
    for response in (whole, streamed):
        thoughts, _, *calls = response.output
        assert (thoughts.content[0].text, response.output_text, response.usage) == ("Hm.", "So", whole.usage)
        assert [(call.name, call.arguments) for call in calls] == [LOOK] * 2
        assert len({call.call_id for call in calls}) == 2


async def test_an_agent_that_sends_the_output_back_goes_on_from_the_sampled_ids():
    async def agent(client):
        first = await client.responses.create(model="any", input=[user("A")], tools=TOOLS)
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "A wall."}
        second = await client.responses.create(model="any", input=[user("A"), *first.output, result], tools=TOOLS)
        return float(second.output_text == "Escape")

    reply = f"<think>Hm.</think>So {CALL}"
    rig = AgentRig(with_client(agent), replies=[reply, "Escape"], template=THINKING)
    (group,) = await rig.collection.collect([GroupSpec("walk", 7, 11, 1, 200, 1.0)], 0)
    (episode,) = group.episodes
    first, second = episode.contexts()
    assert episode.reward == 1 and episode.turns[1].asked.after == 0
    assert second[: len(first) + len(reply) + 1] == (*first, *spelled(reply), END)


def test_a_request_means_what_its_chat_twin_does():
    url, function, schema = data_url("PNG"), {"name": "look", "arguments": "{}"}, {"name": "a", "schema": {}}
    given = {
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": "Rules"}]},
            user([{"type": "input_image", "image_url": url, "detail": "auto"}]),
            {"type": "reasoning", "summary": []},
            {"type": "message", **assistant([{"type": "output_text", "text": "So"}])},
            *({"type": "function_call", "call_id": number, **function} for number in "12"),
            {"type": "function_call_output", "call_id": "2", "output": "Seen"},
            assistant("Done"),
        ],
        "tools": [{"type": "function", "name": "look", "description": None}],
        "tool_choice": {"type": "function", "name": "look"},
        "text": {"format": {"type": "json_schema", **schema}, "verbosity": "low"},
        "reasoning": {"effort": "none"},
        "include": ["reasoning.encrypted_content"],
    }
    twin = {
        "messages": [
            {"role": "system", "content": "Rules"},
            image(url),
            {**assistant("So"), "tool_calls": [{"id": number, "function": function} for number in "12"]},
            {"role": "tool", "tool_call_id": "2", "content": "Seen"},
            assistant("Done"),
        ],
        "tools": [{"type": "function", "function": {"name": "look"}}],
        "tool_choice": {"type": "function", "function": {"name": "look"}},
        "response_format": {"type": "json_schema", "json_schema": schema},
        "continue_final_message": False,
    }
    assert parse_responses_request(json.dumps(given).encode()) == parse_request(json.dumps(twin).encode())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"input": []}, "input should be text, or a list"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0 should be a message"),
        ({"input": [user([{"type": "input_file", "file_id": "a"}])]}, "a content part should be text"),
        ({"previous_response_id": "resp_1"}, "send the whole conversation"),
        ({"tools": [{"type": "web_search"}]}, "each should be"),
        ({"truncation": "auto"}, "never shortened"),
        ({"top_p": 0.9}, "whole distribution"),
        ({"messages": []}, "belongs to /v1/chat/completions"),
        ({"text": "json"}, "text should be a mapping"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(given, message):
    with pytest.raises(Refusal, match=message):
        parse_responses_request(json.dumps({"input": "A", **given}).encode())
