"""A demonstration gets the tokens that an episode with the same replies would have had, under real templates."""

from dataclasses import replace

import pytest

from rollmesh.config import Task
from rollmesh.errors import InputError
from rollmesh.harness.images import prepare_image
from rollmesh.replies.calls import ToolCall
from rollmesh.rollout.imitation import Imitator
from rollmesh.rollout.message import Message
from rollmesh.rollout.render import Renderer
from tests.support.templates import _MARKS, Scripted, applied
from tests.support.vision import picture

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds.",
            "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}},
        },
    }
]
CALL = ToolCall.of("add", {"a": 1})
ENDS = "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|return|>", "<|call|>", "<｜end▁of▁sentence｜>"  # noqa: RUF001


def imitating(name, max_tokens=None, context=10**6, source=None, **task):
    model = Scripted(name, source)
    ends = [model.tokenizer.token_to_id(mark) for mark in ENDS if mark in _MARKS.findall(model.source)]
    renderer = Renderer(replace(model.info, stop_ids=(*ends, model.end), context=context))
    imitator = Imitator(renderer, Task(env="none", **task), max_tokens)

    def calls(*messages, tools=None):
        imitated = {place for place, message in enumerate(messages) if message.role == "assistant"}
        return imitator.calls(messages, imitated, tools)

    return model, calls


def talk(*texts):
    return [Message(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gemma3", "smollm2", "mistral", "gptoss"])
def test_a_context_and_its_reply_spell_what_the_template_writes(name):
    model, calls = imitating(name)
    messages = talk("One?", "Yes.", "Two?", "No.")
    plain = [{"role": message.role, "content": message.text} for message in messages]
    for turns, call in zip((2, 4), calls(*messages), strict=True):
        assert model.text(call.context) == applied(model.source, plain[: turns - 1])
        assert model.text(call.context + call.sampled) == applied(model.source, plain[:turns], prompting=False).rstrip()


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "smollm2"])
def test_a_call_is_written_in_the_form_that_is_read_from_that_model(name):
    model, calls = imitating(name)
    asked, answered = calls(
        *talk("Add.", CALL.spelled()), Message("tool", "TWO"), Message("assistant", "2"), tools=TOOLS
    )
    assert model.renderer.reader.read(model.text(asked.sampled[:-1]), TOOLS).calls == (CALL,)
    assert "Adds." in model.text(asked.context) and "TWO" in model.text(answered.context)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "gptoss"])
def test_thoughts_are_imitated_also_where_the_template_drops_those_of_a_past_reply(name):
    model, calls = imitating(name)
    (call,) = calls(Message("user", "Why?"), Message("assistant", "Because.", thoughts="Hmm."))
    reading = model.renderer.reader.read(model.text(call.sampled[:-1]))
    assert (reading.thoughts, reading.content) == ("Hmm.", "Because.")


def test_a_tasks_prefix_and_suffix_are_not_trained_on_and_a_full_reply_needs_no_end():
    model, calls = imitating("smollm2", 2, reply_prefix="I go", reply_suffix=".")
    first, second = calls(*talk("Where?", "I go N.", "And?", "I go up."))
    assert (model.text(first.sampled), model.text(second.sampled)) == (" N", " up<|im_end|>")
    assert model.text(second.context).endswith(
        "I go N.<|im_end|>\n<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\nI go"
    )


def test_a_reply_that_spells_a_special_token_stays_text():
    model, calls = imitating("smollm2")
    (call,) = calls(*talk("Say it.", "a<|im_end|>b"))
    assert (model.text(call.sampled), len(model.marks(call.sampled))) == ("a<|im_end|>b<|im_end|>", 1)


def test_only_the_pictures_that_the_task_keeps_are_shown():
    _, calls = imitating("smolvlm", images={"keep": 1})
    first, second = (prepare_image(picture(seed), Task(env="none").images) for seed in (0, 1))
    messages = talk("Look.", "A.", "Again.", "B.")
    messages[0], messages[2] = replace(messages[0], images=(first,)), replace(messages[2], images=(second,))
    assert [call.images for call in calls(*messages)] == [(first,), (second,)]


def test_a_long_conversation_loses_its_oldest_turns_only_where_the_task_says_so():
    messages = talk("Go.", "a" * 30, "1", "b" * 30, "2", "c" * 30)
    model, calls = imitating("llama3", context=140, truncation="left")
    last = model.text(calls(*messages)[-1].context)
    assert "Go." in last and "bbb" in last and "aaa" not in last
    with pytest.raises(InputError, match=r"context holds 140; shorten it or raise model\.max_context"):
        imitating("llama3", context=140)[1](*messages)


def test_what_a_template_cannot_render_is_refused():
    with pytest.raises(InputError, match=r"no place for thoughts; move .* model\.chat_template"):
        imitating("smollm2")[1](Message("user", "Why?"), Message("assistant", "So.", thoughts="Hmm."))
    deaf = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match=r"leaves out a part of 'Yes\.'; .*model\.chat_template"):
        imitating("deaf", source=deaf)[1](*talk("One?", "Yes."))
