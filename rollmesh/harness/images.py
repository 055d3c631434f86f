"""Turns whatever an environment gives as a picture into an `Image`."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import PIL.Image

from rollmesh.config.schema import Images
from rollmesh.errors import EnvFault
from rollmesh.types import Image, Observation
from rollmesh.utils.redaction import describe

# PIL raises SyntaxError for a PNG that breaks after its header.
_UNREADABLE = OSError, ValueError, TypeError, AttributeError, SyntaxError, PIL.Image.DecompressionBombError


def with_images_prepared(observation: Observation, settings: Images) -> Observation:
    images = tuple(prepare_image(image, settings) for image in observation.images)
    earlier = tuple(with_images_prepared(message, settings) for message in observation.earlier)
    return replace(observation, images=images, earlier=earlier)


def prepare_image(source: Any, settings: Images) -> Image:
    """`source` is a PIL image, an array of bytes, a file's content or its path."""
    with _opened(source) as opened:
        picture = opened.convert("RGB")  # a copy, so that the environment may draw on its own again
    if not min(picture.size):
        raise EnvFault("an observation's image is empty")
    if settings.max_side:
        picture.thumbnail((settings.max_side, settings.max_side), PIL.Image.Resampling.LANCZOS)
    if settings.blank:
        picture = PIL.Image.new("RGB", picture.size, "grey")
    unchanged = (opened.format, opened.mode, opened.size, settings.blank) == ("PNG", "RGB", picture.size, False)
    digest = hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).hexdigest()[:32]
    return Image(digest, picture.size, source if unchanged and isinstance(source, bytes) else _encode(picture))


def count_pixels(sources: Iterable[Any]) -> int:
    """Reads no more of a file than its header."""
    total = 0
    for source in sources:
        with _opened(source) as opened:
            total += opened.width * opened.height
    return total


@contextmanager
def _opened(source: Any) -> Iterator[PIL.Image.Image]:
    try:
        opened = _open(source.png if isinstance(source, Image) else source)
        with nullcontext(opened) if opened is source else opened:
            yield opened
    except _UNREADABLE as error:
        raise EnvFault(f"an observation's image ({type(source).__name__}) cannot be read: {describe(error)}") from None


def _open(source: Any) -> PIL.Image.Image:
    if isinstance(source, PIL.Image.Image):
        return source
    if isinstance(source, bytes | bytearray):
        return PIL.Image.open(io.BytesIO(source))
    return PIL.Image.open(source) if isinstance(source, str | os.PathLike) else PIL.Image.fromarray(source)


def _encode(picture: PIL.Image.Image) -> bytes:
    picture.save(buffer := io.BytesIO(), "PNG", compress_level=3)
    return buffer.getvalue()
