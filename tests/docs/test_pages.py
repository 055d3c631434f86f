"""The manual builds, keeps to its size, and agrees with the source."""

import re
import subprocess
import sys

import pytest
import yaml

from docs import generate
from rollmesh.config.schema import Config
from tests.support.commands import ROOT
from tests.support.pages import DOCS, PAGES

MOST_WORDS = 30_000
SOURCES = "actors", "cluster", "configs", "examples", "jobs", "requirements", "rollmesh", "serve"
# These begin like config keys, and are files or verl's keys.
NOT_KEYS = {"reward.py", "reward.json", "reward.txt", "run.json", "run.export"}
NOT_KEYS |= {"data.max_prompt_length", "model.override_config"}


@pytest.mark.slow
def test_mkdocs_builds_it_in_strict_mode(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "start" / "own-data" / "index.html").is_file()


def test_it_keeps_to_its_size():
    assert sum(len((DOCS / page).read_text().split()) for page in PAGES) < MOST_WORDS


@pytest.mark.slow
def test_the_generated_reference_is_current():
    stored = {path.name: path.read_text() for path in generate.FOLDER.iterdir()}
    pages = generate.pages()
    stale = [name for name in sorted(stored | pages) if stored.get(name) != pages.get(name)]
    assert not stale, "run `python docs/generate.py`"


def test_a_key_without_a_description_stops_the_generator():
    optim = Config.model_fields["optim"].annotation
    with pytest.raises(generate.Undescribed, match=r"optim\.lr"):
        list(generate.section_rows(optim, "optim", {}, {}))


def test_each_page_that_the_source_or_the_readme_names_exists():
    files = [path for folder in SOURCES for path in (ROOT / folder).rglob("*")]
    files = [path for path in files if path.suffix in (".py", ".yaml", ".txt")]
    named = {
        page for path in [ROOT / "README.md", *files] for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())
    }
    assert named
    assert [page for page in named if not (ROOT / page).is_file()] == []


def test_each_config_key_that_a_page_names_exists():
    defaults = yaml.safe_load(generate.DEFAULTS.read_text())
    sections = "|".join(name for name in defaults if name != "tasks")
    text = " ".join((DOCS / page).read_text() for page in PAGES if page != "reference/verl.md")
    spans = " ".join(re.findall(r"`([^`\n]+)`", text))
    named = set(re.findall(rf"(?<![\w./])({sections})\.(\w+)", spans))
    assert ("optim", "lr") in named
    assert {f"{section}.{key}" for section, key in named if key not in defaults[section]} - NOT_KEYS == set()


@pytest.mark.slow
def test_the_reference_gives_the_tightest_bounds_and_says_where_a_key_is_required():
    page = generate.pages()["config.md"]
    assert "| `filter.keep` | number > 0 and ≤ 1 |" in page
    assert "| `tasks.NAME.env` | text | required |" in page
    assert "| `tasks.NAME.select.pass_rates` | text | required within `select` |" in page
