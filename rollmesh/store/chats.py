"""A run's successful episodes as chat data, in the form that SFT trainers read."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError
from rollmesh.store.episodes import episode_records, images_in
from rollmesh.store.files import FORMAT, append_text, read_lines
from rollmesh.store.s3.client import shown
from rollmesh.store.s3.download import fetch, fetch_file
from rollmesh.types import IMAGE_PLACE, Group
from rollmesh.utils import redaction

Record = dict[str, Any]
Said = tuple[str, str, list[str]]
"""A message's role, text and images."""


def write_chats(run: Path, sides: Sequence[str], out: Path, unique: bool = False) -> int:
    """Write a line for each conversation in these sides' ("train", "eval") successes, and return how many.

    A table's column has one type, so if any conversation has images or tools, all take that form.
    """
    for side in sides:
        fetch(run / "episodes", side)
    with_images = with_tools = False
    for _, said, tools in _conversations(run, sides):
        with_images |= any(images for _, _, images in said)
        with_tools |= bool(tools)
    seen, count = set(), 0
    with out.open("w", encoding="utf-8") as file:
        for record, said, tools in _conversations(run, sides):
            digest = hashlib.sha256(json.dumps([said, tools]).encode()).digest()
            if unique and digest in seen:
                continue
            seen.add(digest)
            picture = (lambda name: _inline(_picture(run, name).read_bytes())) if with_images else None
            file.write(_line(_chat(record, said, (tools or []) if with_tools else None, picture)))
            count += 1
    return count


def read_chats(run: Path, side: str) -> list[Record]:
    """The rows that `write_chats` would write, with the path of each image in place of its content."""
    fetch(run / "episodes", side)
    conversations = _conversations(run, [side])
    return [_chat(record, said, tools, lambda name: str(_picture(run, name))) for record, said, tools in conversations]


def append_chat(out: Path, group: Group) -> None:
    """Add the group's one episode, whether or not it succeeded."""
    (record,), pngs = episode_records(0, [group], None), {image.digest: image.png for image in images_in([group])}
    picture = (lambda name: _inline(pngs[name])) if pngs else None
    chat = _chat(record, list(_conversation(record)), record["tools"], picture) | {"success": record["success"]}
    append_text(out, _line(redaction.without(redaction.certain(), chat)))


def _chat(record: Record, said: Sequence[Said], tools: Any, picture: Callable[[str], str] | None) -> Record:
    """With a `picture` for each image's name, the contents are lists of parts."""
    messages = [{"role": role, "content": _parts(text, len(own)) if picture else text} for role, text, own in said]
    chat = {"messages": messages, "task": record["task"], "step": record["step"], "item": record["item"]}
    chat["reward"] = float(record["reward"])
    if "reply_prefix" in record:
        chat["reply_prefix"] = record["reply_prefix"]
    if picture:
        chat["images"] = [picture(name) for _, _, images in said for name in images]
    if tools is not None:  # as text, or a table would merge the parameters of all tools into each
        chat["tools"] = json.dumps(tools)
    return chat


def _line(chat: Record) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(chat, ensure_ascii=False)) + "\n"


def _conversations(run: Path, sides: Sequence[str]) -> Iterator[tuple[Record, list[Said], Any]]:
    """With their episodes and tools. A user's own agent has one for each reply that no later request went on from."""
    for record in _successes(run, sides):
        requests = [turn.get("request") for turn in record["turns"]]
        if not all(requests):
            yield record, list(_conversation(record)), record["tools"]
            continue
        branches: list[list[Said]] = []
        for request, turn in zip(requests, record["turns"], strict=True):
            before = [] if request["after"] is None else branches[request["after"]]
            branches.append([*before, *_said(request["messages"]), ("assistant", turn["reply"], [])])
        continued = {request["after"] for request in requests}
        yield from (
            (record, branch, requests[at]["tools"]) for at, branch in enumerate(branches) if at not in continued
        )


def _successes(run: Path, sides: Sequence[str]) -> Iterator[Record]:
    for path in (path for side in sides for path in sorted((run / "episodes").glob(f"{side}-*.jsonl"))):
        for record in read_lines(path):
            if record.get("format") != FORMAT:
                raise InputError(f"{shown(path)} is not in format {FORMAT}, which this rollmesh reads")
            if record["success"] and record["turns"]:
                yield record


def _conversation(record: Record) -> Iterator[Said]:
    """It ends with the last reply, since the model saw nothing later."""
    if record["system_prompt"]:
        yield "system", record["system_prompt"], []
    for before, turn in zip([record, *record["turns"]], record["turns"], strict=False):
        yield from _said(before.get("earlier", []))
        yield before.get("role", "user"), before["observation"], before["images"]
        yield "assistant", turn["reply"], []


def _said(messages: Sequence[Record]) -> list[Said]:
    return [(message["role"], message["content"], message["images"]) for message in messages]


def _parts(text: str, images: int) -> list[dict[str, str]]:
    """Images go where the model saw them: at their places if the text names one for each, and else before it."""
    texts = text.split(IMAGE_PLACE)
    if len(texts) != images + 1:
        texts = [*[""] * images, text]
    parts = [part for piece in texts for part in ({"type": "image"}, {"type": "text", "text": piece})][1:]
    return [part for part in parts if part.get("text") != ""] or parts


def _picture(run: Path, name: str) -> Path:
    fetch_file(path := run / "images" / f"{name}.png")
    if not path.exists():
        raise InputError(f"an episode shows {shown(path)}, which is missing")
    return path


def _inline(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
