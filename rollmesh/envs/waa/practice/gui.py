"""The part of PyAutoGUI that the desktop offers. Glides and pauses between keys take no time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rollmesh.envs.waa.practice.devices import LEFT, MIDDLE, RIGHT, WHEEL_DOWN, WHEEL_UP, Devices
from rollmesh.envs.waa.practice.machine import PracticeMachine

FAIL_SAFE = (
    "PyAutoGUI fail-safe triggered from mouse moving to a corner of the screen. To disable this fail-safe, "
    "set pyautogui.FAILSAFE to False. DISABLING FAIL-SAFE IS NOT RECOMMENDED."
)
MAX_REPEATS = 1000
_BUTTONS = {"left": LEFT, "primary": LEFT, "middle": MIDDLE, "right": RIGHT, "secondary": RIGHT}

Coordinate = float | None


class FailSafeException(Exception):
    pass


class Gui:
    """PyAutoGUI as one Python process sees it. The methods in CALLS have its names and argument orders."""

    CALLS = (
        *("moveTo", "click", "doubleClick", "rightClick", "mouseDown", "mouseUp", "dragTo", "drag", "scroll"),
        *("write", "typewrite", "press", "hotkey", "keyDown", "keyUp"),
    )

    def __init__(self, machine: PracticeMachine) -> None:
        self.machine = machine
        self.fail_safe = True

    def moveTo(self, x: Coordinate = None, y: Coordinate = None, duration: float = 0) -> None:
        with self._at(x, y):
            pass

    def click(
        self,
        x: Coordinate = None,
        y: Coordinate = None,
        clicks: int = 1,
        interval: float = 0,
        button: str = "left",
        duration: float = 0,
    ) -> None:
        with self._at(x, y) as devices:
            _tap(devices, _button(button), clicks)

    def doubleClick(
        self, x: Coordinate = None, y: Coordinate = None, interval: float = 0, button: str = "left", duration: float = 0
    ) -> None:
        self.click(x, y, 2, button=button)

    def rightClick(self, x: Coordinate = None, y: Coordinate = None, interval: float = 0, duration: float = 0) -> None:
        self.click(x, y, button="right")

    def mouseDown(self, x: Coordinate = None, y: Coordinate = None, button: str = "left") -> None:
        with self._at(x, y) as devices:
            devices.button(_button(button), True)

    def mouseUp(self, x: Coordinate = None, y: Coordinate = None, button: str = "left") -> None:
        with self._at(x, y) as devices:
            devices.button(_button(button), False)

    def dragTo(self, x: Coordinate = None, y: Coordinate = None, duration: float = 0, *, button: str = "left") -> None:
        with self._at() as devices:
            end = _target(devices, x, y)
            devices.button(_button(button), True)
            devices.move(*end)
            devices.button(_button(button), False)

    def drag(self, xOffset: float = 0, yOffset: float = 0, duration: float = 0, *, button: str = "left") -> None:
        with self._at() as devices:
            x, y = devices.position()
            self.dragTo(x + xOffset, y + yOffset, button=button)

    def scroll(self, clicks: int, x: Coordinate = None, y: Coordinate = None) -> None:
        with self._at(x, y) as devices:
            _tap(devices, WHEEL_UP if clicks > 0 else WHEEL_DOWN, abs(int(clicks)))

    def write(self, message: Sequence[str], interval: float = 0) -> None:
        with self._at():
            for key in message:
                self.hotkey(key)

    typewrite = write

    def press(self, keys: str | list[str], presses: int = 1, interval: float = 0) -> None:
        self.write(([keys] if isinstance(keys, str) else keys) * _repeats(presses))

    def hotkey(self, *keys: str, interval: float = 0) -> None:
        with self._at() as devices:
            try:
                for key in keys:
                    devices.key(key, True)
            finally:
                for key in reversed(keys):
                    devices.key(str(key), False)

    def keyDown(self, key: str) -> None:
        with self._at() as devices:
            devices.key(key, True)

    def keyUp(self, key: str) -> None:
        with self._at() as devices:
            devices.key(key, False)

    @contextmanager
    def _at(self, x: Coordinate = None, y: Coordinate = None) -> Iterator[Devices]:
        with self.machine.devices() as devices:
            where = zip(devices.position(), devices.size, strict=True)
            if self.fail_safe and all(value in (0, extent - 1) for value, extent in where):
                raise FailSafeException(FAIL_SAFE)
            if (x, y) != (None, None):
                devices.move(*_target(devices, x, y))
            yield devices


def _target(devices: Devices, x: Any, y: Any) -> tuple[int, int]:
    if isinstance(x, tuple | list):
        x, y = x
    now = devices.position()
    return now[0] if x is None else int(x), now[1] if y is None else int(y)


def _button(name: str) -> int:
    if name not in _BUTTONS:
        raise ValueError(f"button must be one of {', '.join(_BUTTONS)}")
    return _BUTTONS[name]


def _repeats(count: int) -> int:
    if count > MAX_REPEATS:
        raise ValueError(f"the practice desktop repeats an input at most {MAX_REPEATS} times")
    return count


def _tap(devices: Devices, button: int, count: int) -> None:
    for _ in range(_repeats(count)):
        devices.button(button, True)
        devices.button(button, False)
