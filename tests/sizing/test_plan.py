import io
import re
import shlex
from dataclasses import replace

import pytest
import yaml

from rollmesh.cluster.memory import placement_on
from rollmesh.config import load_config
from rollmesh.config.load import RECIPES
from rollmesh.errors import InputError
from rollmesh.models.info import outline_model
from rollmesh.sizing import check
from rollmesh.sizing.assess import assess
from rollmesh.sizing.estimate import SPARE
from rollmesh.sizing.hardware import GIB, Hardware
from rollmesh.sizing.job import Job
from rollmesh.sizing.planner import Planner
from rollmesh.utils.console import Console
from tests.support.commands import ROOT
from tests.support.published import config_folder
from tests.support.terminal import rollmesh

pytestmark = pytest.mark.slow
SMALL, LARGE = "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
IN_CI = "waa_1gpu", "waa_4gpu", "incident_grpo"
ON_GPUS = sorted(path.stem for path in RECIPES.glob("*.yaml") if "path: Qwen/" in path.read_text())


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}
    return lambda name: folders.get(name) or folders.setdefault(name, config_folder(tmp_path_factory.mktemp("m"), name))


def named_by(recipe):
    line = rf"rollmesh plan --config {recipe} --gpus (\S+) --host-gib (\d+)"
    gpus, host = re.search(line, (RECIPES / f"{recipe}.yaml").read_text()).groups()
    return Hardware.named(gpus, 1, int(host))


def job_of(folder, hardware, *settings, recipes=()):
    config = load_config(recipes, [f"model.path={folder}", *settings])
    return Job.of(config, outline_model(config.model), placement_on(config, hardware))


def estimated(job, hardware):
    return Planner(hardware).estimate(job)


@pytest.mark.parametrize(
    "recipe", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.extended) for name in ON_GPUS]
)
def test_a_recipe_fits_what_it_names_at_its_longest_episode_with_a_tenth_to_spare(call, folder_of, recipe):
    config, hardware = load_config([recipe]), named_by(recipe)
    found = call(estimated, job_of(folder_of(config.model.path), hardware, recipes=[recipe]), hardware)
    assert found.tokens == config.model.max_context and found.shortages(0.1) == []
    assert found.job.episodes >= config.rollout.n * config.rollout.groups

    if cloud := re.search(r"for a (\S+) \((cluster/\S+yaml)\)", (RECIPES / f"{recipe}.yaml").read_text()):
        head, worker = yaml.safe_load((ROOT / cloud[2]).read_text())["available_node_types"].values()
        assert (worker["node_config"]["InstanceType"], worker["resources"]["GPU"]) == (cloud[1], hardware.gpus)
        disk = head["node_config"]["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] * GIB
        assert found.job.checkpoints * found.checkpoint < disk / 2


@pytest.mark.extended
@pytest.mark.parametrize(
    ("recipe", "host", "settings", "short"),
    [
        ("waa_4gpu", 192, ["learner.offload_optimizer=false"], "a GPU, in later updates"),
        ("waa_1gpu", 16, [], "the host, in sampling"),
        ("waa_1gpu", 32, ["engine.gpu_memory_utilization=0.4"], "the KV cache"),
    ],
)
def test_what_is_known_not_to_fit_does_not(call, folder_of, recipe, host, settings, short):
    hardware = Hardware.named(f"{named_by(recipe).gpus}xA10G", 1, host)
    job = job_of(folder_of(load_config([recipe]).model.path), hardware, *settings, recipes=[recipe])
    (shortage,) = call(estimated, job, hardware).shortages()
    assert shortage.startswith(short)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "gpus", "host", "settings", "keys"),
    [
        (SMALL, "1xA10G", 32, ["model.max_context=16384"], {"learner.gradient_checkpointing"}),
        (LARGE, "4xH100", 512, ["model.max_context=2048"], {"learner.workers"}),
        (LARGE, "1xH100", 64, ["model.max_context=2048"], {"model.lora_rank"}),
        (SMALL, "1xT4", 16, ["model.lora_rank=8"], {"learner.gradient_checkpointing"}),
    ],
)
def test_the_remedy_is_the_least_that_fits(call, folder_of, model, gpus, host, settings, keys):
    hardware = Hardware.named(gpus, 1, host)
    report = call(assess, job_of(folder_of(model), hardware, *settings), hardware)
    remedy = shlex.split(report.remedy.splitlines()[0].removeprefix("It fits with: "))
    assert not report.fits and {setting.partition("=")[0] for setting in remedy} == keys
    assert not call(estimated, job_of(folder_of(model), hardware, *settings, *remedy), hardware).shortages(SPARE)


@pytest.mark.extended
def test_training_gets_a_budget_and_is_refused_only_if_no_update_could_fit(call, folder_of, monkeypatch):
    monkeypatch.setattr(check, "check_memory", lambda *arguments: call(assess, *arguments))

    def fitted(model, gpus, *settings, mixed=False):
        config, said = load_config([], [f"model.path={folder_of(model)}", *settings]), io.StringIO()
        hardware = replace(Hardware.named(gpus), mixed=mixed)
        found = check.fitted_settings(config, outline_model(config.model), "colocated", hardware, Console(said))
        return found.learner.token_budget, "warning" in said.getvalue()

    assert fitted(SMALL, "A10G") == (4096, True)
    assert fitted(SMALL, "H100", "model.max_context=2048") == (32768, False)
    assert fitted(SMALL, "H100", "model.max_context=2048", "learner.token_budget=100") == (100, False)
    assert fitted(SMALL, "H100", "model.max_context=2048", "learner.backend=deepspeed")[0] == 8192
    with pytest.raises(InputError, match="does not fit"):
        fitted(LARGE, "A10G")
    assert fitted(LARGE, "A10G", mixed=True) == (1024, True)


def test_one_task_without_a_bound_makes_vllm_profile_the_processors_largest_picture(folder_of):
    folder, hardware = folder_of("Qwen/Qwen2.5-VL-3B-Instruct"), Hardware.named("A10G")
    bounded = "tasks.a={env: maze, images: {max_side: 560}}"
    assert job_of(folder, hardware, bounded).profiled_pixels == 560 * 560
    assert job_of(folder, hardware, bounded, "tasks.b={env: maze}").profiled_pixels == 12845056


def test_the_command_says_why_a_run_does_not_fit_and_what_would(folder_of, tmp_path):
    settings = f"model.path={folder_of(SMALL)}", "model.max_context=16384", "learner.token_budget=1024"
    status, output, errors = rollmesh(tmp_path, "plan", "--gpus", "1xA10G", *settings)
    assert (status, errors) == (1, "rollmesh: the run does not fit\n")
    assert "It does not fit: a GPU, in later updates" in output
    assert "It fits with: learner.gradient_checkpointing=true\n" in output and not list(tmp_path.iterdir())


@pytest.mark.extended
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["model.path=./none"], 2, "./none is not a folder"),
        (["model.path=."], 2, "has no config.json"),
        (["--config", "dry_run"], 2, "nothing to plan"),
        (["--config", "seta_async"], 1, "it does not fit: the Policy needs 4 replica(s)"),
    ],
)
def test_the_command_refuses_what_it_cannot_plan(tmp_path, arguments, status, message):
    found, _, errors = rollmesh(tmp_path, "plan", "--gpus", "1xA10G", *arguments)
    assert found == status and message in errors
