"""Secrets are planted wherever a user might put one, and then looked for in all that is written."""

import json
import os
import subprocess
import sys

import pytest

from rollmesh.cluster.sweep.folder import SweepFolder
from rollmesh.cluster.sweep.space import resolve_points
from rollmesh.config import dump_config, load_config, secrets
from rollmesh.config.load import check_secrets, secret_variables
from rollmesh.errors import InputError
from rollmesh.store.folder import _without_secrets
from rollmesh.utils import redaction
from rollmesh.utils.redaction import describe
from tests.support.secrets import CONFIG, PLANTED, leaks

TASK = "tasks.a.env=maze"


@pytest.fixture(autouse=True)
def knowing_none(monkeypatch):
    monkeypatch.setattr(redaction, "_values", set())
    monkeypatch.setattr(secrets, "_as_given", {})
    monkeypatch.setattr(secrets, "_referred_to", set())


def reloaded(config, folder):
    (folder / "config.yaml").write_text(dump_config(config))
    return load_config([str(folder / "config.yaml")])


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "tasks.a.config={api_key: planted-1}",
        "tasks.a.config={headers: {X-Api-Key: planted-1, Authorization: Bearer planted-2}}",
        "tasks.a.config={clientSecret: planted-1, credentials: {user: planted-2, port: 22}, auth: [planted-3]}",
        "tasks.a.config={key: planted-0123456789abcdef, note: hf_planted0123456789abcdefgh}",
        "tasks.a.config={vnc_password: 271828, token: '271828182'}",
        "tasks.a.config.url=http://me:planted-1@vm.test:80/a",
        "tasks.a.config.url=postgres://me:p@planted-1@vm.test/db",
        "tasks.a.config.url=https://vm.test/a?x=1&access_token=planted-1&y=2",
        "tasks.a={system_prompt: Log in with planted-1., config: {password: planted-1}}",
        "tasks.a.machines=[{name: vm, restore: 'vmctl --password planted-1 revert', config: {token: planted-2}}]",
        "tasks.a.machines=['http://me:planted-1@vm.test']",
        "tasks.a.machines=[{name: vm, restore: 'GOVC_PASSWORD=planted-1 sshpass -p planted-2 revert'}]",
        "tasks.a={system_prompt: Log in with plantedword., config: {password: plantedword}}",
        "engine.vllm.hf_token=planted-1",
        "engine.vllm.anything=${oc.env:SOME_TOKEN}",
        "tasks.a.config.api_key=${oc.env:PLAIN}",
        "tasks.a.config.anything=a ${secret:PLAIN} and ${secret:SHORT}",
        "model.processor_kwargs.anything=${secret:SHORT}",
        "tasks.a.system_prompt=The shell put planted-in-a-variable here",
    ],
)
def test_a_stored_config_holds_no_secret_and_loads_back_with_its_variables(setting, tmp_path, monkeypatch):
    for name, value in {"SOME_TOKEN": "planted-in-a-variable", "PLAIN": "planted-plainly", "SHORT": "271828"}.items():
        monkeypatch.setenv(name, value)
    config = load_config([], [TASK, setting])
    text = dump_config(config)
    assert "${" not in repr(config) and "${secret:" in text
    assert "planted" not in text and "271828" not in text
    for name, value in secret_variables(config).items():
        monkeypatch.setenv(name, value)
    assert (again := reloaded(config, tmp_path)) == config
    assert secrets.REFERENCE.findall(dump_config(again)) == secrets.REFERENCE.findall(text)


def test_what_only_resembles_a_secret_stays():
    settings = {"answer_key": "answer", "key": "id", "eos_token": "</s>", "max_tokens": 5, "secret": 7, "token": ""}
    settings |= {"url": "ssh://git@host.test:22/a@b", "prompt": "Basic instructions-for-everyone, at a@b.test"}
    settings |= {"tool_call_token": "<tool_call>", "FAIL_TO_PASS": ["test_login"], "usage": "--token <token>"}
    settings |= {"command": 'TOKEN=$(cat t) vm --password "$PW" --no-auth ssh://me:${PW}@vm.test/?token={token}'}
    config = load_config([], [f"tasks.auth={json.dumps({'env': 'maze', 'config': settings})}"])
    assert "${secret" not in dump_config(config)


