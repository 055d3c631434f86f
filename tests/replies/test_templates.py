"""Three turns with parallel calls under real chat templates, against what Transformers makes of the same chat."""

import json
import os
import re

import pytest

from rollmesh.errors import InputError
from tests.support.datasets import Played
from tests.support.templates import FOLDER, Scripted, applied

pytestmark = pytest.mark.slow

WITH_TOOLS = (
    "llama3_1 llama3_2 qwen2_5 qwen3 qwen3_thinking_2507 qwen3_vl qwen3_coder qwen3_5_think qwen3_5_nothink qwen3_8 "
    "gemma4 gemma4_v10 mistral_medium_3_5 glm4moe glm5 gptoss olmo3_instruct nemotron_3_nano lfm2_v2"
)
WITHOUT = "llama3 qwen2_5_vl gemma gemma3 mistral phi4_mini olmo3_think smollm2 deepseekv3_v5 deepseek_r1_distill"
FAMILIES = f"{WITH_TOOLS} {WITHOUT}".split()
ONE_CALL = "llama3_1", "llama3_2", "gptoss"  # their templates write one call a message
NO_TEXT_BESIDE_CALLS = (*ONE_CALL, "gemma4", "diffusion_gemma")
NO_SYSTEM = "gemma", "gemma_training", "mistral_v3", "mistral_v3_training"
STOP = (
    r"(<\|(im_end|eot_id|call|return|endoftext|observation|user)\|>|<turn\|>|<\|tool_response>|</s>|</assistant>|\s)+\Z"
)

KINDS = {"at": "string", "zoom": "integer", "more": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in KINDS.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Use it.", "parameters": SCHEMA | {"required": []}}}
    for name in ("look", "walk")
]
CALLS = [
    [("look", {"at": "sky", "zoom": 2}), ("walk", {"at": 'the "big" sea\n  é'})],
    [("walk", {"at": "7", "more": {"a": [1.5, False, "b"]}}), ("look", {})],
    [],
]
QUESTION = {"role": "user", "content": "What colour is it?"}


def look(at: str = "", zoom: int = 0, more: dict | None = None):
    """Use it."""
    return f"saw {at[:3]}."


def walk(at: str = "", zoom: int = 0, more: dict | None = None):
    """Use it."""
    return f"went {at[:3]}."


def result(name, arguments):
    return {"look": look, "walk": walk}[name](**arguments)


def thinking(text):
    return {"reasoning_content": text, "thinking": text} if text else {}


def assistant(thoughts, text, calls=()):
    return {"role": "assistant", "content": text, **thinking(thoughts), **({"tool_calls": calls} if calls else {})}


def written(source, tools, message):
    """As a model would sample it after the template's prompt, which may have opened or closed its thoughts."""
    prompt, whole = applied(source, [QUESTION], tools), applied(source, [QUESTION, message], tools, prompting=False)
    if whole.startswith(prompt):
        return re.sub(STOP, "", whole.removeprefix(prompt))
    if "thinking" in message:
        return ""
    line = whole.rfind("\n", 0, len(os.path.commonprefix([prompt, whole]))) + 1  # noqa: RUF071
    return re.sub(STOP, "", whole[line:])


def native_episode(name, source, tools):
    """For each turn: the prompt, the reply as the template writes it, and the thoughts and text in that."""
    chat, number = [QUESTION], 0
    for turn, calls in enumerate(CALLS):
        prompt = applied(source, chat, tools)
        text = "Blue." if not calls else "" if turn or name.startswith(NO_TEXT_BESIDE_CALLS) else "Let me see."
        made = [
            {"id": f"call{number + at:05}", "type": "function", "function": {"name": tool, "arguments": arguments}}
            for at, (tool, arguments) in enumerate(calls, 1)
        ]
        number += len(made)
        batches = [[call] for call in made] if made and name.startswith(ONE_CALL) else [made]

        thoughts = f"Thought {turn}."
        thoughts = thoughts if thoughts in written(source, tools, assistant(thoughts, text, batches[0])) else ""
        messages = [assistant("" if at else thoughts, text, batch) for at, batch in enumerate(batches)]
        separator = "<|start|>assistant" if name.startswith("gptoss") else "; "
        yield prompt, separator.join(written(source, tools, one) for one in messages), thoughts, text
        for one, batch in zip(messages, batches, strict=True):
            chat.append(one)
            for call in batch:
                said = {"name": call["function"]["name"], "content": result(**call["function"])}
                chat.append({"role": "tool", "tool_call_id": call["id"], **said})


