"""Every command of the manual is run, unless NOT_RUN says why not. All of rollmesh's and Ray's are also parsed."""

import os
import re
import shlex
import subprocess

import pytest
import typer

from rollmesh.config import resolve_config
from rollmesh.jobs.cli import app
from tests.support.commands import BIN, ROOT, rows_of, summary_of
from tests.support.models import load_model, make_model
from tests.support.pages import PAGES, commands, write_files

NOT_RUN = {
    "it installs or builds": r"^(make|source|pip|uv|docker|mkdocs|python docs/)",
    "it needs a GPU": r"cluster\.local=false|benchmarks\.gpu_",
    "it needs a cloud, a Kubernetes cluster or an account": r"s3://|aws|eksctl|kind|helm|kubectl|--push|wandb",
    "it needs a server, a VM or containers": r"--url|vm\.yaml|practice_desktop|incident_commander|dataset/mine|clean",
    "it needs a Ray cluster, which tests/e2e/ starts": r"^ray |^export RAY_|engine\.attach|rollmesh sweep",
    "it runs until it is stopped": r"rollmesh (view|serve|proxy|desktop)",
    "it needs a model that wins some episodes": r"select\.pass_rates|--chat",
    "tests/test_recipes.py trains this recipe at a size that fits": r"--config (grl_ppo|incident_ppo)",
    "tests/cluster/ runs this script": r"resubmit\.sh",
    "it needs the reader's own data": r"train\.parquet",
}
START = "start/own-data.md"
OWN_ENVIRONMENT = "guides/own-environment.md"  # tests/test_own_environment.py runs this page
SMALL = "cluster.local=true engine.cache_gib=0.05 rollout.groups=1 eval.episodes=2"
COMMANDS = [command for page in PAGES for command in commands(page)]


def to_run(page):
    return [command for command in commands(page) if not re.search("|".join(NOT_RUN.values()), command)]


def arguments_for_rollmesh(command):
    """What follows `rollmesh` or a job script, also in a pipe or a Ray job."""
    found = re.search(r"(?:^|\| |-- +)(?:rollmesh|python jobs/grpo\.py) (.*)", command)
    if not found:
        return None
    return ["train"] * ("jobs/grpo.py" in command) + shlex.split(found[1])


def parse(command, arguments):
    """The values that a command line gives, without running it."""
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command.make_context("manual", list(arguments)).params


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The reader's folder, with the files that the pages say to save."""
    for page in PAGES:
        write_files(page, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def shell(folder):
    """Runs a command there. A folder with a model's name takes the place of the hub's model, and holds a tiny one."""
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"):
        make_model(folder / name, max_position_embeddings=4096)
    variables = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}

    def run(command):
        done = subprocess.run(["bash", "-c", command], env=variables, input="", capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    return run


@pytest.mark.slow
@pytest.mark.parametrize("command", [command for command in COMMANDS if arguments_for_rollmesh(command)])
def test_a_command_of_rollmesh_parses_and_its_config_resolves(command, folder):
    arguments = arguments_for_rollmesh(command)
    given = parse(typer.main.get_command(app), arguments)
    if "config" in given:
        overrides = [text for text in given.get("overrides") or () if "=" in text]
        resolve_config(given["config"] or [], overrides, training=arguments[0] == "train")


@pytest.mark.slow
def test_the_commands_of_ray_parse(monkeypatch):
    from ray.scripts.scripts import cli

    monkeypatch.chdir(ROOT)
    lines = [shlex.split(command)[1:] for command in COMMANDS if command.startswith("ray ")]
    assert lines
    for arguments in lines:
        parse(cli, arguments)


def test_the_files_and_targets_that_commands_name_exist():
    text = "\n".join(COMMANDS)
    files = re.findall(r"\b(?:cluster|jobs|docs|requirements)/[\w.-]+", text)
    files += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    targets = re.findall(r"^make ([\w-]+)", text, re.MULTILINE)
    assert files and targets
    assert [name for name in files if not (ROOT / name).is_file()] == []
    assert [name for name in targets if f"\n{name}:" not in (ROOT / "Makefile").read_text()] == []


@pytest.mark.slow
def test_start_leads_from_a_csv_file_and_a_reward_to_an_exported_model(shell, folder):
    assert to_run(START) == commands(START)
    printed = {command: shell(command) for command in commands(START)}

    (played,) = (output for command, output in printed.items() if "rollmesh play" in command)
    assert "France" in played and re.search(r"reward:? 1\b", played)
    run = folder / "runs" / "capitals"
    assert (summary_of(run)["status"], summary_of(run)["dropped"]) == ("finished", 0)
    assert [row["step"] for row in rows_of(run) if "train/capitals/reward/correct" in row] == [1, 2, 3, 4]
    assert load_model(folder / "my-model").config.model_type == "llama"


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_the_other_pages_run_in_one_folder(shell, folder):
    """Training and evaluation are made small and local. The guides use the run and the data that Start leaves."""
    shell(commands(START)[0])
    (folder / "jobs").symlink_to(ROOT / "jobs")
    others = [page for page in PAGES if page not in (START, OWN_ENVIRONMENT)]
    for page in sorted(others, key=lambda page: not page.startswith("start/")):
        for command in to_run(page):
            if command.startswith("rollmesh train"):
                command += f" {SMALL} run.steps=3"
            elif command.startswith("rollmesh eval"):
                command += f" {SMALL}"
            shell(command)
