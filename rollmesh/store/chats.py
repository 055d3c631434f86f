"""A run's successful episodes as chat data, in the form that SFT trainers read."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError
from rollmesh.store.bucket import shown
from rollmesh.store.copies import fetch, fetch_file
from rollmesh.store.files import FORMAT, read_lines

Record = dict[str, Any]
_IMAGE_PLACE = "<image>"


def write_chats(run: Path, sides: Sequence[str], out: Path, unique: bool = False) -> int:
    """Write a line for each successful episode of these sides ("train", "eval"), and return how many.

    A table's column has one type, so if any conversation has images or tools, all take that form.
    """
    for side in sides:
        fetch(run / "episodes", side)
    with_images = with_tools = False
    for record in _successes(run, sides):
        with_images |= any(images for _, _, images in _conversation(record))
        with_tools |= bool(record["tools"])
    seen, count = set(), 0
    with out.open("w", encoding="utf-8") as file:
        for record in _successes(run, sides):
            said = list(_conversation(record))
            digest = hashlib.sha256(json.dumps([said, record["tools"]]).encode()).digest()
            if unique and digest in seen:
                continue
            seen.add(digest)
            messages = [{"role": r, "content": _parts(text, len(i)) if with_images else text} for r, text, i in said]
            chat = {"messages": messages, "task": record["task"], "step": record["step"]}
            chat["reward"] = float(record["reward"])
            if with_images:
                chat["images"] = [_inline(run / "images" / f"{name}.png") for _, _, images in said for name in images]
            if with_tools:  # as text, or a table would merge the parameters of all tools into each
                chat["tools"] = json.dumps(record["tools"]) if record["tools"] else "[]"
            file.write(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(chat, ensure_ascii=False)) + "\n")
            count += 1
    return count


def _successes(run: Path, sides: Sequence[str]) -> Iterator[Record]:
    for path in (path for side in sides for path in sorted((run / "episodes").glob(f"{side}-*.jsonl"))):
        for record in read_lines(path):
            if record.get("format") != FORMAT:
                raise InputError(f"{shown(path)} is not in format {FORMAT}, which this rollmesh reads")
            if record["success"] and record["turns"]:
                yield record


def _conversation(record: Record) -> Iterator[tuple[str, str, list[str]]]:
    """Each message's role, text and images. It ends with the last reply, since the model saw nothing later."""
    if record["system_prompt"]:
        yield "system", record["system_prompt"], []
    for before, turn in zip([record, *record["turns"]], record["turns"], strict=False):
        yield before.get("role", "user"), before["observation"], before["images"]
        yield "assistant", turn["reply"], []


def _parts(text: str, images: int) -> list[dict[str, str]]:
    """Images go where the model saw them: at their places if the text names one for each, and else before it."""
    texts = text.split(_IMAGE_PLACE)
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
