"""The examples in the manual, for tests to run."""

import re

from tests.support.commands import ROOT


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def write_files(page, folder):
    """Each block of Python or YAML names its file in its first line."""
    for text in blocks(page, "python", "yaml"):
        (folder / re.match(r"# (\w+\.\w+)", text)[1]).write_text(text)
