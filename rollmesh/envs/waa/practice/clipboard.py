"""X's CLIPBOARD selection: its owner hands the text to whichever window asks."""

from typing import Any

from Xlib import X
from Xlib.display import Display
from Xlib.protocol.event import SelectionNotify

MAX_BYTES = 200_000  # what fits one X request


class Clipboard:
    def __init__(self, display: Display) -> None:
        self._owner = display.screen().root.create_window(0, 0, 1, 1, 0, X.CopyFromParent)
        self._selection, self._utf8 = display.get_atom("CLIPBOARD"), display.get_atom("UTF8_STRING")
        self._data = b""

    def copy(self, text: str) -> None:
        data = text.encode()
        if len(data) > MAX_BYTES:
            raise ValueError(f"the clipboard holds at most {MAX_BYTES} bytes")
        self._data = data
        self._owner.set_selection_owner(self._selection, X.CurrentTime)

    def ask(self, window: Any) -> None:
        """The answer reaches the window as a SelectionNotify event, for `receive`."""
        window.convert_selection(self._selection, self._utf8, self._selection, X.CurrentTime)

    def answer(self, request: Any) -> None:
        where = request.property if request.target == self._utf8 else X.NONE
        if where:
            request.requestor.change_property(where, self._utf8, 8, self._data)
        fields = {name: getattr(request, name) for name in ("time", "requestor", "selection", "target")}
        request.requestor.send_event(SelectionNotify(property=where, **fields))

    def receive(self, notice: Any) -> str:
        found = notice.property and notice.requestor.get_full_property(notice.property, self._utf8)
        return bytes(found.value).decode(errors="replace") if found else ""
