"""The desktop's applications. Each fills the screen, and is a pure function of its variant and its input."""

import itertools
import random
from collections.abc import Callable

from PIL import ImageDraw, ImageFont

from rollmesh.envs.waa.practice.devices import LEFT, RIGHT, WHEEL_DOWN, WHEEL_UP
from rollmesh.envs.waa.practice.widgets import DARK, GREY, SELECTED, App, Box, Point, Widget

COLOURS = ("red", "green", "blue")
NAMES = ("Budget", "Letters", "Music", "Photos", "Recipes", "Travel")


class Colours(App):
    """One shape, and a button for each colour. The first button clicked is the answer."""

    title = "Match the colour"
    EDGES = (0, 0.35, 0.65, 1)

    def __init__(self, variant: int) -> None:
        self._variant = variant
        self.colour = COLOURS[variant % len(COLOURS)]

    def widgets(self) -> list[Widget]:
        return [
            Widget("button", name, (left, 0.8, right, 1), "#909090" if name == self.result else GREY, font=0.08)
            for name, left, right in zip(COLOURS, self.EDGES, self.EDGES[1:], strict=False)
        ]

    def decorate(self, draw: ImageDraw.ImageDraw, size: tuple[int, int]) -> None:
        (width, height), rng = size, random.Random(self._variant)
        strong, weak = rng.randint(160, 245), rng.randint(0, 45)
        fill = tuple(strong if name == self.colour else weak + rng.randint(0, 10) for name in COLOURS)
        radius = rng.uniform(0.24, 0.34) * min(size)
        x, y = rng.uniform(radius, width - radius), rng.uniform(0.08 * height + radius, 0.78 * height - radius)
        if sides := rng.choice([0, 3, 4, 5, 6]):
            draw.regular_polygon((x, y, radius), sides, rng.choice([0, 15, 30, 45]), fill)
        else:
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill)

    def press(self, target: Widget | None, at: Point, button: int, double: bool) -> None:
        if target and button == LEFT and not self.result:
            self.result = target.name


class Sign(App):
    """Three numbers, which only the picture shows. The first key typed is the answer."""

    title = "Door"
    LABELS = ("Floor", "Room", "Code")

    def __init__(self, variant: int) -> None:
        every = list(itertools.permutations("123456789", len(self.LABELS)))
        random.Random(0).shuffle(every)  # so that the 504 first variants all differ
        self.numbers = dict(zip(self.LABELS, every[variant % len(every)], strict=True))

    def decorate(self, draw: ImageDraw.ImageDraw, size: tuple[int, int]) -> None:
        font = ImageFont.load_default(0.14 * min(size))
        for line, (label, number) in enumerate(self.numbers.items(), 1):
            draw.text((size[0] / 2, line * size[1] / 4), f"{label}: {number}", "black", font, anchor="mm")

    def write(self, text: str) -> None:
        self.result = self.result or text


class Editor(App):
    """A field that takes text, at its end, once it is clicked. Ctrl+s saves."""

    def __init__(self, name: str, text: str, save: Callable[[str], None]) -> None:
        self.result, self._save = text, save
        self._focused = self._selected = self._saved = False
        self.title = f"{name} - Editor"

    def widgets(self) -> list[Widget]:
        fill = SELECTED if self._selected else "white" if self._focused else "#eeeeee"
        status = "Saved" if self._saved else "Not saved" if self._focused or self.result else "Click the field to type"
        return [
            Widget("edit", self.result, (0.05, 0.12, 0.95, 0.85), fill, outline="blue" if self._focused else DARK),
            Widget("status", status, (0, 0.92, 1, 1)),
        ]

    def press(self, target: Widget | None, at: Point, button: int, double: bool) -> None:
        if button == LEFT:
            self._focused, self._selected = target is not None and target.role == "edit", False

    def write(self, text: str) -> None:
        if self._focused:
            self.result = ("" if self._selected else self.result) + text
            self._selected = self._saved = False

    def key(self, chord: str) -> None:
        if chord == "ctrl+s":
            self._save(self.result)
            self._saved = True
        elif chord == "ctrl+a":
            self._selected = self._focused
        elif self._focused and (chord == "BackSpace" or (chord == "Delete" and self._selected)):
            self.result = self.result[:-1]
            self.write("")


