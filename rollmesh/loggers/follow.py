"""Reads a run folder while it is being written."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollmesh.loggers.cursor import Mark
from rollmesh.utils.metric_keys import spent

SAMPLE_EVERY = 10
_MAX_CHARACTERS = 20_000


@dataclass(frozen=True)
class Entry:
    """Figures of one step, and the sample episodes that go with them, by "train" or "eval".

    `spent` is what training has cost up to there.
    """

    step: int
    figures: dict[str, float]
    samples: dict[str, list[dict[str, Any]]]
    spent: dict[str, float] = field(default_factory=dict)


class Follower:
    """`mark` is how far it has read."""

    def __init__(self, folder: Path, samples: int, mark: Mark) -> None:
        self.mark, self._folder, self._samples = mark, folder, samples
        self._offset = 0  # of the last row, the only one that can still change
        self._spent, self._counted = spent({}), 0

    def news(self) -> Iterator[Entry]:
        try:
            with (self._folder / "metrics.jsonl").open("rb") as file:
                file.seek(offset := self._offset)
                *lines, _half_written = file.read().split(b"\n")
        except FileNotFoundError:
            return
        for line in lines:
            self._offset, offset = offset, offset + len(line) + 1
            row = json.loads(line)
            if row["step"] > self._counted:
                self._spent = {name: self._spent[name] + cost for name, cost in spent(row).items()}
                self._counted = row["step"]
            if (mark := Mark.after([row])) > self.mark:
                new = list(row.items())[self.mark.keys if mark.step == self.mark.step else 0 :]
                figures = {key: value for key, value in new if key != "step" and isinstance(value, int | float)}
                figures = {_encodable(key): value for key, value in figures.items()}
                yield Entry(mark.step, figures, self._sampled(mark.step, figures), self._spent)
                self.mark = mark

    def _sampled(self, step: int, figures: dict[str, float]) -> dict[str, list[dict[str, Any]]]:
        due = {
            "train": "rollout/episodes" in figures and (step == 1 or step % SAMPLE_EVERY == 0),
            "eval": any(key.startswith("eval/") for key in figures),
        }
        sides = [side for side in due if due[side] and self._samples]
        return {side: found for side in sides if (found := self._spread(f"{side}-{step:06d}.jsonl"))}

    def _spread(self, name: str) -> list[dict[str, Any]]:
        """From the best episode to the worst, at even distances."""
        try:
            with (self._folder / "episodes" / name).open("rb") as file:
                ranked = sorted((_shown(json.loads(line)) for line in file), key=lambda one: -one["reward"])
        except FileNotFoundError:  # it is in a bucket, from a run on another host
            return []
        count = min(self._samples, len(ranked))
        return [ranked[round(place * (len(ranked) - 1) / max(count - 1, 1))] for place in range(count)]


def _shown(episode: dict[str, Any]) -> dict[str, Any]:
    parts = [("system", episode["system_prompt"]), *_earlier(episode), ("observation", episode["observation"])]
    for turn in episode["turns"]:
        parts += [("reply", turn["reply"]), *_earlier(turn)]
        parts.append((f"observation, reward {turn['reward']:g}", turn["observation"]))
    text = "\n\n".join(f"[{who}]\n{said}" for who, said in parts if said is not None)
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]}\n[...]\n{text[-_MAX_CHARACTERS // 2 :]}"
    messages = [message for part in (episode, *episode["turns"]) for message in (*part.get("earlier", []), part)]
    images = [digest for message in messages for digest in message["images"]]
    return {key: episode[key] for key in ("task", "item", "reward", "success", "stop")} | {
        "turns": len(episode["turns"]),
        "transcript": _encodable(text),
        "last_image": images[-1] if images else None,
        "components": {_encodable(name): value for name, value in episode.get("components", {}).items()},
    }


def _earlier(record: dict[str, Any]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in record.get("earlier", [])]


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
