"""The examples in the manual, for tests to run."""

import re
import shlex

from tests.support.commands import ROOT

DOCS = ROOT / "docs"
WRITTEN = sorted(str(path.relative_to(DOCS)) for path in DOCS.rglob("*.md") if "generated" not in path.parts)
PAGES = ["../README.md", *WRITTEN]
"""Each page that is not generated."""


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```$", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def write_files(page, folder):
    """Save each block of Python or YAML that names its file in its first line."""
    for text in blocks(page, "python", "yaml"):
        if name := re.match(r"# (\w+\.\w+)", text):
            (folder / name[1]).write_text(text)


def commands(page):
    """Each shell command, without its comment. A here-document stays with its command."""
    found = []
    for text in blocks(page, "sh"):
        found += [text] if "<<" in text else text.replace("\\\n", "").splitlines()
    for text in blocks(page, "console"):
        found += [line.removeprefix("$ ") for line in text.splitlines() if line.startswith("$ ")]
    return [re.sub(r"\s+# .*", "", command) for command in found if shlex.split(command, comments=True)]
