"""The `waa` environment against the practice desktop."""

import json
from contextlib import asynccontextmanager

import pytest

from rollmesh.envs.waa.env import WAADesktop
from rollmesh.envs.waa.practice.apps import Folders
from rollmesh.envs.waa.practice.tasks import TEXTS

pytestmark = pytest.mark.slow

FIELD, SAVE = "CLICK(x=0.5, y=0.5)", 'KEY(key="ctrl+s")'


@asynccontextmanager
async def episode(desktop, task_id, **config):
    env = WAADesktop({**desktop.urls, "task_id": task_id, "action_wait": 0, "setup_wait": 0, **config})
    try:
        yield env, await env.reset(0)
    finally:
        await env.close()


async def play(desktop, task_id, *replies):
    async with episode(desktop, task_id) as (env, _):
        for reply in replies:
            assert (await env.step(reply)).valid, reply
        return (await env.finish()).reward


def typing(text):
    return f"TYPE(text={json.dumps(text, ensure_ascii=False)})"


@pytest.mark.parametrize("n", range(3))
async def test_one_button_matches_the_colour(desktop, n):
    scores = [await play(desktop, f"match-colour-{n}", f"CLICK(x={x}, y=0.9)") for x in (0.2, 0.5, 0.8)]
    assert scores == [float(index == n) for index in range(3)]


async def test_a_formula_arrives_intact(desktop):
    async with episode(desktop, "save-note-0") as (env, _):
        for reply in (FIELD, 'TYPE(text="=SUM(A1:A3)")', "WAIT()"):
            await env.step(reply)
        assert "=SUM(A1:A3)" in desktop.widgets()
        await env.step(typing("\n'); import os #\té\n"))
        assert "=SUM(A1:A3)\n'); import os #\té\n" in desktop.widgets()


@pytest.mark.parametrize("n", range(len(TEXTS)))
async def test_a_note_scores_once_it_is_typed_and_saved(desktop, n):
    async with episode(desktop, f"save-note-{n}") as (_, first):
        text = typing(first.text.partition("The text is: ")[2])
    assert await play(desktop, f"save-note-{n}", FIELD, text, "DONE()") == 0
    assert await play(desktop, f"save-note-{n}", text, SAVE, "DONE()") == 0
    assert await play(desktop, f"save-note-{n}", FIELD, text, SAVE, "DONE()") == 1


async def test_a_saved_file_pays_the_next_episode_until_the_machine_is_restored(desktop):
    assert await play(desktop, "save-note-5", FIELD, typing("=SUM(A1:A5)"), SAVE) == 1
    assert await play(desktop, "save-note-5") == 1
    assert await play(desktop, "save-note-5", "FAIL()") == 0
    desktop.post("/restore")
    assert await play(desktop, "save-note-5") == 0


async def test_the_client_runs_the_post_step_that_the_server_skips(desktop):
    task = desktop.set_up("type-note-5")
    desktop.act("pyautogui.click(200, 200); pyautogui.write('=SUM(A1:A5)')")
    assert desktop.score(task) == 0
    assert await play(desktop, "type-note-5", FIELD, typing("=SUM(A1:A5)")) == 1


@pytest.mark.parametrize(
    ("task_id", "replies"),
    [
        ("open-folder-3", [("DOUBLE_CLICK(x={}, y={})", Folders(3).wanted)]),
        ("delete-folder-4", [("RIGHT_CLICK(x={}, y={})", Folders(4).wanted), ("CLICK(x={}, y={})", "Delete")]),
        ("scroll-list-4", [('SCROLL(x={}, y={}, direction="down")', "Row 8")] * 2 + [("CLICK(x={}, y={})", "Row 13")]),
        ("drag-card-2", [("DRAG(x={}, y={}, end_x={}, end_y={})", "Card", "Tray")]),
    ],
)
async def test_each_pointer_verb_solves_its_task(desktop, task_id, replies):
    async with episode(desktop, task_id, action_type="pixel") as (env, first):
        for reply, *names in replies:
            outcome = await env.step(reply.format(*(value for name in names for value in desktop.widgets()[name])))
            assert outcome.observation.state_key != first.state_key
        assert (await env.finish()).success


async def test_the_client_recovers_from_the_fail_safe(desktop):
    async with episode(desktop, "match-colour-2") as (env, _):
        desktop.act("pyautogui.moveTo(511, 0)")
        before = len(desktop.requests())
        await env.step("CLICK(x=0.8, y=0.9)")
        sent = [(row["path"], row["status"]) for row in desktop.requests()[before:] if row["method"] == "POST"]
        assert sent == [("/execute_windows", 500), ("/execute", 200), ("/execute_windows", 200)]
        assert (await env.finish()).success


async def test_no_chord_harms_the_desktop(desktop):
    chords = "ctrl+alt+backspace", "ctrl+alt+f1", "alt+f4", "win+r", "capslock", "ctrl+v", "esc"
    keys = [f'KEY(key="{chord}")' for chord in chords]
    assert await play(desktop, "save-note-5", FIELD, *keys, typing("=SUM(A1:A5)"), SAVE) == 1
