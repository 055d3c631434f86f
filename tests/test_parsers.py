"""No input makes a parser crash or break its promise. `benchmarks.fuzz` searches the same list for longer."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rollmesh.envs.incident.backend import Rejected
from rollmesh.envs.incident.patches import quota_pods
from rollmesh.errors import InputError
from tests.support.parsers import AWKWARD, PARSERS
from tests.support.parsers.listing import split


@st.composite
def mangled(draw, parser):
    """A sample with a few of its pieces replaced, since wholly random text would not get past the first character."""
    pieces = [piece.encode() for piece in split(draw(st.sampled_from(parser.samples)))]
    shallow = [one for one in (*AWKWARD, *parser.pieces) if one.count("[") + one.count("{") < 99]  # or YAML crawls
    new = st.sampled_from([piece.encode() for piece in shallow]) | st.binary(max_size=3)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(pieces)))
        pieces[at : at + draw(st.integers(0, 2))] = [draw(new)]
    return b"".join(pieces)


@pytest.mark.slow
@pytest.mark.parametrize("name", PARSERS)
def test_any_input_gives_a_sound_value_or_a_refusal(name):
    parser = PARSERS[name]
    for sample in parser.samples:
        parser.check(sample)

    @settings(max_examples=15 if parser.slow else 60, suppress_health_check=list(HealthCheck))
    @given(mangled(parser))
    def holds(data):
        parser.run(data)

    holds()


@pytest.mark.parametrize(
    ("names", "text", "message"),
    [
        ("json_files agentgym_items desktop_tasks", "[" * 5000, "nested too deeply"),
        ("json_files agentgym_items desktop_tasks", "9" * 5000, "too many digits"),
        ("stored_lines checkpoint_manifests", "[" * 5000 + "\n", "is damaged"),
        ("checkpoint_manifests", '{"format": 1, "step": "2", "model": 0, "files": {}}', "names no step or no model"),
        ("yaml_files bench_tasks", "a: !!bool maybe", "does not fit its type"),
        ("yaml_files bench_tasks", "a: !!int ''", "does not fit its type"),
        ("dataset_cards", "---\na: 2026-13-45\n---", "does not fit its type"),
        ("task_ranges", "a-{1.." + "9" * 5000 + "}", "is not an id"),
    ],
    ids=lambda value: value[:20],
)
def test_what_a_library_answers_with_a_stray_error_is_bad_input(names, text, message):
    for name in names.split():
        with pytest.raises(InputError, match=message):
            PARSERS[name].check(text)


def test_a_patch_of_endless_brackets_never_reaches_the_scanner(monkeypatch):
    monkeypatch.setattr("yaml.scan", lambda _: pytest.fail("it was scanned"))
    with pytest.raises(Rejected):
        quota_pods(3, "[" * 60_000, "merge")
