"""A stand-in for nvidia-smi."""

import os


def path_with_cards(folder, mib_by_name):
    """A value for PATH."""
    lines = [f"echo '{index}, GPU-{index}, {name}, {mib}'" for index, (name, mib) in enumerate(mib_by_name.items())]
    (folder / "nvidia-smi").write_text("\n".join(["#!/bin/sh", *lines]))
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"
