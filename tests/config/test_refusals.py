"""Bad input gives one line that names the key and the remedy."""

import pytest

from rollmesh.config import load_config
from rollmesh.errors import InputError


def refusal(files=(), overrides=()):
    with pytest.raises(InputError) as caught:
        load_config(files, overrides)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("rollout.temprature=1", "unknown key rollout.temprature; did you mean rollout.temperature?"),
        ("rolout.n=4", "unknown key rolout; did you mean rollout?"),
        ("lr=1", "unknown key lr; did you mean critic.lr or optim.lr?"),
        ("tasks.a.evn=x", "unknown key tasks.a.evn; did you mean tasks.a.env?"),
        ("tasks.maze.timeouts.stpe=1", "did you mean tasks.maze.timeouts.step?"),
        ("data.train=[{task: maze, group: 2}]", "did you mean data.train.0.groups?"),
        ("rollout.top_p=0.9", "replies are sampled from the whole distribution"),
        ("tasks.a.max_turns=2", "tasks.a.env is missing"),
        ("rollout.n=many", "rollout.n: should be a valid integer, not 'many'"),
        ("rollout.n=2.5", "rollout.n: should be a valid integer, not 2.5"),
        ("rollout.n=yes", "rollout.n: should be a number, not true"),
        ("rollout.n=", "rollout.n: should be a valid integer, not None"),
        ("optim.lr=.nan", "optim.lr: should be a finite number"),
        ("optim.lr=0,5", "optim.lr: should be a valid number, not '0,5'"),
        ("run.steps=0", "run.steps: should be greater than or equal to 1, not 0"),
        ("rollout=3", "rollout: should be a mapping of keys to values, not 3"),
        ("data=[maze]", "data: should be a mapping"),
        ("data.train=maze", "data.train: should be a valid list, not 'maze'"),
        ("data.train.0=maze", "data.train: should be a valid list"),
        ("tasks.maze=3", "tasks.maze: should be a mapping"),
        ("tasks=[maze]", "tasks: should map names to tasks"),
        ("tasks=missing.yaml", "missing.yaml: No such file or directory"),
        ("engine.name=vlm", "engine.name: should be 'auto', 'vllm', 'transformers' or 'scripted', not 'vlm'"),
        ("engine.name=scripted", "needs engine.replies"),
        ("engine.replies=[a: b]", "Put it in quotes"),
        ("engine.replies=[a", "engine.replies: the value is not YAML"),
        ("rollout.n=1", "rollout.n is 1, but GRPO compares the episodes of a group"),
        ("data.train=[{task: maze, n: 1}]", "data.train: n of maze is 1"),
        ("rollout.temperature=0", "rollout.temperature must be at least 0.01"),
        ("data.train=[mase]", "data.train: no task is named 'mase'; did you mean maze?"),
        ("data.eval=[maze, maze]", "data.eval: lists 'maze' twice"),
        ("data.train=[]", "data.train: lists no task"),
        ("run.seed=${nope}", "run.seed: Interpolation key 'nope' not found"),
        ("run.dir=${", "run.dir: "),
        ("recipe.yaml", "'recipe.yaml' is not key=value. Give a file with --config"),
    ],
)
def test_a_bad_argument(argument, message):
    assert message in refusal(overrides=[argument])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"run: {}\nrun: {}", "line 2: found duplicate key run"),
        (b"run:\n\tsteps: 2", "line 2: a tab stands where YAML needs a space"),
        ("run:\n  steps:\xa02".encode(), "line 2: a no-break space stands where YAML needs a space"),
        ("run:\n\xa0\xa0steps: 2".encode(), "line 2: a no-break space stands where YAML needs a space"),
        (b"```yaml\nrun: {}\n```", "line 1: found character that cannot start any token, at '```yaml'"),
        (b"run: {dir: caf\xe9 }", "is not text in UTF-8"),
        (b"- a\n- b", "should hold a mapping"),
        (b"run: !!python/name:os.getcwd", "line 1: could not determine a constructor"),
        (b"\n", "is empty"),
    ],
)
def test_a_bad_file(tmp_path, content, message):
    path = tmp_path / "config.yaml"
    path.write_bytes(content)
    assert refusal([str(path)]).startswith(f"{path}: ")
    assert message in refusal([str(path)])


def test_a_task_file_with_no_task_does_not_fall_back_on_the_default_task(tmp_path):
    (tmp_path / "tasks.yaml").write_text("# to do")
    assert "tasks.yaml: holds no task" in refusal(overrides=[f"tasks={tmp_path / 'tasks.yaml'}"])


@pytest.mark.parametrize(
    ("name", "message"), [("default", "no such file or recipe; did you mean defaults?"), (".", "Is a directory")]
)
def test_a_missing_file(name, message):
    assert message in refusal([name])


def test_what_only_rules_out_training_is_let_through_otherwise():
    assert load_config(overrides=["rollout={n: 1, temperature: 0}"], training=False).rollout.n == 1
