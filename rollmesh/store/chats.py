"""A run's successful episodes as chat data, in the form that SFT trainers read."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError
from rollmesh.store.files import FORMAT, read_lines
from rollmesh.store.s3.client import shown
from rollmesh.store.s3.download import fetch, fetch_file
from rollmesh.types import IMAGE_PLACE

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
            messages = [{"role": r, "content": _parts(text, len(i)) if with_images else text} for r, text, i in said]
            chat = {"messages": messages, "task": record["task"], "step": record["step"]}
            chat["reward"] = float(record["reward"])
            if with_images:
                chat["images"] = [_inline(run / "images" / f"{name}.png") for _, _, images in said for name in images]
            if with_tools:  # as text, or a table would merge the parameters of all tools into each
                chat["tools"] = json.dumps(tools or [])
            file.write(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(chat, ensure_ascii=False)) + "\n")
            count += 1
    return count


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


def _inline(path: Path) -> str:
    fetch_file(path)
    try:
        return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    except FileNotFoundError:
        raise InputError(f"an episode shows {shown(path)}, which is missing") from None
