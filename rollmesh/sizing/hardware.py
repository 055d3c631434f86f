"""GPUs and hosts: those that a user names, and those that are here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rollmesh.config.explain import nearest
from rollmesh.errors import InputError

MIB, GIB = 2**20, 2**30
_DRIVER = 500 * MIB  # what nvidia-smi counts and no process can have
_BEFORE_AMPERE = re.compile(r"\b(T4|V100|P100|P40|K80|GTX|TITAN|RTX 20[678]0|Quadro)", re.IGNORECASE)
_MIB_BY_NAME = {
    "T4": 15360,
    "V100": 16384,
    "L4": 23034,
    "A10": 23028,
    "A10G": 23028,
    "RTX3090": 24576,
    "RTX4090": 24564,
    "RTX5090": 32607,
    "A100-40GB": 40960,
    "L40S": 46068,
    "A100-80GB": 81920,
    "H100": 81559,
    "H200": 143771,
}
_MOST = 4096


@dataclass(frozen=True)
class Card:
    """`reported` is its memory by nvidia-smi."""

    name: str
    reported: int

    @property
    def bytes(self) -> int:
        return self.reported - _DRIVER

    @property
    def has_bfloat16(self) -> bool:
        return not _BEFORE_AMPERE.search(self.name)


@dataclass(frozen=True)
class Hardware:
    """`nodes` alike, each with `gpus` cards and, where that is known, `host_bytes` of memory.

    Where the cards are `mixed`, `card` is the smallest, which a run need not get.
    """

    card: Card
    gpus: int
    nodes: int = 1
    host_bytes: int | None = None
    mixed: bool = False

    @classmethod
    def of_nodes(cls, cards: Sequence[Sequence[Card]], host_bytes: int) -> "Hardware | None":
        """From each node's cards. None unless the memory of all is known."""
        every = [card for node in cards for card in node]
        if not (cards and all(cards) and all(card.reported for card in every)):
            return None
        smallest = min(every, key=lambda card: card.reported)
        mixed = any(card.reported > smallest.reported for card in every)
        return cls(smallest, max(map(len, cards)), len(cards), host_bytes, mixed)

    @classmethod
    def named(cls, gpus: str, nodes: int = 1, host_gib: float | None = None) -> "Hardware":
        """From the options of `rollmesh plan`."""
        counted = re.match(r"\s*(\d{1,9})\s*[xX*\N{MULTIPLICATION SIGN}]", gpus)
        count, name = (counted[1], gpus[counted.end() :]) if counted else ("1", gpus)
        if not (1 <= int(count) <= _MOST and 1 <= nodes <= _MOST):
            raise InputError(f"--gpus and --nodes each count from 1 to {_MOST}")
        if host_gib is not None and not 0 < host_gib < 2**20:
            raise InputError(f"--host-gib is {host_gib:g}; give a node's memory in GiB, such as 192")
        return cls(_card(name.strip().upper()), int(count), nodes, round(host_gib * GIB) if host_gib else None)

    def describe(self) -> str:
        host = f", {self.host_bytes / GIB:.0f} GiB of host memory" if self.host_bytes else ""
        node = f"{self.gpus} x {self.card.name} ({self.card.bytes / GIB:.1f} GiB usable){host}"
        return node if self.nodes == 1 else f"{self.nodes} nodes of {node}"


def _card(name: str) -> Card:
    plain = re.sub(r"NVIDIA|[\s_-]", "", name)
    for known, mib in _MIB_BY_NAME.items():
        if plain == known.replace("-", ""):
            return Card(known, mib * MIB)
    if size := re.fullmatch(r"([1-9]\d{0,3})GI?B?", plain):
        return Card(f"{size[1]} GB", int(size[1]) * GIB)
    if sizes := [known for known in _MIB_BY_NAME if known.startswith(f"{plain}-")]:
        raise InputError(f"--gpus: the {plain} comes in several sizes; write {' or '.join(sizes)}")
    raise InputError(
        f"--gpus: no card is called {name[:40]!r}{nearest(name[:40], _MIB_BY_NAME)}. Write a count and a card, such as "
        f"4xA10G, or a size, such as 1x24GB. The cards are {', '.join(_MIB_BY_NAME)}"
    )
