"""The one owner of the chat template: turns messages into token ids, and sampled ids into text."""

import itertools
import json
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from rollmesh.errors import InputError
from rollmesh.models.image_processor import Processor
from rollmesh.models.info import ModelInfo
from rollmesh.replies.calls import ToolCall
from rollmesh.replies.reader import THINK, Reader
from rollmesh.rollout.fitting import fitted
from rollmesh.rollout.message import Message
from rollmesh.rollout.template import ChatTemplate
from rollmesh.types import IMAGE_GONE, IMAGE_PLACE, Image

# Unicode noncharacters, which are set aside for a program's own use. They are removed from all input.
_BREAK, _OPEN, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_UNFIT = re.compile("[\ufdd0-\ufdd2\ud800-\udfff]")
_SPAN = re.compile(f"{_OPEN}(\\d+){_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_MARK = re.compile(f"{_OPEN}\\d+{_OPEN}|{_CLOSE}")
_THOUGHTS_OPENED = re.compile(r"(?<=<think>)(\n?)\s*(</think>\s*)?\Z")

_Place = tuple[int, str, tuple[int, ...]]
"""Where a reply starts in a rendering, its text and its ids."""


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
        self.template = ChatTemplate(model.name, model.template, model.template_vars, bool(model.image_token))
        self._teacher = ChatTemplate("model.path", *model.imitates) if model.imitates else self.template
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
        memo = memo or Memo()
        messages = fitted(self.template, messages, tools or (), lambda text: bool(self._suspect.search(text)))
        known = len(memo.messages) if messages[: len(memo.messages)] == memo.messages else 0
        chat = memo.chat[:known] + self._entries(messages, lambda at: self._escape(messages[at].sampled_text), known)
        text = self._apply(chat, tools)
        self._check_shown(messages, chat, tools, text, known)
        extended = known and self._extended(memo, messages[known:], text)
        ids, done = extended or self._spliced(messages, chat, tools, text)
        memo.messages, memo.chat, memo.text, memo.ids, memo.done = messages, chat, text, ids, done
        begun = Message("assistant", prefix) if isinstance(prefix, str) else prefix
        if begun.suffix or not begun.sampled_ids or self._image_id in begun.sampled_ids:
            begun = Message("assistant", begun.text)
        return (*ids, *self._encode(self._begun(text[done:], self._escape(begun.content))), *begun.sampled_ids)

    @property
    def reader(self) -> Reader:
        """For the model's first reply."""
        return self._teacher.reader

    def reader_after(self, memo: Memo) -> Reader:
        """For the reply to the last rendering. A template may open the thoughts of some replies, and not of others."""
        return self.reader if self.model.imitates else self.reader.after(memo.text)

    @property
    def takes_tools(self) -> bool:
        """Whether the chat template shows tools to the model."""
        return self.template.takes_tools

    def check_tools(self) -> None:
        """Refuse a model whose tool calls cannot be read."""
        self._teacher.check_tools()

    def call_reply(self, calls: Sequence[ToolCall]) -> Message:
        """A reply that makes these calls, without its stop token."""
        return self._own(self._teacher.write([ToolCall(*self._escape(call)) for call in calls]))

    def written(self, messages: Sequence[Message], reply: Message, tools: Any) -> tuple[int, ...]:
        """The ids that the model would sample to give this reply to the messages, with the token that ends it."""

        def text_of(chat: Sequence[Message], prompting: bool) -> str:
            chat = fitted(self.template, chat, tools or (), lambda text: bool(self._suspect.search(text)))
            entries = self._entries(chat, lambda at: self._escape(chat[at].sampled_text))
            return self.template.apply(entries, self._escape(tools), prompting)

        prompt, whole = text_of(messages, True), text_of([*messages, reply], False)
        rest = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
        stops = self.model.stop_ids
        stop = next((token for token in self._encode(rest) if token in stops), stops[0])
        content, thoughts = self._escape(reply.content.strip()), self._escape(reply.thoughts)
        if content not in whole.removeprefix(prompt) or any(call.name not in whole for call in reply.tool_calls):
            raise InputError(
                f"the chat template of {self.model.name} leaves out a part of {reply.text[:60]!r}; change that reply, "
                "or give another model.chat_template"
            )
        if not (whole.startswith(prompt) and thoughts in rest):  # it writes a past reply otherwise than a new one
            reader, calls = self.reader.after(prompt), [ToolCall(*self._escape(call)) for call in reply.tool_calls]
            tags = reader.tags or THINK
            rest = "" if reader.thinking or not thoughts else f"{tags.opening}\n"
            rest += f"{thoughts}\n{tags.closing}\n\n" if reader.thinking or thoughts else self.template.lead
            rest += content + (self.template.write(calls).rpartition(f"{tags.closing}\n\n")[2] if calls else "")
        return (*itertools.takewhile(lambda token: token not in stops, self._encode(rest)), stop)

    def _own(self, text: str) -> Message:
        return Message("assistant", "", text.replace(_BREAK, ""), tuple(self._encode(text)))

    def _begun(self, prompt: str, prefix: str) -> str:
        """The prompt, and the start of the reply. Where both open the thoughts, they are opened once."""
        if prefix.lstrip().startswith(THINK.opening) and (opened := _THOUGHTS_OPENED.search(prompt)):
            rest = prefix.lstrip().removeprefix(THINK.opening)
            return prompt[: opened.start()] + (rest if rest.startswith("\n") else opened[1] + rest)
        if prefix and self.template.lead.strip() and not prefix.startswith(self._escape(self.template.lead)):
            return prompt + self.template.lead + prefix
        return prompt + prefix

    def _check_shown(self, messages: Sequence[Message], chat: list[Any], tools: Any, text: str, start: int) -> None:
        """Only the model's own replies may be left out. A template may also spell a text in a way of its own."""
        for at in range(start, len(messages)):
            said = messages[at].content.strip()
            if messages[at].role == "assistant" or said in text or json.dumps(said, ensure_ascii=False)[1:-1] in text:
                continue
            other = {**chat[at], "content": self._content(replace(messages[at], content=f"probe {said}"), "")}
            if self._apply([*chat[:at], other, *chat[at + 1 :]], tools) == text:
                raise InputError(
                    f"the chat template of {self.model.name} leaves out the {messages[at].role} message {said[:60]!r}"
                )

    def _extended(self, memo: Memo, new: Sequence[Message], text: str) -> tuple[list[int], int] | None:
        """As `_spliced`, if the template has kept its earlier text and put the one new reply right after that."""
        if not new:
            return (memo.ids, memo.done) if text == memo.text else None
        if any(message.sampled_text or message.whole for message in new[1:]):
            return None
        if whole := new[0].whole:
            first, reply, before = whole, whole.sampled_text, self._begun(memo.text, self._escape(whole.content))
        else:
            first, reply, before = new[0], self._escape(new[0].sampled_text), memo.text + self._escape_content(new[0])
        if not reply.strip() or self._image_id in first.sampled_ids or not text.startswith(before + reply):
            return None
        return [*memo.ids, *self._encode(before[memo.done :]), *first.sampled_ids], len(before) + len(reply)

    def _spliced(self, messages: Sequence[Message], chat: list[Any], tools: Any, text: str) -> tuple[list[int], int]:
        """The ids of `text` up to the end of its last intact reply, and that place."""
        ids: list[int] = []
        done = 0
        found = [*self._whole_replies(messages, tools, text), *self._rejoined_replies(messages, chat, tools, text)]
        for start, reply, original in sorted(found):
            # A sampled image token must not come back as the place of an image, so that reply stays text.
            if start >= done and text.startswith(reply, start) and self._image_id not in original:
                ids += [*self._encode(text[done:start]), *original]
                done = start + len(reply)
        return ids, done

    def _whole_replies(self, messages: Sequence[Message], tools: Any, text: str) -> Iterator[_Place]:
        """To find those that the template got whole, the chat is rendered once more with marks around them."""
        sampled = [self._escape(message.sampled_text) for message in messages]
        if not any(sampled):
            return
        marked = self._apply(self._entries(messages, lambda at: _mark(at, sampled[at])), tools)
        # Where the marks themselves change what the template does, they say nothing about the real text.
        if _MARK.sub("", marked) != text:
            return
        position = previous = 0
        for span in _SPAN.finditer(marked):
            position += len(_MARK.sub("", marked[previous : span.start()]))
            previous = span.start()
            reply = sampled[int(span[1])]
            yield position - (len(reply) - len(reply.lstrip())), reply, messages[int(span[1])].sampled_ids

    def _rejoined_replies(
        self, messages: Sequence[Message], chat: list[Any], tools: Any, text: str
    ) -> Iterator[_Place]:
        """One that it got in parts is intact if it has written it as it was sampled, right after its prompt."""
        for at, whole in enumerate(message.whole for message in messages):
            if at and whole and whole.sampled_text.strip() and whole.sampled_text in text:
                before = self._begun(self._apply(chat[:at], tools), self._escape(whole.content))
                if text.startswith(before):
                    yield len(before), whole.sampled_text, whole.sampled_ids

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

    def length(self, context: Sequence[int], images: Sequence[Image]) -> int:
        """The room that a context takes once its images are expanded."""
        if images and context.count(self._image_id) != len(images):
            raise InputError(f"the chat template of {self.model.name} leaves out images of this conversation")
        return self._processor.length(context, images) if self._processor else len(context)

    def encode(self, text: str) -> tuple[int, ...]:
        """Ids for text that is data: it can spell a special token, but never become one."""
        return tuple(self._encode(self._escape(text)))

    def decode(self, ids: Sequence[int], context: Sequence[int]) -> str:
        """The text of `ids`. Some tokenizers drop a leading space unless they see what came before."""
        before = list(context[-1:])
        head = self._tokenizer.decode(before, skip_special_tokens=False)
        whole = self._tokenizer.decode([*before, *ids], skip_special_tokens=False)
        return whole[len(head) :] if whole.startswith(head) else self._tokenizer.decode(list(ids), False)

    def _entries(self, messages: Sequence[Message], reply: Callable[[int], str], start: int = 0) -> list[Any]:
        return self.template.entries(messages, lambda at: self._content(messages[at], reply(at)), self._escape, start)

    def _apply(self, chat: list[dict[str, Any]], tools: Any) -> str:
        return self.template.apply(chat, self._escape(tools))

    def _content(self, message: Message, reply: str) -> Any:
        """Text; or, as the templates of vision models take it, a list of parts."""
        if not message.images:
            suffix = message.suffix and _BREAK + self._escape(message.suffix)
            text = self._escape_content(message) + reply + suffix
            return [{"type": "text", "text": text}] if self.model.image_token else text
        if not self.model.image_token:
            why = self.model.why_text_only and f": {self.model.why_text_only}"
            raise InputError(f"an observation holds images, and {self.model.name} reads only text{why}")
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
