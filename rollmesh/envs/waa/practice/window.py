"""The X window of an application: it turns events into the application's input, and shows its picture."""

from typing import Any

from Xlib import XK, X
from Xlib.display import Display

from rollmesh.envs.waa.practice.clipboard import Clipboard
from rollmesh.envs.waa.practice.widgets import App, paint, widget_at

DOUBLE_CLICK_MS = 500
_TYPED = {XK.XK_Return: "\n", XK.XK_Tab: "\t"}
_NAMED = {XK.string_to_keysym(name): name for name in ("BackSpace", "Delete", "Escape")}


class Window:
    def __init__(self, display: Display, clipboard: Clipboard, app: App, size: tuple[int, int]) -> None:
        self.app = app
        self._display, self._clipboard, self._size = display, clipboard, size
        self._last_press: Any = None
        self._stale = True
        root = display.screen().root
        # The picture is the window's background, so that the server redraws it without asking.
        self._picture = root.create_pixmap(*size, 24)
        self._context = self._picture.create_gc()
        events = X.ButtonPressMask | X.ButtonReleaseMask | X.KeyPressMask
        self._window = root.create_window(0, 0, *size, 0, X.CopyFromParent, event_mask=events)
        self._window.set_wm_name(app.title.encode("ascii", "replace").decode())
        self._window.map()
        self._window.set_input_focus(X.RevertToPointerRoot, X.CurrentTime)

    def close(self) -> None:
        self._window.destroy()
        self._context.free()
        self._picture.free()

    def forget_click(self) -> None:
        self._last_press = None

    def handle(self, event: Any) -> None:
        if event.type in (X.ButtonPress, X.ButtonRelease):
            self._button(event)
        elif event.type == X.KeyPress:
            self._key(event)
        elif event.type == X.SelectionNotify and (text := self._clipboard.receive(event)):
            self.app.write(text)
        self._stale = True

    def repaint(self) -> None:
        if self._stale:
            self._stale = False
            self._picture.put_pil_image(self._context, 0, 0, paint(self.app, self._size))
            self._window.change_attributes(background_pixmap=self._picture)
            self._window.clear_area()

    def _button(self, event: Any) -> None:
        x, y, button = event.event_x, event.event_y, event.detail
        at = x / self._size[0], y / self._size[1]
        if event.type == X.ButtonRelease:
            self.app.release(at, button)
            return
        last, self._last_press = self._last_press, event
        again = last is not None and (last.event_x, last.event_y, last.detail) == (x, y, button)
        double = again and event.time - last.time <= DOUBLE_CLICK_MS
        self.app.press(widget_at(self.app, x, y, self._size), at, button, double)

    def _key(self, event: Any) -> None:
        plain, shifted = (self._display.keycode_to_keysym(event.detail, level) for level in (0, 1))
        keysym = shifted if shifted and event.state & X.ShiftMask else plain
        text = chr(keysym) if ord(" ") <= keysym <= ord("~") else _TYPED.get(keysym, "")
        if event.state & (X.Mod1Mask | X.Mod4Mask):  # no application has a use for Alt or Win
            return
        if event.state & X.ControlMask:
            if text.lower() == "v":
                self._clipboard.ask(self._window)
            else:
                self.app.key(f"ctrl+{text.lower()}")
        elif text:
            self.app.write(text)
        elif keysym in _NAMED:
            self.app.key(_NAMED[keysym])
