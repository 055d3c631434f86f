"""This host's GPUs and memory."""

import csv
import os
import subprocess
from contextlib import suppress

import psutil

from rollmesh.sizing.hardware import MIB, Card, Hardware

QUERY = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"]


def listed_cards(output: str, visible_only: bool = True) -> list[Card]:
    """From the output of `QUERY`. A card that shares the host's memory reports 0."""
    rows = csv.reader(output.strip().splitlines(), skipinitialspace=True)
    return [
        Card(name, int(mib) * MIB if mib.isdigit() else 0)
        for index, uuid, name, mib in rows
        if not visible_only or _visible(index, uuid)
    ]


def this_host(visible_only: bool = True) -> Hardware | None:
    """By its smallest card. None if it has none whose memory is known."""
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        cards = listed_cards(subprocess.check_output(QUERY, text=True, errors="replace", timeout=30), visible_only)
        if cards and (card := min(cards, key=lambda card: card.reported)).reported:
            return Hardware(card, len(cards), 1, psutil.virtual_memory().total)
    return None


def _visible(index: str, uuid: str) -> bool:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in (listed or "").split(",")]
    return listed is None or any(name == index or (name.startswith("GPU-") and uuid.startswith(name)) for name in names)
