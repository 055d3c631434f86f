"""The one owner of the chat template: turns messages into token ids, and sampled ids into text."""

import os
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import Template, TemplateError
from tokenizers import Tokenizer

from rollmesh.errors import InputError
from rollmesh.models.image_processor import Processor
from rollmesh.models.info import ModelInfo
from rollmesh.models.transformers_compat import chat_template_compiler
from rollmesh.types import IMAGE_GONE, IMAGE_PLACE, Image
from rollmesh.web.openai.tools import ToolCall

# Unicode noncharacters, which are set aside for a program's own use. They are removed from all input.
_BREAK, _OPEN, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_UNFIT = re.compile("[\ufdd0-\ufdd2\ud800-\udfff]")
_SPAN = re.compile(f"{_OPEN}(\\d+){_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_MARK = re.compile(f"{_OPEN}\\d+{_OPEN}|{_CLOSE}")


@dataclass(frozen=True)
class Message:
    """`content`; in a reply of the model's, then the text that it sampled (as `sampled_ids`) and `suffix`.

    An image that has left the context is None. `tool_calls` are those that the model did not sample here.
    """

    role: str
    content: str
    sampled_text: str = ""
    sampled_ids: tuple[int, ...] = ()
    suffix: str = ""
    images: tuple[Image | None, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def text(self) -> str:
        said = self.content + self.sampled_text + self.suffix
        if not self.tool_calls:
            return said
        return "\n".join(filter(None, [said, *(call.spelled() for call in self.tool_calls)]))


@dataclass
class Memo:
    """The last rendering of one chat: what the template got and gave, and the `ids` of that text up to `done`."""

    messages: list[Message] = field(default_factory=list)
    chat: list[dict[str, Any]] = field(default_factory=list)
    text: str = ""
    ids: list[int] = field(default_factory=list)
    done: int = 0


class Renderer:
    def __init__(self, model: ModelInfo) -> None:
        self.model = model
        self._compile = chat_template_compiler()
        self._tokenizer = Tokenizer.from_str(model.tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        specials = [token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special]
        specials += [model.image_token] if model.image_token else []
        self._image_id = self._tokenizer.token_to_id(model.image_token) if model.image_token else None
        self._processor = Processor(model) if model.image_token and model.folder else None
        self._special = re.compile(f"(?=(?:{'|'.join(map(re.escape, specials)) or '(?!)'}))(.)", re.DOTALL)
        self._suspect = re.compile("|".join([_UNFIT.pattern, *map(re.escape, specials)]))
        self._encode_piece = lru_cache(maxsize=1024)(
            lambda text: self._tokenizer.encode(text, add_special_tokens=False).ids
        )

    def render(
        self,
        messages: Sequence[Message],
        prefix: str | Message = "",
        tools: Sequence[Mapping[str, Any]] | None = None,
        memo: Memo | None = None,
    ) -> tuple[int, ...]:
        """The context for the next reply, which starts with `prefix`: text, or an earlier reply that it goes on with.

        An earlier reply that the template leaves intact appears as the ids that were sampled, since encoding its text
        again may give other ids. A chat that only grows needs little work where it passes the same `memo` each time.
        """
        memo, messages = memo or Memo(), list(messages)
        known = len(memo.messages) if messages[: len(memo.messages)] == memo.messages else 0
        chat = memo.chat[:known] + [
            self._entry(message, self._escape(message.sampled_text)) for message in messages[known:]
        ]
        text = self._apply(chat, tools)
        ids, done = (known and self._extended(memo, messages[known:], text)) or self._spliced(messages, tools, text)
        memo.messages, memo.chat, memo.text, memo.ids, memo.done = messages, chat, text, ids, done
        begun = Message("assistant", prefix) if isinstance(prefix, str) else prefix
        if begun.suffix or not begun.sampled_ids or self._image_id in begun.sampled_ids:
            begun = Message("assistant", begun.text)
        return (*ids, *self._encode(text[done:] + self._escape(begun.content)), *begun.sampled_ids)

    def _extended(self, memo: Memo, new: Sequence[Message], text: str) -> tuple[list[int], int] | None:
        """As `_spliced`, if the template has kept its earlier text and put the one new reply right after that."""
        if not new:
            return (memo.ids, memo.done) if text == memo.text else None
        first, reply = new[0], self._escape(new[0].sampled_text)
        if not reply.strip() or self._image_id in first.sampled_ids or any(message.sampled_text for message in new[1:]):
            return None
        before = memo.text + self._escape_content(first)
        if not text.startswith(before + reply):
            return None
        return [*memo.ids, *self._encode(before[memo.done :]), *first.sampled_ids], len(before) + len(reply)

    def _spliced(self, messages: Sequence[Message], tools: Any, text: str) -> tuple[list[int], int]:
        """The ids of `text` up to the end of its last intact reply, and that place.

        To find those replies, the chat is rendered once more with marks around them.
        """
        sampled = [self._escape(message.sampled_text) for message in messages]
        if not any(sampled):
            return [], 0
        marked = self._apply(
            [self._entry(message, _mark(at, sampled[at])) for at, message in enumerate(messages)], tools
        )
        ids: list[int] = []
        done = 0
        # Where the marks themselves change what the template does, they say nothing about the real text.
        if _MARK.sub("", marked) == text:
            position = previous = 0
            for span in _SPAN.finditer(marked):
                position += len(_MARK.sub("", marked[previous : span.start()]))
                previous = span.start()
                reply = sampled[int(span[1])]
                start = position - (len(reply) - len(reply.lstrip()))
                original = messages[int(span[1])].sampled_ids
                # A sampled image token must not come back as the place of an image, so that reply stays text.
                if start >= done and text.startswith(reply, start) and self._image_id not in original:
                    ids += [*self._encode(text[done:start]), *original]
                    done = start + len(reply)
        return ids, done

    def restate(self, reply: Message, text: str) -> Message:
        """A reply that was cut or added to, so that it reads `text`. It keeps its ids up to the first change."""
        if not text.startswith(reply.content):
            return Message(reply.role, text)
        wanted, ids, before = text.removeprefix(reply.content), reply.sampled_ids, self._encode("a")
        kept = reply.sampled_text
        if not wanted.startswith(kept):
            alike = os.path.commonprefix([wanted, kept])  # noqa: RUF071
            count = bisect_right(range(1, len(ids)), len(alike), key=lambda end: len(self.decode(ids[:end], before)))
            while not alike.startswith(kept := self.decode(ids[:count], before)):  # it ends within a character
                count -= 1
            ids = ids[:count]
        if not ids:
            return Message(reply.role, text)
        return replace(reply, sampled_text=kept, sampled_ids=ids, suffix=wanted.removeprefix(kept))

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the chat template shows tools to the model."""
        tool = {"name": "probe", "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
        chat = [Message("user", "Hello")]
        try:
            return self.render(chat, "", [{"type": "function", "function": tool}]) != self.render(chat)
        except InputError:
            return False

    def length(self, context: Sequence[int], images: Sequence[Image]) -> int:
        """The room that a context takes once its images are expanded."""
        if images and context.count(self._image_id) != len(images):
            raise InputError(f"the chat template of {self.model.name} leaves out images of this conversation")
        sizes = [len(self._processor.expansion(image.size)[0]) - 1 for image in images] if self._processor else []
        return len(context) + sum(sizes)

    def encode(self, text: str) -> tuple[int, ...]:
        """Ids for text that is data: it can spell a special token, but never become one."""
        return tuple(self._encode(self._escape(text)))

    def decode(self, ids: Sequence[int], context: Sequence[int]) -> str:
        """The text of `ids`. Some tokenizers drop a leading space unless they see what came before."""
        before = list(context[-1:])
        head = self._tokenizer.decode(before, skip_special_tokens=False)
        whole = self._tokenizer.decode([*before, *ids], skip_special_tokens=False)
        return whole[len(head) :] if whole.startswith(head) else self._tokenizer.decode(list(ids), False)

    def _entry(self, message: Message, reply: str) -> dict[str, Any]:
        entry = {"role": self._escape(message.role), "content": self._content(message, reply)}
        if message.tool_calls:
            entry["tool_calls"] = self._escape([call.for_template() for call in message.tool_calls])
        return entry

    def _apply(self, chat: list[dict[str, Any]], tools: Any) -> str:
        given = {"messages": chat, "tools": self._escape(tools) if tools else None, "add_generation_prompt": True}
        try:
            return self._template.render({"documents": None, **self.model.template_vars, **given})
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template of {self.model.name} refuses this conversation: {error}") from None

    @cached_property
    def _template(self) -> Template:
        """With Transformers' filters and sandbox."""
        template = self._compile(self.model.template)
        template.globals = dict(template.globals)  # copying its ChainMap would be most of each rendering
        return template

    def _content(self, message: Message, reply: str) -> Any:
        """Text; or, as the templates of vision models take it, a list of parts."""
        if not message.images:
            suffix = message.suffix and _BREAK + self._escape(message.suffix)
            text = self._escape_content(message) + reply + suffix
            return [{"type": "text", "text": text}] if self.model.image_token else text
        if not self.model.image_token:
            raise InputError(f"an observation holds images, and {self.model.name} reads only text")
        texts = message.content.split(IMAGE_PLACE)
        if len(texts) != len(message.images) + 1:
            texts = [*[""] * len(message.images), message.content]
        parts = [{"type": "text", "text": self._escape(texts[0])}]
        for image, text in zip(message.images, texts[1:], strict=True):
            parts += [{"type": "image"} if image else {"type": "text", "text": IMAGE_GONE}]
            parts += [{"type": "text", "text": self._escape(text)}]
        return [part for part in parts if part.get("text") != ""]

    def _escape_content(self, message: Message) -> str:
        """A special token may start in the content and end in the sampled text."""
        return self._escape(message.content + message.sampled_text).removesuffix(self._escape(message.sampled_text))

    def _escape(self, value: Any) -> Any:
        """Put a break inside every special token that the text spells."""
        if isinstance(value, str):
            if not self._suspect.search(value):
                return value
            return self._special.sub(lambda first: first[1] + _BREAK, _UNFIT.sub("\ufffd", value))
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list | tuple) else value

    def _encode(self, text: str) -> list[int]:
        return [token for piece in text.split(_BREAK) for token in self._encode_piece(piece)]


def _mark(index: int, reply: str) -> str:
    """Marks go inside the reply's outer whitespace, so that a template still trims it."""
    core = reply.strip()
    return reply.replace(core, f"{_OPEN}{index}{_OPEN}{core}{_CLOSE}", 1) if core else reply
