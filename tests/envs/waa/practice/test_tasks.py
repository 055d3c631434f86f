from collections import Counter

import pytest

from rollmesh.envs.waa.practice import tasks
from rollmesh.envs.waa.practice.apps import COLOURS, Colours, Sign
from rollmesh.envs.waa.practice.widgets import paint, widget_at


def test_only_the_picture_tells_the_colour():
    pictures, texts, answers = set(), set(), Counter()
    for n in range(300):
        task, app = tasks.find(f"match-colour-{n}"), Colours(n)
        picture = paint(app, (128, 128))
        _, shade = max((count, pixel) for count, pixel in picture.getcolors(128 * 128) if len(set(pixel)) > 1)
        answer = task["evaluator"]["expected"]["rules"]["expected"]
        assert COLOURS[shade.index(max(shade))] == answer
        pictures.add(picture.tobytes())
        texts.add((task["instruction"], app.title, *app.widgets()))
        answers[answer] += 1
    assert (len(pictures), len(texts), answers) == (300, 1, dict.fromkeys(COLOURS, 100))


def test_the_buttons_fill_the_bottom_of_the_screen():
    def at(x, y):
        return getattr(widget_at(Colours(0), x, y, (1000, 500)), "name", None)

    for y in (400, 499):
        assert [at(x, y) for x in (0, 349, 350, 649, 650, 999)] == ["red", "red", "green", "green", "blue", "blue"]
    assert at(500, 399) is None


@pytest.mark.parametrize("task_id", ["match-colour", "match-colour--1", "match-colour-x", "other-1", ""])
def test_an_unknown_id_finds_nothing(task_id):
    assert tasks.find(task_id) is None


@pytest.mark.slow
@pytest.mark.parametrize("family", tasks.FAMILIES)
def test_an_idle_episode_scores_0_and_a_setup_leaves_no_trace(desktop, family):
    task = desktop.set_up(f"{family}-7")
    first = desktop.screenshot()
    assert desktop.score(task) == 0
    desktop.act("pyautogui.click(250, 450); pyautogui.keyDown('ctrl'); pyautogui.mouseDown(100, 100)")
    assert desktop.screenshot() != first
    desktop.set_up(f"{family}-7")
    assert desktop.screenshot() == first


@pytest.mark.slow
def test_a_screenshot_shows_the_last_request_at_once(desktop):
    for n in range(12):
        desktop.set_up(f"match-colour-{n}")
        below_the_pointer = (0, 40, 512, 512)
        assert desktop.picture().crop(below_the_pointer) == paint(Colours(n), (512, 512)).crop(below_the_pointer)
        desktop.act("pyautogui.click(100, 460)")
        assert desktop.picture().getpixel((10, 500)) == (0x90, 0x90, 0x90)


@pytest.mark.slow
@pytest.mark.parametrize(("clicks", "score"), [(["green", "red"], 1), (["red", "green"], 0)])
def test_the_first_button_decides(desktop, clicks, score):
    task = desktop.set_up("match-colour-1")
    desktop.act("pyautogui.click(256, 200)")
    for name in clicks:
        desktop.act(f"pyautogui.click{desktop.widgets()[name]}")
    assert desktop.score(task) == score


@pytest.mark.slow
def test_two_clicks_are_no_double_click(desktop):
    desktop.set_up("open-folder-0")
    where = desktop.widgets()["Music"]
    for _ in range(2):
        desktop.act(f"pyautogui.click{where}")
    assert "Opened Music" not in desktop.widgets()


@pytest.mark.slow
def test_the_editor_takes_keys_as_pyautogui_sends_them(desktop):
    desktop.set_up("save-note-0")
    desktop.act("pyautogui.write('lost'); pyautogui.click(200, 200); pyautogui.write('old')")
    assert "old" in desktop.widgets()
    printable = "".join(map(chr, range(32, 127))) + "\n\t"
    desktop.act(f"pyautogui.hotkey('ctrl', 'a'); pyautogui.write({printable + 'xé'!r}); pyautogui.press('backspace')")
    assert printable in desktop.widgets()


def test_signs_all_differ_and_only_the_picture_shows_the_room():
    signs = [Sign(n) for n in range(504)]
    assert len({tuple(sign.numbers.values()) for sign in signs}) == 504
    assert paint(signs[0], (128, 128)) != paint(signs[1], (128, 128)) and not signs[0].widgets()
    for key in (signs[7].numbers["Room"], "x"):
        signs[7].write(key)
    assert signs[7].result == tasks.find("read-sign-7")["evaluator"]["expected"]["rules"]["expected"]
