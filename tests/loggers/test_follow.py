import threading
from unittest.mock import ANY, Mock, call

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.cluster.sweep.folder import SweepFolder
from rollmesh.loggers import __main__ as process
from rollmesh.loggers.cursor import Mark, UploadCursor
from rollmesh.loggers.follow import Entry, Follower
from rollmesh.loggers.job import Job, Unreachable
from rollmesh.store.files import to_lines
from rollmesh.store.names import group_name, run_name


def test_each_figure_comes_once_and_a_half_written_line_waits(tmp_path):
    path, follower = tmp_path / "metrics.jsonl", Follower(tmp_path, 0, Mark())

    def news():
        return [(entry.step, entry.figures) for entry in follower.news()]

    assert news() == []
    path.write_text('{"step": 1, "a": 1, "nan": null}\n{"step": 2, "a"')
    assert news() == [(1, {"a": 1})] and news() == []
    path.write_text(to_lines([{"step": 1, "a": 1, "nan": None, "eval/b": 2}, {"step": 2, "a": 3}]))
    assert news() == [(1, {"eval/b": 2}), (2, {"a": 3})]


def test_each_entry_has_all_that_training_has_spent_also_after_a_resume(tmp_path):
    step = {"rollout/episodes": 4, "time/episode_environment": 800, "time/episode_generating": 100}
    path, rows = tmp_path / "metrics.jsonl", [{"step": 0, "eval/a": 0}, {"step": 1, **step}, {"step": 2, **step}]
    path.write_text(to_lines(rows))
    follower = Follower(tmp_path, 0, Mark.after(rows[:2]))
    assert [entry.spent for entry in follower.news()] == [{"episodes": 8, "machine_hours": 2}]
    path.write_text(to_lines([*rows[:2], rows[2] | {"eval/a": 1}]))
    assert [entry.spent for entry in follower.news()] == [{"episodes": 8, "machine_hours": 2}]


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3), st.sampled_from(["off", "killed", "clean"])), max_size=4)
)
def test_whatever_earlier_commands_lost_or_did_again_a_clean_one_leaves_the_service_right(tmp_path_factory, commands):
    folder, rows, service = tmp_path_factory.mktemp("run"), [], {}
    for number, (checkpoint, steps, ending) in enumerate([*commands, (9, 0, "clean")]):
        cursor = UploadCursor.begin(folder, rows := rows[:checkpoint], resumes=True)
        if rows and steps % 2:
            rows[-1].setdefault("eval", number)
        rows += [{"step": len(rows) + 1 + step, "train": number} for step in range(steps)]
        (folder / "metrics.jsonl").write_text(to_lines(rows))
        follower = Follower(folder, 0, cursor.confirmed(folder, "there"))
        for entry in follower.news() if ending != "off" else ():
            service |= {(entry.step, key): value for key, value in entry.figures.items()}
        if ending == "clean":
            cursor.confirm(folder, "there", follower.mark)
    assert service.items() >= {(row["step"], key): row[key] for row in rows for key in list(row)[1:]}.items()
    assert cursor.confirmed(folder, "there") == Mark.after(rows) and cursor.confirmed(folder, "elsewhere") == Mark()


def test_a_sweeps_trials_share_a_group_that_lasts_and_is_no_other_sweeps(tmp_path):
    def group(path, trial):
        with SweepFolder(path).claimed():
            return group_name(path / trial)

    one, other = tmp_path / "a" / "rates", tmp_path / "b" / "rates"
    assert group(one, "trial-000") == group(one, "trial-001") != group(other, "trial-000")
    assert group(one, "trial-000").startswith("rates-") and group_name(one) is None
    assert run_name(None, one / "trial-001" / "evals" / "2") == "rates-trial-001-eval-2"


def test_a_service_that_comes_back_as_the_run_ends_gets_every_step(tmp_path, monkeypatch):
    ending, told, sink = threading.Event(), [], Mock()
    monkeypatch.setattr(process, "_tell", lambda kind, _: (told.append(kind), ending.set()))
    sink.open.side_effect = [Unreachable("down"), (Mark(), "there")]
    (tmp_path / "metrics.jsonl").write_text(to_lines([{"step": 1, "a": 2}]))
    process.follow(sink, Job(str(tmp_path), "train", "run", None, None, 0), ending)
    assert told == ["warn", "say"] and sink.mock_calls[2:] == [
        call.write(Entry(1, {"a": 2}, {}, ANY)),
        call.close((1, 2)),
    ]


def test_a_name_that_is_no_valid_unicode_is_made_fit_to_send(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(to_lines([{"step": 1, "train/a/reward/\ud800": 2}]))
    assert [entry.figures for entry in Follower(tmp_path, 0, Mark()).news()] == [{"train/a/reward/?": 2}]
