"""Turns a list of chat messages, as OpenAI, TRL and verl write them, into an observation."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollmesh.errors import EnvFault
from rollmesh.types import IMAGE_PLACE, Observation
from rollmesh.web.openai.tools import ToolCall

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def from_messages(
    messages: Sequence[Any], images: Sequence[Any] = (), locate: Callable[[str], Any] = str
) -> Observation:
    """`images` fill the places that name no image of their own, in order; without places, the first user's message.

    `locate` finds an image's file.
    """
    if not messages:
        raise EnvFault("the list of messages is empty")
    parsed = [_message(message) for message in messages]
    if images and not any(None in message.images for message in parsed):
        parsed = _with_places(parsed, len(images))
    if (places := sum(image is None for message in parsed for image in message.images)) != len(images):
        raise EnvFault(f"the messages have places for {places} image(s), and there are {len(images)}")
    spare = iter(images)
    *earlier, last = [
        replace(
            message, images=tuple(_source(next(spare) if image is None else image, locate) for image in message.images)
        )
        for message in parsed
    ]
    return replace(last, earlier=tuple(earlier))


def without_image_places(text: str) -> str:
    """An instruction, a page or a quoted reply must not claim a place for an image."""
    return text.replace(IMAGE_PLACE, "<image >")


def _message(message: Any) -> Observation:
    """None stands for an image that comes from elsewhere."""
    if isinstance(message, Observation):
        return message
    if not (isinstance(message, Mapping) and "role" in message):
        raise EnvFault(f"a message should be a mapping with role and content, not {message!r:.80}")
    if not (role := _ROLES.get(str(message["role"]).lower())):
        raise EnvFault(f"a message's role should be one of {', '.join(_ROLES)}, not {message['role']!r:.40}")
    content, calls = message.get("content"), message.get("tool_calls") or ()
    if content is None and calls:
        content = ""
    text, images = "", []
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case str(words) | {"type": "text", "text": str(words)}:
                text += words
            case {"type": "image" | "image_url", **fields}:
                text += IMAGE_PLACE
                named = [fields.get(key) for key in ("image", "image_url", "url", "path")]
                images.append(next((source for source in named if source is not None), None))
            case _:
                raise EnvFault(f"a message's content should be text, or parts of text and images, not {part!r:.80}")
    return Observation("\n".join(filter(None, [text, *map(_spelled, calls)])), tuple(images), role=role)


def _spelled(call: Any) -> str:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise EnvFault(f"a tool call should have a name and arguments, not {call!r:.80}")
    return ToolCall.of(function["name"], function.get("arguments") or {}).spelled()


def _with_places(messages: Sequence[Observation], count: int) -> list[Observation]:
    """Places where the text says `<image>`; or else all of them in the first user's message."""
    counts = [0 if message.images else message.text.count(IMAGE_PLACE) for message in messages]
    if not any(counts):
        counts[next((at for at, message in enumerate(messages) if message.role == "user"), 0)] = count
    return [
        replace(message, images=(*message.images, *[None] * more))
        for message, more in zip(messages, counts, strict=True)
    ]


def _source(image: Any, locate: Callable[[str], Any]) -> Any:
    """A form that an observation may hold. A table keeps an image as a mapping with its bytes or its path."""
    if isinstance(image, Mapping):
        inner = next((image[key] for key in ("bytes", "image", "path", "url") if image.get(key) is not None), None)
        if inner is None:
            raise EnvFault(f"an image should have bytes, image, path or url, not {', '.join(map(str, image))}")
        return _source(inner, locate)
    if not isinstance(image, str):
        return image
    if image.startswith("data:"):
        return base64.b64decode(image.partition(",")[2])
    if image.startswith(("http://", "https://")):
        raise EnvFault(f"the image {image:.80} would have to be downloaded; give its content or a file's path")
    return locate(image.removeprefix("file://"))
