"""The practice machine: one screen, at most one open window, and files that exist only in memory."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from xml.etree import ElementTree

from Xlib import X
from Xlib.display import Display

from rollmesh.envs.waa.practice.clipboard import Clipboard
from rollmesh.envs.waa.practice.devices import Devices
from rollmesh.envs.waa.practice.widgets import App
from rollmesh.envs.waa.practice.window import Window

PARKED = (0.95, 0.015)  # in the title bar, where the pointer hides nothing


class PracticeMachine:
    """Safe for threads. Like a real one, it does nothing to keep two clients' requests apart."""

    def __init__(self, display: Display) -> None:
        self.files: dict[str, bytes] = {}
        self._clipboard = Clipboard(display)
        self._display, self._devices = display, Devices(display)
        self.size = self._devices.size
        self._lock = threading.RLock()
        self._window: Window | None = None
        root = display.screen().root
        root.change_attributes(background_pixel=0x506070)
        root.clear_area()
        self.restore()

    @contextmanager
    def devices(self) -> Iterator[Devices]:
        """Whatever the block does to them, the window has handled by its end."""
        with self._lock:
            if self._window:
                self._window.forget_click()  # two quick requests are two clicks, however quick
            try:
                yield self._devices
            finally:
                self.handle_events()

    def handle_events(self) -> None:
        """Until there are none. A round trip brings in all that earlier requests caused, so nothing need sleep."""
        with self._lock:
            self._display.sync()
            while self._display.pending_events():
                event = self._display.next_event()
                if event.type == X.SelectionRequest:
                    self._clipboard.answer(event)
                elif self._window:
                    self._window.handle(event)
                if event.type in (X.SelectionRequest, X.KeyPress):
                    self._display.sync()

    def show(self, app: App | None) -> None:
        """Replaces the open window, and leaves no trace of earlier input."""
        with self._lock:
            with self.devices() as devices:
                devices.release_all()
                devices.move(int(PARKED[0] * self.size[0]), int(PARKED[1] * self.size[1]))
            if self._window:
                self._window.close()
            self._window = Window(self._display, self._clipboard, app, self.size) if app else None

    def restore(self) -> None:
        """As reverting to a snapshot does."""
        with self._lock:
            self.show(None)
            self.files.clear()
            self._clipboard.copy("")

    def copy(self, text: str) -> None:
        with self._lock:
            self._clipboard.copy(text)

    @property
    def app(self) -> App | None:
        window = self._window
        return window.app if window else None

    def screenshot(self) -> bytes:
        with self._lock:
            self.repaint()
            image = self._devices.screenshot()
        image.save(png := io.BytesIO(), "PNG", compress_level=1)
        return png.getvalue()

    def repaint(self) -> None:
        with self._lock:
            self.handle_events()
            if self._window:
                self._window.repaint()

    def accessibility(self) -> str:
        tree = ElementTree.Element("desktop")
        with self._lock:
            if app := self.app:
                window = ElementTree.SubElement(tree, "window", name=app.title)
                for widget in app.widgets():
                    edges = zip(("left", "top", "right", "bottom"), map(str, widget.pixels(self.size)), strict=True)
                    ElementTree.SubElement(window, widget.role, {"name": widget.name, **dict(edges)})
        return ElementTree.tostring(tree, encoding="unicode")
