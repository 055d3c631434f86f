"""The tasks, as WAA's task JSON. An id is `<family>-<n>`, and any n is a variant."""

import re
from collections.abc import Callable
from typing import Any

from rollmesh.envs.waa.practice.apps import Colours, Folders, Rows, Sign

Json = dict[str, Any]

DOCUMENTS = "C:\\Users\\Docker\\Documents"
TEXTS = (
    "=SUM(A1:A{n})",
    '=IF(B{n}>0,"yes","it\'s not")',
    "Grüße aus Köln, {n} €",
    "C:\\new\\table_{n}.txt",
    "会议 {n} 🙂",
)


def find(task_id: str) -> Json | None:
    parts = re.fullmatch(r"([a-z-]+)-([0-9]{1,30})", task_id)
    if not parts or parts[1] not in FAMILIES:
        return None
    common = {"id": task_id, "snapshot": "practice", "source": "rollmesh", "trajectory": "trajectories/"}
    return common | FAMILIES[parts[1]](int(parts[2]))


def _task(instruction: str, launch: list[str], expected: str, read: tuple[str, ...] = ("result",)) -> Json:
    return {
        "instruction": instruction,
        "config": [{"type": "launch", "parameters": {"command": launch}}],
        "related_apps": launch[:1],
        "evaluator": {
            "func": "exact_match",
            "result": {"type": "vm_command_line", "command": list(read)},
            "expected": {"type": "rule", "rules": {"expected": expected}},
        },
    }


def _match_colour(n: int) -> Json:
    return _task("Click the button that names the colour of the shape.", ["colours", str(n)], Colours(n).colour)


def _read_sign(n: int) -> Json:
    return _task("Press the key for the room number.", ["sign", str(n)], Sign(n).numbers["Room"])


def _note(instruction: str, name: str, n: int) -> Json:
    text, path = TEXTS[n % len(TEXTS)].format(n=n), f"{DOCUMENTS}\\{name}-{n}.txt"
    return _task(f"{instruction} The text is: {text}", ["editor", path], text, ("cat", path))


def _save_note(n: int) -> Json:
    return _note("Click the field, type the text and save it with ctrl+s.", "note", n)


def _type_note(n: int) -> Json:
    """Saved by a post-step that the evaluate server skips, as many of WAA's tasks are."""
    task = _note("Click the field and type the text.", "draft", n)
    save = ["python", "-c", "import pyautogui; pyautogui.hotkey('ctrl', 's')"]
    task["evaluator"]["postconfig"] = [
        {"type": "activate_window", "parameters": {"window_name": f"draft-{n}.txt - Editor", "strict": True}},
        {"type": "execute", "parameters": {"command": save}},
    ]
    return task


def _open_folder(n: int) -> Json:
    name = Folders(n).wanted
    return _task(f"Open the folder {name} with a double click.", ["folders", str(n)], f"Opened {name}")


def _delete_folder(n: int) -> Json:
    name = Folders(n).wanted
    return _task(f"Delete the folder {name} from its right-click menu.", ["folders", str(n)], f"Deleted {name}")


def _scroll_list(n: int) -> Json:
    name = Rows(n).wanted
    return _task(f"Scroll down to {name} and click it.", ["rows", str(n)], name)


def _drag_card(n: int) -> Json:
    return _task("Drag the card into the tray.", ["board", str(n)], "Card in tray")


FAMILIES: dict[str, Callable[[int], Json]] = {
    "match-colour": _match_colour,
    "read-sign": _read_sign,
    "save-note": _save_note,
    "type-note": _type_note,
    "open-folder": _open_folder,
    "delete-folder": _delete_folder,
    "scroll-list": _scroll_list,
    "drag-card": _drag_card,
}