def test_a_password_that_is_a_word_changes_no_name_or_path(tmp_path, monkeypatch):
    monkeypatch.setenv("OTHER_PASSWORD", "examples")
    task = "tasks.postgres={env: 'postgres:Env', config: {password: postgres, data: /data/examples}}"
    config = load_config([], [task, "model.path=me/postgres-7b", "run.dir=runs/examples"])
    assert dump_config(config).count("${secret:") == 1
    check_secrets(reloaded(config, tmp_path), plays=False)


def test_a_stored_episode_keeps_its_tasks_name_and_its_tokens():
    redaction.remember(["postgres"])
    record = {"task": "postgres", "tools": ({"description": "as postgres"},), "calls": [{"sampled": (1, 2)}]}
    expected = {"task": "postgres", "tools": [{"description": "as ***"}], "calls": [{"sampled": [1, 2]}]}
    assert json.loads(_without_secrets([record])) == expected


def test_a_reference_outlasts_the_schemas_moving_its_value(monkeypatch):
    monkeypatch.setenv("PW", "planted-1")
    config = load_config([], [TASK, "tasks.a.machines=['http://me:${secret:PW}@vm.test']"])
    assert "name: http://me:${secret:PW}@vm.test" in dump_config(config) and not secret_variables(config)


def test_a_stored_config_says_what_to_supply(tmp_path):
    stored = reloaded(load_config([], [TASK, "tasks.a.config.api_key=planted-1"]), tmp_path)
    with pytest.raises(InputError, match=r"set ROLLMESH_SECRET_TASKS_A_CONFIG_API_KEY, or give tasks.a.config.api_key"):
        check_secrets(stored)
    check_secrets(stored, plays=False)
    check_secrets(load_config([str(tmp_path / "config.yaml")], ["tasks.a.config.api_key=planted-2"]))


def test_messages_lose_known_secrets_and_what_looks_like_one(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "planted-in-a-variable")
    load_config([], [TASK, "tasks.a.config={url: 'http://me:planted%2F1@vm.test'}"])
    error = ValueError("planted/1 planted-in-a-variable at ws://you:pw@other.test/?token=abc&page=2")
    assert describe(error) == "ValueError: *** *** at ws://***@other.test/?token=***&page=2"


def test_a_sweeps_folder_holds_none_and_a_swept_one_is_refused(tmp_path):
    given = [TASK, f"tasks.a.config={json.dumps(CONFIG)}"]
    folder = SweepFolder(tmp_path)
    with folder.claimed():
        (trial,) = folder.trials(resolve_points([{"optim.lr": "1e-6"}], [], given))
        folder.record([trial])
        folder.write_config(trial)
        assert "${secret:" in folder.write_best(trial).read_text()
    assert not leaks(tmp_path)
    with pytest.raises(InputError, match="holds a secret") as refusal:
        resolve_points([{"tasks.a.config.url": "http://me:pw@vm.test"}], [], given)
    assert "pw" not in str(refusal.value)


def test_what_a_child_process_wrote_to_a_log_is_masked_afterwards(tmp_path):
    redaction.remember(["planted-1"])
    (tmp_path / "empty.log").touch()
    (tmp_path / "sessions.log").write_text("a planted-1 b planted-1")
    redaction.scrub(tmp_path)
    assert (tmp_path / "sessions.log").read_text() == "a ********* b *********"


@pytest.mark.slow
def test_the_command_prints_none():
    def train(*arguments):
        command = [sys.executable, "-m", "rollmesh.jobs.cli", "train", TASK, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"MY_TOKEN": PLANTED})
        assert PLANTED not in done.stdout + done.stderr
        return done

    assert "${secret:" in train(f"tasks.a.config={json.dumps(CONFIG)}", "--print-config").stdout
    assert "not '***'" in train("run.steps=${oc.env:MY_TOKEN}").stderr
    missing = train("tasks.a.config.key=${secret:NOT_SET}")
    assert missing.returncode == 2 and "set NOT_SET" in missing.stderr
