"""The screen, pointer and keyboard of an X server. Input goes through XTEST, so windows get it as from hardware."""

from PIL import Image, ImageDraw
from Xlib import XK, X
from Xlib.display import Display

LEFT, MIDDLE, RIGHT, WHEEL_UP, WHEEL_DOWN = 1, 2, 3, 4, 5

# PyAutoGUI's names for keys, and X's.
_KEYS = {
    **dict.fromkeys(["enter", "return", "\n", "\r"], "Return"),
    **dict.fromkeys(["ctrl", "ctrlleft", "ctrlright"], "Control_L"),
    **dict.fromkeys(["shift", "shiftleft", "shiftright"], "Shift_L"),
    **dict.fromkeys(["alt", "altleft", "altright"], "Alt_L"),
    **dict.fromkeys(["win", "winleft", "winright"], "Super_L"),
    **dict.fromkeys(["backspace", "\b"], "BackSpace"),
    **dict.fromkeys(["tab", "\t"], "Tab"),
    **dict.fromkeys(["esc", "escape"], "Escape"),
    **dict.fromkeys(["del", "delete"], "Delete"),
    **dict.fromkeys(["pageup", "pgup"], "Prior"),
    **dict.fromkeys(["pagedown", "pgdn"], "Next"),
    **{name: name.title() for name in ["up", "down", "left", "right", "home", "end", "insert"]},
    **{f"f{number}": f"F{number}" for number in range(1, 13)},
    "space": "space",
}
_ARROW = [(0, 0), (0, 15), (4, 12), (7, 18), (9, 17), (7, 11), (11, 11)]


class Devices:
    def __init__(self, display: Display) -> None:
        self._display = display
        screen = display.screen()
        self._root = screen.root
        self.size: tuple[int, int] = screen.width_in_pixels, screen.height_in_pixels
        self._held: set[tuple[int, int]] = set()

    def screenshot(self) -> Image.Image:
        pixels = self._root.get_image(0, 0, *self.size, X.ZPixmap, 0xFFFFFFFF).data
        image = Image.frombytes("RGB", self.size, pixels, "raw", "BGRX")
        x, y = self.position()
        ImageDraw.Draw(image).polygon([(x + dx, y + dy) for dx, dy in _ARROW], fill="white", outline="black")
        return image

    def position(self) -> tuple[int, int]:
        pointer = self._root.query_pointer()
        return pointer.root_x, pointer.root_y

    def move(self, x: int, y: int) -> None:
        x, y = (min(max(value, 0), extent - 1) for value, extent in zip((x, y), self.size, strict=True))
        self._display.xtest_fake_input(X.MotionNotify, x=x, y=y)

    def button(self, button: int, down: bool) -> None:
        self._switch(X.ButtonPress, X.ButtonRelease, button, down)

    def key(self, name: str, down: bool) -> None:
        """Like PyAutoGUI, this silently skips what is not on a US keyboard."""
        if name.lower() in _KEYS:
            keysym = XK.string_to_keysym(_KEYS[name.lower()])
        elif len(name) == 1 and " " <= name <= "~":
            keysym = ord(name)
        else:
            return
        keycode, level = next(iter(self._display.keysym_to_keycodes(keysym)))
        shifted = down and level == 1
        if shifted:
            self.key("shift", True)
        self._switch(X.KeyPress, X.KeyRelease, keycode, down)
        if shifted:
            self.key("shift", False)

    def release_all(self) -> None:
        while self._held:
            self._display.xtest_fake_input(*self._held.pop())

    def _switch(self, press: int, release: int, code: int, down: bool) -> None:
        self._display.xtest_fake_input(press if down else release, code)
        (self._held.add if down else self._held.discard)((release, code))
