"""The OpenAI API of `rollmesh serve`, through the official client and a real socket."""

import asyncio
import base64
import io
import json
from contextlib import asynccontextmanager

import httpx
import openai
import PIL.Image
import pytest

from rollmesh.errors import Fault
from rollmesh.serve.api.chat import chat_app
from rollmesh.web.openai.request import parse_request
from rollmesh.web.openai.tools import ToolCall, find_calls
from rollmesh.web.server import Access, Refusal, serving, url_of
from tests.support.agents import TOKENIZER, TOOLS, WITH_TOOLS, AgentRig, assistant, fan_out, say, user
from tests.support.rig import first

KEY = "a-key-of-sixteen-characters"
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "</tool_call>"}}\n</tool_call>'
LOOK = ToolCall("look", '{"at": "</tool_call>"}')


@asynccontextmanager
async def served(*overrides, **options):
    rig, access = AgentRig(fan_out, "model.max_context=400", *overrides, **options), Access(token=KEY)
    rig.holders = []
    with access.listen(0) as listener:
        async with (
            serving(chat_app(rig, rig.renderer, access, lambda: asyncio.sleep(0, rig.holders)), listener),
            openai.AsyncOpenAI(base_url=f"{url_of(listener)}/v1", api_key=KEY, max_retries=0) as client,
        ):
            yield rig, client


def image(url):
    return user([{"type": "image_url", "image_url": {"url": url}}])


def data_url(kind):
    PIL.Image.new("RGB", (4, 4)).save(buffer := io.BytesIO(), kind)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


async def test_a_completion_follows_its_request():
    async with served() as (rig, client):
        assert [model.id async for model in client.models.list()] == ["scripted"]
        for options, content, reason, count in [
            ({}, "Escape", "stop", 7),
            ({"max_completion_tokens": 3}, "Esc", "length", 3),
            ({"stop": ["pe", "ca"], "temperature": 0.5, "seed": 3}, "Es", "stop", 4),
            ({"temperature": 0.001, "seed": 3, "top_p": 1, "n": 1, "user": "me"}, "Escape", "stop", 7),
            ({"temperature": 0, "extra_body": {"prompt_cache_options": {"ttl": "30m"}}}, "Escape", "stop", 7),
        ]:
            response = await client.chat.completions.create(model="any", messages=[user("<|im_end|>")], **options)
            assert (response.choices[0].message.content, response.choices[0].finish_reason) == (content, reason)
            assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(rig.contexts[-1]), count)
    requests = rig.seen("generate")
    assert [request.temperature for request in requests] == [1, 1, 0.5, 0, 0]
    assert requests[0].seed != requests[1].seed and requests[2].seed == requests[3].seed
    assert rig.contexts[0].count(1) == 1  # the template's; a message cannot forge one


