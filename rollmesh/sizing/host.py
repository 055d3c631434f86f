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


def cards_here(visible_only: bool = True) -> list[Card]:
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        return listed_cards(subprocess.check_output(QUERY, text=True, errors="replace", timeout=30), visible_only)
    return []


def this_host(local: bool = False) -> Hardware | None:
    """With the GPUs that a run here would see. Local mode uses one, and CUDA puts the fastest first."""
    cards = sorted(cards_here(), key=lambda card: -card.reported)
    return Hardware.of_nodes([cards[:1] if local else cards], psutil.virtual_memory().total)


def _visible(index: str, uuid: str) -> bool:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in (listed or "").split(",")]
    return listed is None or any(name == index or (name.startswith("GPU-") and uuid.startswith(name)) for name in names)
