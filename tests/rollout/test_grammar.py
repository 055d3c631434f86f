"""Whatever a model draws, a reply under a forced tool_choice or a response_format is one that the client asked for."""

import json
import random
import re

import jsonschema
import pytest

from rollmesh.engines.reply import Reply, Vocabulary
from rollmesh.replies.calls import ToolCall
from tests.support import templates
from tests.support.templates import Scripted

TEMPLATES = ["qwen3", "qwen3_5_think", "smollm2", "gemma4", "gptoss"]
MORE_TEMPLATES = [
    *("qwen2_5", "qwen3_coder", "qwen3_thinking_2507", "qwen3_vl", "llama3_1", "gemma3", "glm4moe", "glm5"),
    *("mistral_v3", "mistral_medium_3_5", "olmo3_instruct", "lfm2_2_5_v4", "nemotron_3_nano", "phi4_mini"),
]
EACH_TEMPLATE = pytest.mark.parametrize(
    "name",
    [*TEMPLATES, *(pytest.param(name, marks=[pytest.mark.slow, pytest.mark.extended]) for name in MORE_TEMPLATES)],
)
WALK = {
    "type": "object",
    "properties": {
        "far": {"type": "boolean"},
        "note": {"type": "string"},
        "steps": {"type": "integer", "minimum": 1, "maximum": 9},
        "through": {"type": "array"},
        "way": {"$ref": "#/$defs/Way"},
    },
    "required": ["note", "way"],
    "$defs": {"Way": {"type": "string", "enum": ["north", "south"]}},
}
SCHEMAS = {"walk": WALK, "walk_back": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Moves.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
AS_WALK = {"type": "json_schema", "json_schema": {"name": "walk", "schema": WALK}}
ASK = [{"role": "user", "content": "Go."}]


class Drawing(Scripted):
    """Draws the tokens of its script, and random ones where it has none. It likes those that end something."""

    def __init__(self, name, **variables):
        super().__init__(name, **variables)
        self.vocabulary, self.random = Vocabulary(self.info), random.Random(0)
        endings = ['"', "'", "]", "}", ",", "</think>", "\n</parameter>", "</arg_value>"]
        marks = [(token,) for token in range(self.end, self.tokenizer.get_vocab_size())]
        self.pieces = [*map(self.spell, [*endings, *"a1 \n\\{["]), *marks]

    async def sample(self, request, affinity=0):
        reply, script, waiting = Reply(request, self.vocabulary), self.replies[-1], []
        script = script and (*self.spell(script), self.end)
        while not reply.done:
            if reply.choices:
                waiting.clear()
                reply.force(self.random.choice(reply.choices))
            elif script:
                reply.take(script[min(len(reply.ids), len(script) - 1)], -1.0)
            else:
                waiting = waiting or list(self.random.choice(self.pieces))
                reply.take(waiting.pop(0), -1.0)
        return reply.completion()


@pytest.fixture(params=["tags as text", "tags as tokens"])
def tags(request, monkeypatch):
    """Qwen and GLM have a token for each of these, and other models spell them."""
    if request.param == "tags as tokens":
        more = r"|</?(?:think|tool_call|arg_key|arg_value|function_calls)>"
        monkeypatch.setattr(templates, "_MARKS", re.compile(templates._MARKS.pattern + more))


def calls_of(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


@pytest.mark.slow
@EACH_TEMPLATE
async def test_random_draws_give_valid_calls_and_objects(name, tags):
    model = Drawing(name)
    for _ in range(4):
        message = await model.say(None, ASK, tools=TOOLS, tool_choice="required")
        assert not message["content"]
        for tool, arguments in calls_of(message):
            jsonschema.validate(arguments, SCHEMAS[tool])
        named = {"type": "function", "function": {"name": "walk"}}
        ((tool, arguments),) = calls_of(await model.say(None, ASK, tools=TOOLS, tool_choice=named))
        jsonschema.validate(arguments, WALK)
        message = await model.say(None, ASK, response_format=AS_WALK)
        jsonschema.validate(json.loads(message["content"]), WALK)


@pytest.mark.slow
@EACH_TEMPLATE
async def test_a_model_that_writes_as_its_template_does_is_never_refused(name, tags):
    model = Drawing(name)
    calls = [("walk", {"note": "To the\n<b>", "steps": 3, "way": "south"}), ("walk_back", {})]
    calls = calls[: 1 + (name != "llama3_1" and name != "gptoss")]  # which make one call at a time
    written = model.renderer.template.write([ToolCall.of(*call) for call in calls])
    message = await model.say(written, ASK, tools=TOOLS, tool_choice="required")
    assert calls_of(message) == calls
    assert model.text(model.chat.calls[0].reply) == written + "</s>"


async def test_thoughts_are_free_unless_the_prompt_has_closed_them():
    reply = '<think>\nNot {JSON}.\n</think>\n\n{"a": [1]}'
    message = await Drawing("qwen3").say(reply, ASK, response_format={"type": "json_object"})
    assert (message["reasoning_content"], message["content"]) == ("Not {JSON}.", '{"a": [1]}')
    model = Drawing("qwen3", enable_thinking=False)
    await model.say(reply, ASK, response_format={"type": "json_object"}, max_tokens=5)
    assert model.text(model.chat.calls[0].reply).startswith("{")


async def test_beside_a_response_format_tools_may_still_be_called():
    model, call = Drawing("qwen2_5"), ToolCall.of("walk_back", {}).spelled()
    assert calls_of(await model.say(call, ASK, tools=TOOLS, response_format=AS_WALK)) == [("walk_back", {})]
    answer = '{"note": "", "way": "north"}'
    assert (await model.say(answer, ASK, tools=TOOLS, response_format=AS_WALK))["content"] == answer
    message = await model.say(None, ASK, tools=TOOLS, tool_choice="none", response_format=AS_WALK)
    jsonschema.validate(json.loads(message["content"]), WALK)


async def test_a_forced_reply_is_one_call_and_comes_back_as_its_own_ids():
    model = Drawing("qwen2_5")
    body = await model.answer(None, ASK, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    message = body["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Done."}
    await model.say("Good.", [*ASK, message, result], tools=TOOLS)
    first, second = model.chat.calls
    assert body["usage"]["completion_tokens"] == len(first.reply) > len(first.sampled)
    assert (second.parent, second.shared) == (0, len(first.prompt) + len(first.reply) - 1)  # but for its stop


async def test_a_reply_that_runs_out_of_tokens_says_so():
    body = await Drawing("qwen2_5").answer(None, ASK, response_format=AS_WALK, max_tokens=6)
    assert (body["choices"][0]["finish_reason"], body["usage"]["completion_tokens"]) == ("length", 6)


async def test_what_cannot_be_kept_is_refused_and_leaves_no_call():
    model, schema = Drawing("qwen2_5"), {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True}
    loose, strict = ({"type": "json_schema", "json_schema": {"schema": schema, "strict": on}} for on in (False, True))
    assert "uniqueItems" in (await model.answer(None, ASK, response_format=strict))["error"]["message"]
    begun = [*ASK, {"role": "assistant", "content": "["}]
    assert "cannot start a reply" in (await model.answer(None, begun, response_format=loose))["error"]["message"]
    assert not model.chat.calls
    assert (await model.say(None, ASK, response_format=loose))["content"] in ("[]", "[1]")


@pytest.mark.parametrize(
    "odd", [{"type": "object", "properties": {}, "required": True}, {"type": "string", "enum": 5}, {"$ref": "#/a/b"}, 7]
)
async def test_a_malformed_parameter_gives_a_call_or_a_refusal(odd):
    tools = [{"type": "function", "function": {"name": "a", "parameters": {"properties": {"b": odd}}}}]
    body = await Drawing("qwen3_5_nothink").answer(None, ASK, tools=tools, tool_choice="required")
    assert "cannot be kept" in body["error"]["message"] if "error" in body else calls_of(body["choices"][0]["message"])