def plain_episode(name, source, tools, in_parts):
    """The same, for a template without tools: they are described, and their results come from the user."""
    listed = "\n".join(json.dumps(tool["function"]) for tool in tools)
    system = f"You have these tools:\n{listed}\nTo call one, write:\n{hermes('NAME', {'KEY': 'VALUE'})}"
    chat = [{"role": "system", "content": system}, QUESTION]
    if name in NO_SYSTEM:
        chat = [{"role": "user", "content": f"{system}\n\n{QUESTION['content']}"}]
    for calls in CALLS:
        given = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in chat] if in_parts else chat
        prompt = applied(source, given)
        thoughts = f"Not {hermes('walk', {})}." if prompt.rstrip().endswith("<think>") else ""
        said = "\n".join(hermes(*call) for call in calls) or "Blue."
        yield prompt, f"{thoughts}</think>{said}" if thoughts else said, thoughts, "" if calls else said
        results = "\n".join(f"<tool_response>\n{result(*call)}\n</tool_response>" for call in calls)
        chat += [assistant(thoughts, said), {"role": "user", "content": results}]


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def episode(model, tools):
    name, source = model.info.name, model.source
    if not model.in_parts and "Use it." in applied(source, [QUESTION], tools):
        return list(native_episode(name, source, tools))
    return list(plain_episode(name, source, tools, model.in_parts))


async def check_chat_api(model):
    messages, turns = [QUESTION], episode(model, TOOLS)
    for (prompt, reply, thoughts, text), calls in zip(turns, CALLS, strict=True):
        message = await model.say(reply, messages, tools=TOOLS)
        assert model.text(model.contexts[-1]) == prompt
        assert model.marks(model.contexts[-1]) == model.marks(model.spell(prompt))
        made = [call["function"] for call in message.get("tool_calls", ())]
        assert [(call["name"], json.loads(call["arguments"])) for call in made] == calls
        assert (message.get("reasoning_content", ""), (message["content"] or "").strip()) == (thoughts, text)
        answers = zip(message.get("tool_calls", ()), calls, strict=True)
        message.pop("reasoning_content", None)  # as most clients do
        messages += [message, *({"role": "tool", "tool_call_id": a["id"], "content": result(*b)} for a, b in answers)]
    (prompt, reply, *_), (following, *_), _ = turns
    if following.startswith(prompt + reply):
        kept = model.contexts[0] + model.spell(reply)
        assert model.contexts[1][: len(kept)] == kept


@pytest.mark.parametrize("name", FAMILIES)
async def test_the_chat_api_reads_the_calls_and_writes_the_history_as_the_template_does(name):
    model = Scripted(name)
    assert model.renderer.takes_tools == (name in WITH_TOOLS.split())
    await check_chat_api(model)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.extended
def test_so_does_the_tool_loop(name):
    model, seen = Scripted(name), []
    rewards = lambda messages: seen.extend(messages) or 0  # noqa: E731
    tools = Played(["Blue."], tools=[look, walk], rewards=rewards).episodes[0].opening.tools
    turns = episode(model, tools)
    dataset = [{"prompt": QUESTION["content"]}]
    replies = [[reply for _, reply, *_ in turns]]
    played = Played(replies, dataset=dataset, tools=[look, walk], rewards=rewards, template=lambda _: model.info)
    assert played.contexts == [prompt for prompt, *_ in turns]
    made = [[tuple(call["function"].values()) for call in one["tool_calls"]] for one in seen if "tool_calls" in one]
    assert made == CALLS[:2] and played.episodes[0].components["tool_errors"] == 0


@pytest.mark.extended
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja")))
async def test_every_other_template_is_right_or_refused(name):
    model = Scripted(name)
    try:
        model.renderer.check_tools()
    except InputError:
        assert "cannot read" in (await model.answer("", [QUESTION], tools=TOOLS))["error"]["message"]
        assert name.startswith(("deepseekv4", "inkling", "lfm2", "muse"))
    else:
        await check_chat_api(model)
