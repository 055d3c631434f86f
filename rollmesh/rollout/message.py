"""A message of a conversation."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollmesh.replies.calls import ToolCall
from rollmesh.types import Image


@dataclass(frozen=True)
class Message:
    """`content`; in a reply of the model's, then the text that it sampled (as `sampled_ids`) and `suffix`.

    An image that has left the context is None. `tool_calls` are those that the model did not sample here. A tool's
    result `answers` the call at that place in the reply before it; None is the next in order.

    `thoughts` are a reply's where they are not in its text. One that was taken apart has the `whole` that it came from.
    """

    role: str
    content: str
    sampled_text: str = ""
    sampled_ids: tuple[int, ...] = ()
    suffix: str = ""
    images: tuple[Image | None, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    answers: int | None = None
    thoughts: str = ""
    whole: "Message | None" = None

    @property
    def text(self) -> str:
        said = self.content + self.sampled_text + self.suffix
        if not self.tool_calls:
            return said
        return "\n".join(filter(None, [said, *(call.spelled() for call in self.tool_calls)]))


def images_of(messages: Sequence[Message]) -> tuple[Image, ...]:
    """Those that are still in the context."""
    return tuple(image for message in messages if message.images for image in message.images if image)
