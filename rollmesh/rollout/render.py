"""The one owner of the chat template: turns messages into token ids, and sampled ids into text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from rollmesh.errors import InputError
from rollmesh.models import ModelInfo

# Unicode noncharacters, which are set aside for a program's own use. They are removed from all input.
_BREAK, _OPEN, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_UNFIT = re.compile("[\ufdd0-\ufdd2\ud800-\udfff]")
_SPAN = re.compile(f"{_OPEN}(\\d+){_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_MARK = re.compile(f"{_OPEN}\\d+{_OPEN}|{_CLOSE}")


@dataclass(frozen=True)
class Message:
    """`content`, then, in a reply of the model's, the text that it sampled and the ids that it sampled it as."""

    role: str
    content: str
    sampled_text: str = ""
    sampled_ids: tuple[int, ...] = ()


class Renderer:
    def __init__(self, model: ModelInfo) -> None:
        # It takes a second to import, which a command that refuses its input should not wait for.
        from transformers.utils.chat_template_utils import render_jinja_template

        self.model = model
        self._render_template = render_jinja_template
        self._tokenizer = Tokenizer.from_str(model.tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        specials = [token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile(f"(?=(?:{'|'.join(map(re.escape, specials)) or '(?!)'}))(.)", re.DOTALL)
        self._encode_piece = lru_cache(maxsize=1024)(
            lambda text: self._tokenizer.encode(text, add_special_tokens=False).ids
        )

    def render(
        self, messages: Sequence[Message], prefix: str = "", tools: Sequence[Mapping[str, Any]] | None = None
    ) -> tuple[int, ...]:
        """The context for the next reply, which starts with `prefix`.

        An earlier reply that the template leaves intact appears as the ids that were sampled, since encoding its text
        again may give other ids. To find those replies, the chat is rendered once more with marks around them.
        """
        sampled = [self._escape(message.sampled_text) for message in messages]
        text = self._apply(messages, sampled, tools)
        marked = self._apply(messages, [_mark(index, reply) for index, reply in enumerate(sampled)], tools)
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
                if start >= done and text.startswith(reply, start):
                    ids += self._encode(text[done:start])
                    ids += messages[int(span[1])].sampled_ids
                    done = start + len(reply)
        return (*ids, *self._encode(text[done:] + self._escape(prefix)))

    def encode(self, text: str) -> tuple[int, ...]:
        """Ids for text that is data: it can spell a special token, but never become one."""
        return tuple(self._encode(self._escape(text)))

    def decode(self, ids: Sequence[int], context: Sequence[int]) -> str:
        """The text of `ids`. Some tokenizers drop a leading space unless they see what came before."""
        before = list(context[-1:])
        head = self._tokenizer.decode(before, skip_special_tokens=False)
        whole = self._tokenizer.decode([*before, *ids], skip_special_tokens=False)
        return whole[len(head) :] if whole.startswith(head) else self._tokenizer.decode(list(ids), False)

    def _apply(self, messages: Sequence[Message], sampled: Sequence[str], tools: Any) -> str:
        chat = [
            {"role": self._escape(message.role), "content": self._escape_content(message) + reply}
            for message, reply in zip(messages, sampled, strict=True)
        ]
        try:
            rendered, _ = self._render_template(
                [chat],
                tools=self._escape(tools) or None,
                chat_template=self.model.template,
                **{**self.model.template_vars, "add_generation_prompt": True},
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template of {self.model.name} refuses this conversation: {error}") from None
        return rendered[0]

    def _escape_content(self, message: Message) -> str:
        """A special token may start in the content and end in the sampled text."""
        return self._escape(message.content + message.sampled_text).removesuffix(self._escape(message.sampled_text))

    def _escape(self, value: Any) -> Any:
        """Put a break inside every special token that the text spells."""
        if isinstance(value, str):
            return self._special.sub(rf"\1{_BREAK}", _UNFIT.sub("\ufffd", value))
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list | tuple) else value

    def _encode(self, text: str) -> list[int]:
        return [token for piece in text.split(_BREAK) for token in self._encode_piece(piece)]


def _mark(index: int, reply: str) -> str:
    """Marks go inside the reply's outer whitespace, so that a template still trims it."""
    core = reply.strip()
    return reply.replace(core, f"{_OPEN}{index}{_OPEN}{core}{_CLOSE}", 1) if core else reply