class Folders(App):
    """A double click opens a folder, and a right click offers to open or delete it. The first such act counts."""

    title = "Folders"

    def __init__(self, variant: int) -> None:
        rng = random.Random(variant)
        self._names = rng.sample(NAMES, len(NAMES))
        self.wanted = rng.choice(NAMES)
        self._selected = ""
        self._menu: Point | None = None

    def widgets(self) -> list[Widget]:
        found = [Widget("status", self.result, (0, 0.92, 1, 1))]
        for index, name in enumerate(self._names):
            left, top = 0.06 + 0.31 * (index % 3), 0.15 + 0.35 * (index // 3)
            if self.result != f"Deleted {name}":
                fill = SELECTED if name == self._selected else "#f4dc8c"
                found.append(Widget("folder", name, (left, top, left + 0.26, top + 0.24), fill))
        if self._menu:
            left, top = min(self._menu[0], 0.75), self._menu[1]
            found.append(Widget("menuitem", "Open", (left, top, left + 0.25, top + 0.08)))
            found.append(Widget("menuitem", "Delete", (left, top + 0.08, left + 0.25, top + 0.16)))
        return found

    def press(self, target: Widget | None, at: Point, button: int, double: bool) -> None:
        if self.result or button not in (LEFT, RIGHT):
            return
        self._menu = None
        if target and target.role == "menuitem" and button == LEFT:
            self.result = f"{'Opened' if target.name == 'Open' else 'Deleted'} {self._selected}"
        elif target and target.role == "folder":
            self._selected = target.name
            if button == RIGHT:
                self._menu = at
            elif double:
                self.result = f"Opened {target.name}"

    def key(self, chord: str) -> None:
        if chord == "Escape":
            self._menu = None


class Rows(App):
    """A list that is longer than the window, and moves a row for each notch of the wheel. The first click counts."""

    title = "List"
    SHOWN, TOTAL = 8, 20

    def __init__(self, variant: int) -> None:
        self.wanted = f"Row {self.SHOWN + 1 + variant % (self.TOTAL - self.SHOWN)}"
        self._first = 0

    def widgets(self) -> list[Widget]:
        rows = [(f"Row {self._first + index + 1}", 0.09 + 0.11 * index) for index in range(self.SHOWN)]
        return [
            Widget("listitem", name, (0.05, top, 0.95, top + 0.11), SELECTED if name == self.result else "white")
            for name, top in rows
        ]

    def press(self, target: Widget | None, at: Point, button: int, double: bool) -> None:
        if button in (WHEEL_UP, WHEEL_DOWN):
            self._first = min(max(self._first + (1 if button == WHEEL_DOWN else -1), 0), self.TOTAL - self.SHOWN)
        elif target and button == LEFT and not self.result:
            self.result = target.name


class Board(App):
    """A card, which can be dragged, and a tray."""

    title = "Board"

    def __init__(self, variant: int) -> None:
        rng = random.Random(variant)
        sides = rng.sample([0.22, 0.78], 2)
        self._card, self._tray = ((x, rng.uniform(0.25, 0.8)) for x in sides)
        self._held = False

    def widgets(self) -> list[Widget]:
        return [
            Widget("tray", "Tray", _around(self._tray, 0.17)),
            Widget("card", "Card", _around(self._card, 0.09), "#f4dc8c"),
        ]

    def press(self, target: Widget | None, at: Point, button: int, double: bool) -> None:
        if button == LEFT:
            self._held = target is not None and target.role == "card"

    def release(self, at: Point, button: int) -> None:
        if button == LEFT and self._held:
            left, top, right, bottom = _around(self._tray, 0.17)
            self._card, self._held = at, False
            self.result = "Card in tray" if left <= at[0] <= right and top <= at[1] <= bottom else ""


def _around(centre: Point, reach: float) -> Box:
    return centre[0] - reach, centre[1] - reach, centre[0] + reach, centre[1] + reach
