"""What an application is: widgets, which are painted, hit by the pointer and listed for accessibility."""

from dataclasses import dataclass
from functools import cache

from PIL import Image, ImageDraw, ImageFont

Box = tuple[float, float, float, float]  # left, top, right and bottom, as fractions of the screen
Point = tuple[float, float]
Colour = str | tuple[int, int, int]

GREY, DARK, SELECTED = "#d4d4d4", "#404040", "#b8d4f0"
TITLE_BAR: Box = (0, 0, 1, 0.06)


@dataclass(frozen=True)
class Widget:
    role: str
    name: str
    box: Box
    fill: Colour = GREY
    ink: Colour = "black"
    outline: Colour | None = DARK
    font: float = 0.04  # of the screen's shorter side

    def pixels(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Truncated, as clients truncate a fractional click. The right and bottom edges lie outside."""
        left, top, right, bottom = (int(edge * extent) for edge, extent in zip(self.box, size * 2, strict=True))
        return left, top, right, bottom


class App:
    """An application's state, and how input changes it. It knows nothing of X."""

    title = ""
    result = ""  # what the user has achieved, which evaluators read

    def widgets(self) -> list[Widget]:
        """From back to front."""
        return []

    def decorate(self, draw: ImageDraw.ImageDraw, size: tuple[int, int]) -> None:
        """Paints what only the picture shows."""

    def press(self, target: Widget | None, at: Point, button: int, double: bool) -> None: ...

    def release(self, at: Point, button: int) -> None: ...

    def write(self, text: str) -> None: ...

    def key(self, chord: str) -> None:
        """A key that types nothing, such as `BackSpace` or `ctrl+s`."""


def widget_at(app: App, x: int, y: int, size: tuple[int, int]) -> Widget | None:
    for widget in reversed(app.widgets()):
        left, top, right, bottom = widget.pixels(size)
        if left <= x < right and top <= y < bottom:
            return widget
    return None


def paint(app: App, size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    app.decorate(draw, size)
    for widget in [Widget("title", app.title, TITLE_BAR, DARK, "white"), *app.widgets()]:
        left, top, right, bottom = widget.pixels(size)
        draw.rectangle((left, top, right - 1, bottom - 1), widget.fill, widget.outline)
        font = _font(max(int(widget.font * min(size)), 6))
        if widget.role == "edit":
            draw.multiline_text((left + 6, top + 6), _wrap(widget, font, size), widget.ink, font)
        else:
            draw.text(((left + right) // 2, (top + bottom) // 2), widget.name, widget.ink, font, anchor="mm")
    return image


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _wrap(widget: Widget, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, size: tuple[int, int]) -> str:
    """The last lines that fit. No glyph is wider than an M, or a line higher than two."""
    left, top, right, bottom = widget.pixels(size)
    em = font.getlength("M")
    columns, rows = max(int((right - left - 12) / em), 1), max(int((bottom - top - 12) / (2 * em)), 1)
    lines = [line[at : at + columns] for line in widget.name.split("\n") for at in range(0, len(line) or 1, columns)]
    return "\n".join(lines[-rows:])
