"""From a reply to the calls that the desktop makes."""

import ast
import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.envs.waa.actions import InvalidAction, Verb
from rollmesh.envs.waa.commands import source_of
from rollmesh.envs.waa.parser import Screen, parse_action

SCREEN = Screen(1000, 500)


def calls(reply, screen=SCREEN):
    """Fails on an argument that is not a literal."""
    source = source_of(parse_action(reply, screen))
    assert source.isascii()
    made = [node.value for node in ast.parse(source).body if not isinstance(node, ast.Import)]
    return [(call.func.attr, *map(ast.literal_eval, call.args)) for call in made]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("CLICK(x=0.29, y=0.5)", [("click", 290, 250)]),
        ("I will CLICK (y='.5', 0.1,) and then DONE()", [("click", 100, 250)]),
        ("DOUBLE_CLICK(0, 1)", [("doubleClick", 5, 495)]),
        ("点击RIGHT_CLICK(1, 0)", [("rightClick", 995, 5)]),
        ("DRAG(end_y=0.4, 0.1, 0.2, end_x=0.3)", [("moveTo", 100, 100), ("dragTo", 300, 200)]),
        ("SCROLL()", [("scroll", -3)]),
        ("SCROLL(Up, 0.1, 0.2)", [("moveTo", 100, 100), ("scroll", 3)]),
        ("KEY('Page Down')", [("press", "pagedown")]),
        ('KEY(key="Control + Shift + S")', [("hotkey", "ctrl", "shift", "s")]),
        ("KEY(ctrl++)", [("hotkey", "ctrl", "+")]),
        ('TYPE(text="=SUM(A1:A3)")', [("write", "=SUM(A1:A3)")]),
        (r"""TYPE('it\'s "C:\Users"\r\n')""", [("write", 'it\'s "C:\\Users"\n')]),
        (r'TYPE(r"C:\new")', [("write", "C:\\new")]),
        ("TYPE(007)", [("write", "007")]),
        ('TYPE("é\tx")', [("copy", "é"), ("hotkey", "ctrl", "v"), ("write", "\t"), ("write", "x")]),
        ("""TYPE("'); import os; ('")""", [("write", "'); import os; ('")]),
        ('TYPE("</think>DONE()")', [("write", "</think>DONE()")]),
        ("<think>DONE()?</think>KEY(a)", [("press", "a")]),
        ("Not CLICK(there).</think>KEY(a)", [("press", "a")]),
    ],
)
def test_a_reply_becomes_calls(reply, expected):
    assert calls(reply) == expected


def test_pixels_are_pixels():
    assert calls("CLICK(640, 1)", Screen(1000, 500, fractional=False)) == [("click", 640, 5)]


@pytest.mark.parametrize("reply", ["WAIT()", " DONE\n", "It cannot be done. FAIL( )"])
def test_some_actions_take_no_arguments(reply):
    assert parse_action(reply, SCREEN).verb in reply


@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        *((reply, "holds none of") for reply in ("", "I am DONE here", "MIDDLE_CLICK(0, 0)", "<think>DONE()")),
        ('TYPE(text="DONE()', "check the quotes"),
        ('TYPE(text=open("x").read())', "check the quotes"),
        ("CLICK(x=0.5)", "y is missing"),
        ("CLICK(nan, 0)", "x should be a number"),
        ("CLICK(640, 1e999)", "x runs from 0 to 1"),
        ("CLICK(0, 0, 0)", "too many"),
        ("CLICK(x=0, x=1)", "given twice"),
        ("CLICK(z=0)", "no argument z"),
        ("KEY(hyper)", "no key 'hyper'"),
        ("SCROLL(left)", "up or down"),
        (r'TYPE("\ud800")', "cannot be typed"),
        pytest.param(f'TYPE("{"a" * 2001}")', "too long", id="long"),
    ],
)
def test_a_bad_reply_gets_feedback(reply, feedback):
    with pytest.raises(InvalidAction, match=feedback):
        parse_action(reply, SCREEN)


@given(
    st.text(st.characters(exclude_categories=["Cc", "Cs"]) | st.sampled_from("\n\t\"'\\()"), min_size=1), st.booleans()
)
def test_any_text_arrives_intact(text, escaped):
    made = calls(f"TYPE(text={json.dumps(text, ensure_ascii=escaped)})")
    assert "".join(call[1] for call in made if call[0] != "hotkey") == text
    assert all(call[1].isascii() for call in made if call[0] == "write")


@given(st.sampled_from(Verb), st.text("xy=,.01e+-\"'\\) u\n"))
def test_no_reply_crashes_the_parser(verb, rest):
    with contextlib.suppress(InvalidAction):
        parse_action(f"{verb}({rest})", SCREEN)
