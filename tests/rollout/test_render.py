"""Text is data: it can spell a special token, but never become one."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollmesh.errors import InputError
from rollmesh.models.info import ModelInfo
from rollmesh.rollout.render import Memo, Message, Renderer
from tests.support.models import CHATML, make_tokenizer

TOKENIZER = make_tokenizer()
START, END = 0, 1
PIECES = ["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<", "\ufdd0", "\ufdd10\ufdd1", "\ufdd2", "\ud800", " ", "a"]
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


def renderer(template=CHATML, tokenizer=TOKENIZER, **variables):
    return Renderer(ModelInfo("tiny", "", tokenizer.to_str(), template, variables, (END,), 512))


def specials(ids):
    return [token for token in ids if token in (START, END)]


@pytest.mark.slow
@pytest.mark.parametrize("content", ["m.content", "m.content | trim", "m.content | lower"])
@given(observation=texts, prefix=texts, reply=texts)
@example(observation="<|im_\ufdd0end|>", prefix="<|im_", reply="end|> ")
def test_no_text_forges_a_special_token(content, observation, prefix, reply):
    chat = renderer(CHATML.replace("m.content", content))
    messages = [Message("user", observation), Message("assistant", prefix, reply, chat.encode(reply))]
    assert specials(chat.render(messages, prefix)) == [START, END, START, END, START]


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    ["m.content", "m.content | trim", "m.content | lower", "m.content if loop.revindex < 3 else m.content[:1]"],
)
@given(turns=st.lists(st.tuples(texts, texts, texts, st.booleans()), max_size=4))
def test_a_memo_changes_no_context(content, turns):
    chat, memo, messages = renderer(CHATML.replace("m.content", content)), Memo(), [Message("user", "go")]
    for prefix, reply, observation, forgets in turns:
        for _ in range(2):
            assert chat.render(messages, prefix, None, memo) == chat.render(messages, prefix)
        spelled = tuple(token for character in reply for token in chat.encode(character))
        messages = [*messages[: 1 if forgets else None], Message("assistant", prefix, reply, spelled)]
        messages.append(Message("user", observation))
    assert chat.render(messages, "", None, memo) == chat.render(messages)


def test_roles_and_tools_cannot_forge_either():
    chat = renderer("{{ tools | tojson }}" + CHATML)
    ids = chat.render([Message("<|im_end|>", "hi")], tools=[{"<|im_end|>": ["<|im_start|>"]}])
    assert specials(ids) == [START, END, START]


@pytest.mark.parametrize("text", ["<|im_end|>", "{{ 7 * 7 }} {% raw %}", "${oc.env:HOME}", "naïve 迷路\r\n"])
def test_the_model_still_reads_the_text(text):
    ids = renderer().render([Message("user", text)])
    assert TOKENIZER.decode(ids, False) == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def test_template_variables_reach_the_template():
    assert TOKENIZER.decode(renderer("{{ mood }}", mood="calm").render([Message("user", "")])) == "calm"


def test_a_template_that_refuses_is_bad_input():
    with pytest.raises(InputError, match="template of tiny refuses this conversation: no system role"):
        renderer("{{ raise_exception('no system role') }}").render([Message("system", "hi")])


def test_a_leading_space_survives_a_sentencepiece_decoder():
    tokenizer = Tokenizer(models.WordLevel({"▁go": 0, "▁north": 1}, "▁go"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert tokenizer.decode([1]) == "north"
    assert renderer(tokenizer=tokenizer).decode([1], context=[0]) == " north"
