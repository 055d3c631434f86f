"""Merging, and reading back what was dumped."""

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollmesh.config import dump_config, load_config
from rollmesh.config.load import merge_settings


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / name)

    return write


def test_files_then_arguments_merge_in_order(write):
    one = write(
        "one.yaml", "rollout: {n: 3, groups: 5}\noptim: {lr: 1e-6}\ntasks: {a: {env: x, config: {p: 1, q: [1]}}}"
    )
    two = write("two.yaml", "rollout: {n: 4, max_tokens: 6}\neval:\ntasks: {a: {config: {q: [2]}}}")
    config = load_config([one, two], ["rollout.max_tokens=7", "rollout.max_tokens=8", "run.seed=${rollout.n}"])
    assert (config.rollout.groups, config.rollout.n, config.rollout.max_tokens, config.run.seed) == (5, 4, 8, 4)
    assert (config.optim.lr, config.tasks["a"].config) == (0.000001, {"p": 1, "q": [2]})


@pytest.mark.parametrize(
    ("overrides", "tasks", "train", "evaluated"),
    [
        ([], ["maze"], ["maze"], ["maze"]),
        (["tasks.a.env=x", "tasks.b.env=y"], ["a", "b"], ["a", "b"], ["a", "b"]),
        (["tasks.a.env=x", "data.train=[{task: maze, n: 3}]"], ["maze", "a"], ["maze"], ["maze"]),
        (["tasks.a.env=x", "data.eval=[]"], ["a"], ["a"], []),
    ],
)
def test_data_defaults_to_the_tasks_that_the_user_defines(overrides, tasks, train, evaluated):
    config = load_config(overrides=overrides)
    assert list(config.tasks) == tasks
    assert [[entry.task for entry in side] for side in (config.data.train, config.data.eval)] == [train, evaluated]


@pytest.mark.parametrize("text", ["a: {env: x}", "tasks:\n  a: {env: x}"])
def test_a_task_file_is_found_beside_the_config(write, text):
    write("tasks.yaml", text)
    assert load_config([write("config.yaml", "tasks: tasks.yaml")]).tasks["a"].env == "x"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(write, encoding):
    text = "tasks:\r\n  a:\r\n    env: x\r\n    system_prompt: |\r\n      café\r\n      exit\r\n"
    assert load_config([write("config.yaml", text.encode(encoding))]).tasks["a"].system_prompt == "café\nexit\n"


@pytest.mark.parametrize("text", ["Answer: yes # or no", "no", "[", "007", "a=b", "${rollout.n}", "???"])
def test_a_prompt_on_the_command_line_is_taken_as_typed(text):
    assert load_config(overrides=[f"tasks.maze.system_prompt={text}"]).tasks["maze"].system_prompt == text


@pytest.mark.parametrize("text", ["2026.10", "010", "1e5", "12:30", "try #2"])
def test_a_folder_name_on_the_command_line_is_no_number(text):
    config = load_config(overrides=[f"run.dir={text}", f"run.init_from={text}", f"model.path={text}"])
    assert (config.run.dir, config.run.init_from, config.model.path) == (text, text, text)


@pytest.mark.parametrize("text", ["1.50", "007", "1:30", "42", "yes"])
def test_a_number_given_as_text_keeps_its_spelling(write, text):
    config = load_config([write("config.yaml", f"run: {{dir: {text}}}")], [f"engine.replies=[{text}]"])
    assert (config.run.dir, config.engine.replies) == (text, [text])


@pytest.mark.slow
@settings(max_examples=20)
@given(text=st.text(st.sampled_from("aé😀\0\t\r\x7f\x85\xa0\u2028\ufeff#-")) | st.text("${}\\?:.1e \n'\"", max_size=8))
@example(text="${oc.env:HOME} ${rollout.n} \\${x} ${")
@example(text="???")
@example(text="1e-6")
@example(text="1 \x85\u2028\x1b")
def test_text_stays_text_through_loading_dumping_and_loading_again(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.yaml"
    task = {"env": "x", "system_prompt": text, "reply_prefix": text, "config": {text: {"list": [text], "one": text}}}
    raw = {"tasks": {"a": task}, "engine": {"replies": [text]}, "model": {"chat_template_kwargs": {"x": text}}}
    path.write_text(yaml.safe_dump(raw, default_style='"'))
    config = load_config([str(path)])
    assert config.tasks["a"].model_dump(include=set(task)) == task
    assert (config.engine.replies, config.model.chat_template_kwargs) == ([text], {"x": text})
    path.write_text(dump_config(config), encoding="utf-8")
    assert load_config([str(path)]) == config


def test_an_environment_gets_plain_numbers(write):
    config = load_config([write("config.yaml", "tasks: {a: {env: x, config: {n: [5, 1.50, 1e3]}}}")])
    assert [(type(number), number) for number in config.tasks["a"].config["n"]] == [
        (int, 5),
        (float, 1.5),
        (float, 1000),
    ]


def test_environment_settings_merge_deeply_and_stay_text():
    base = {"vm": {"host": "a", "port": 1}, "tags": [1, 2], "note": {"x": 1}, "mode": "plain"}
    over = {"vm": {"host": "${b}"}, "tags": [3], "note": None, "mode": {"y": 2}}
    assert merge_settings(base, over) == {
        "vm": {"host": "${b}", "port": 1},
        "tags": [3],
        "note": None,
        "mode": {"y": 2},
    }


def test_a_task_plays_as_many_at_once_as_the_run_unless_it_says_otherwise(write):
    tasks = "tasks={a: {env: maze}, b: {env: maze, max_concurrent: 64}}"
    config = load_config([], [tasks, "rollout.max_concurrent=200"])
    assert [task.max_concurrent for task in config.tasks.values()] == [200, 64]
    stored = write("stored.yaml", dump_config(config))
    assert load_config([stored]) == config
    assert [task.max_concurrent for task in load_config([stored], ["rollout.max_concurrent=8"]).tasks.values()] == [
        8,
        64,
    ]
