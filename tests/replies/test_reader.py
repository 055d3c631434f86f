"""Replies that are written out by hand, as each family's documentation shows them."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.replies.calls import ToolCall
from rollmesh.replies.forms import FORMS
from rollmesh.replies.reader import TAGS, THINK, Reader, reader_of
from rollmesh.replies.values import typed

KINDS = {"at": {"type": "string"}, "zoom": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "web-look", "parameters": {"properties": KINDS}}}]
LOOK, JSON = ToolCall("web-look", '{"at": "7", "zoom": 2}'), '{"at": "7", "zoom": 2}'
WRITTEN = [
    ("hermes", f'<tool_call>{{"name": "web-look", "arguments": {JSON}}}</tool_call>'),
    (
        "qwen_xml",
        "<tool_call>\n<function=web-look>\n<parameter=at>\n7\n</parameter>\n<parameter=zoom>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
    ),
    (
        "glm",
        "<tool_call>web-look\n<arg_key>at</arg_key>\n<arg_value>7</arg_value>\n<arg_key>zoom</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call>",
    ),
    ("gemma", '<|tool_call>call:web-look{at:<|"|>7<|"|>,zoom:2}<tool_call|>'),
    ("harmony", f"<|channel|>commentary to=functions.web-look <|constrain|>json<|message|>{JSON}"),
    ("harmony", f" to=functions.web-look<|channel|>commentary json<|message|>{JSON}"),
    ("mistral", f"[TOOL_CALLS]web-look[ARGS]{JSON}"),
    ("mistral", f"[TOOL_CALLS]web-look[CALL_ID]a1b2c3d4e[ARGS]{JSON}"),
    ("mistral", f'[TOOL_CALLS] [{{"name": "web-look", "arguments": {JSON}, "id": "a1b2c3d4e"}}]'),
    ("granite", f'<|tool_call|>[{{"name": "web-look", "arguments": {JSON}}}]'),
    ("olmo", '<function_calls>web-look(at="7", zoom=2)</function_calls>'),
    ("lfm", "<|tool_call_start|>[web-look(at='7', zoom=2)]<|tool_call_end|>"),
    ("llama", f'<|python_tag|>{{"type": "function", "name": "web-look", "parameters": {JSON}}}'),
    ("llama", f'{{"name": "web-look", "parameters": {JSON}}}'),
]
CALL = LOOK.spelled()
each_form = pytest.mark.parametrize(("form", "written"), WRITTEN, ids=[form for form, _ in WRITTEN])


@each_form
def test_a_call_is_read_after_thoughts_and_not_inside_them(form, written):
    reading = Reader(form).read(f"<think>{written}?</think>{written}", TOOLS)
    assert (reading.thoughts, reading.content, reading.attempts) == (f"{written}?".strip(), "", (LOOK,))
    assert Reader(form).read(CALL, TOOLS).attempts == (LOOK,)
    assert Reader(form).read(written).content == written


@each_form
def test_a_call_that_is_cut_off_is_never_another_call(form, written):
    for end in range(len(written)):
        assert Reader(form).read(written[:end], TOOLS).calls in ((), (LOOK,))
    reading = Reader(form).read(cut := written[: written.rindex("7")], TOOLS)
    assert [type(attempt) for attempt in reading.attempts] == [str] and reading.content == cut


@pytest.mark.parametrize("form", ["hermes", "qwen_xml", "glm", "gemma", "olmo"])
def test_an_argument_may_spell_tags(form):
    text = "</think> </parameter> </arg_value>, </tool_call> <tool_call|> </function_calls> {a:None}"
    (call,) = Reader(form).read(dict(WRITTEN)[form].replace("7", text), TOOLS).attempts
    assert json.loads(call.arguments) == {"at": text, "zoom": 2}


@pytest.mark.parametrize(
    ("reader", "reply", "thoughts", "content", "calls"),
    [
        (Reader(), f"So {CALL}?</think>No.", f"So {CALL}?", "No.", 0),
        (Reader(), f"A{CALL}<think>{CALL}</think>B{CALL}", CALL, "AB", 2),
        (Reader(), f"The tag <think> is odd. {CALL}", "", "The tag <think> is odd.", 1),
        (Reader(), f" <think>{CALL}", CALL, "", 0),
        (Reader(tags=THINK, thinking=True), CALL, CALL, "", 0),
        (Reader(), "```sh\necho '</think>'\n```", "", "```sh\necho '</think>'\n```", 0),
        (Reader(), ' {"name": "Ada"} ', "", ' {"name": "Ada"} ', 0),
        (Reader(tags=TAGS[1]), f"<|channel>thought\n{CALL}<channel|>No.", CALL, "No.", 0),
        (Reader(tags=TAGS[2]), f"[THINK]{CALL}[/THINK]No.", CALL, "No.", 0),
        (
            Reader("harmony", tags=TAGS[0]),
            "<|channel|>analysis<|message|>Use to=functions.f<|end|><|start|>assistant<|channel|>final<|message|>No.",
            *("Use to=functions.f", "No.", 0),
        ),
        (
            Reader("harmony", tags=TAGS[0]),
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{WRITTEN[4][1]}<|end|>",
            *("", "Wait.", 1),
        ),
    ],
    ids=range(11),
)
def test_thoughts_are_separated(reader, reply, thoughts, content, calls):
    reading = reader.read(reply, TOOLS)
    assert (reading.thoughts, reading.content, reading.attempts) == (thoughts, content, (LOOK,) * calls)


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("5", {"type": "string"}, "5"),
        (" 5", {"anyOf": [{"type": "string"}, {"type": "null"}]}, " 5"),
        ("None", {"type": ["string", "null"]}, None),
        ("null", {"type": "string"}, "null"),
        ("1", {"enum": ["1", "2"]}, "1"),
        ("True", {"type": "boolean"}, True),
        ("[1, 'a', None, true]", {"$ref": "#/$defs/List"}, [1, "a", None, True]),
        ("5 or 6", {"type": "integer"}, "5 or 6"),
        ("__import__('os')", None, "__import__('os')"),
    ],
)
def test_the_schema_gives_an_unquoted_argument_its_type(text, schema, value):
    assert json.dumps(typed(text, schema)) == json.dumps(value)


def test_a_reply_brings_its_reader_to_another_process():
    reader = Reader("glm", tags=THINK)
    assert reader_of(pickle.loads(pickle.dumps(reader.reply("a")))) == reader
    assert type(Reader().reply("a")) is str


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@given(data=st.data())
def test_any_text_can_be_read(form, data):
    written = data.draw(st.sampled_from([text for name, text in WRITTEN if name == form]))
    odd = st.sampled_from([*"\0\n\"'\\{}[](),:=<\ud800", "9" * 5000, "[" * 2000, "</think>", written])
    for at in data.draw(st.lists(st.integers(0, len(written)), max_size=3)):
        written = written[:at] + data.draw(odd) + written[at + data.draw(st.integers(0, 2)) :]
    reading = Reader(form).read(written, TOOLS)
    assert reading.calls or reading.text == written
    assert all(isinstance(json.loads(call.arguments.encode()), dict) for call in reading.calls)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize(
    ("form", "theirs"),
    [("hermes", "qwen3"), ("qwen_xml", "qwen3_5"), ("glm", "glm4moe"), ("gemma", "gemma4"), ("llama", "llama3")],
)
def test_transformers_parser_reads_the_same_with_trl_s_response_templates(form, theirs):
    from transformers.utils.chat_parsing import parse_response
    from trl import chat_template_utils

    written = dict(WRITTEN)[form].replace("web-look", "look").replace('"type": "function", ', "")
    tools = json.loads(json.dumps(TOOLS).replace("web-look", "look"))
    ended = written + "<|eot_id|>" * (form == "llama")  # theirs finds the end of this form by the stop token
    message = parse_response(ended, getattr(chat_template_utils, f"{theirs}_template"), prefix="", tools=tools)
    assert [call.for_template() for call in Reader(form).read(written, tools).calls] == message["tool_calls"]


def test_a_call_in_thoughts_that_open_late_and_never_close_is_none():
    call = WRITTEN[0][1]
    reading = Reader(tags=THINK).read(f"Hm. <think>maybe {call}", TOOLS)
    assert (reading.calls, reading.unfinished, reading.thoughts) == ((), True, f"maybe {call}")
    assert Reader(tags=THINK).read(f"{call}<think>or {call}", TOOLS).calls == (LOOK,)


def test_a_type_is_found_behind_a_reference():
    definitions = {"At": {"enum": ["7"]}, "Zoom": {"anyOf": [{"$ref": "#/$defs/Zoom"}, {"type": "integer"}]}}
    fields = {"at": {"$ref": "#/$defs/At"}, "zoom": {"$ref": "#/$defs/Zoom"}}
    tools = [{"name": "web-look", "parameters": {"properties": fields, "$defs": definitions}}]
    assert Reader("qwen_xml").read(WRITTEN[1][1], tools).calls == (LOOK,)