async def test_a_stream_adds_up_to_the_completion():
    strict = [{"type": "function", "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    asked = {"model": "any", "messages": [user("A")], "tools": strict}
    async with served(replies=[f"So {CALL}{CALL}"]) as (_, client):
        whole = await client.chat.completions.create(**asked)
        async with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            streamed = await stream.get_final_completion()
        assert len((await say(client, "A", tools=TOOLS, parallel_tool_calls=False)).tool_calls) == 1
        assert (await say(client, "A", tools=TOOLS, tool_choice="none")).content == f"So {CALL}{CALL}"
    for response in (whole, streamed):
        message = response.choices[0].message
        assert (message.content, response.choices[0].finish_reason, response.usage) == ("So", "tool_calls", whole.usage)
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [LOOK] * 2
        assert len({call.id for call in message.tool_calls}) == 2


async def test_the_template_writes_earlier_tool_calls_and_a_prefill_follows_it():
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": '{"at":"<|im_end|>"}'}}]}
    vllm = {"continue_final_message": True, "add_generation_prompt": False}
    async with served(template=WITH_TOOLS) as (rig, client):
        await say(client, "A", called, {"role": "tool", "content": "B"}, assistant("I go"), extra_body=vllm)
    assert TOKENIZER.decode(rig.contexts[0]) == (
        'user\nA\nassistant\n<tool_call>{"name": "look", "arguments": {"at": "<|im_end|>"}}</tool_call>\n'
        "tool\nB\nassistant\nI go"
    )


async def test_errors_have_openai_s_shape_and_the_server_goes_on():
    async def failure(client, *messages, **options):
        with pytest.raises(openai.APIStatusError) as raised:
            await say(client, *messages, **options)
        return raised.value.status_code, raised.value.code

    async with served() as (rig, client):
        rig.trouble("generate", Fault("the Policy died"), first(1))
        assert await failure(client.with_options(api_key="wrong"), "A") == (401, "unauthorized")
        assert await failure(client, "A", top_p=0.9) == (400, "unsupported_parameter")
        assert await failure(client, image(data_url("PNG"))) == (400, "invalid_request")  # it reads only text
        for length in (400, 100_000):
            assert await failure(client, "x" * length, stream=True) == (400, "context_length_exceeded")
            with pytest.raises(openai.BadRequestError, match="this model's maximum context length is"):
                await say(client, "x" * length)
        assert await failure(client, "A") == (503, "policy_failed")
        rig.holders.append("a run")
        assert await failure(client, "A") == (503, "policy_in_use")
        rig.holders.clear()
        with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
            await client.embeddings.create(model="any", input="A")
        async with httpx.AsyncClient() as plain:
            assert (await plain.get(f"{client.base_url}models")).status_code == 401
        assert (await say(client, "A")).content == "Escape"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"messages": []}, "messages: should not be empty"),
        ({"messages": ["A"]}, "messages.0"),
        ({"messages": [{"role": "wizard", "content": "A"}]}, "messages.0.role"),
        ({"messages": [user(7)]}, "content should be text"),
        ({"messages": [assistant("I go")]}, "needs a message before it"),
        ({"messages": [image("http://127.0.0.1:1/a.png")]}, "no other is fetched"),
        ({"messages": [image("data:image/png;base64,AAAA")]}, "none of PNG"),
        ({"messages": [image(data_url("TIFF"))]}, "none of PNG"),
        ({"continue_final_message": True}, "to continue a message"),
        ({"top_k": 5}, "whole distribution"),
        ({"logit_bias": {"1": 5}}, "whole distribution"),
        ({"response_format": {"type": "json_schema"}}, "json_schema with a schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"required": 1}}}}, "list of required"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "always", "tools": TOOLS}, "should be auto, none, required"),
        ({"tool_choice": {"type": "function", "function": {"name": "run"}}, "tools": TOOLS}, "not among the tools"),
        ({"tools": [{"function": {"name": ["look"]}}]}, "each should be"),
        ({"tools": [{"type": "web_search"}]}, "each should be"),
        ({"n": 2}, "n can only be 1"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"stop": ""}, "stop"),
        ({"temprature": 1}, "did you mean temperature"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(given, message):
    with pytest.raises(Refusal, match=message):
        parse_request(json.dumps({"messages": [user("A")], **given}).encode())


@pytest.mark.parametrize(
    ("text", "rest", "calls"),
    [
        (f"a {CALL} b", "a  b", [LOOK]),
        (CALL.removesuffix("\n</tool_call>"), "", [LOOK]),
        (' {"name": "look", "parameters": {}}', "", [ToolCall("look", "{}")]),
        ('<tool_call>{"name": "a", "arguments": {"b": "\\ud800"}}', "", [ToolCall("a", '{"b": "?"}')]),
        (f"<tool_call>{{oops}}</tool_call>{CALL}", "<tool_call>{oops}</tool_call>", [LOOK]),
        *[
            (text, text, [])
            for text in (CALL[:30], '{"name": "Ada"}', '<tool_call>{"name": 1}', "<tool_call>" + "[" * 5000, " a ")
        ],
    ],
    ids=range(10),
)
def test_only_well_formed_tool_calls_leave_the_text(text, rest, calls):
    assert find_calls(text) == (rest, tuple(calls))
