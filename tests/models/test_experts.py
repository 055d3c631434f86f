"""LoRA on a mixture of experts, and the form in which such a model's files hold its weights."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rollmesh.config import load_config
from rollmesh.doctor.host import Size
from rollmesh.errors import Disagreement, InputError
from rollmesh.models.info import inspect_model
from rollmesh.models.layout import Layout
from rollmesh.models.lora import expert_adapters
from rollmesh.models.weights import to_chunks
from rollmesh.store.checkpoints import Checkpoints
from rollmesh.store.export import export_model
from rollmesh.types import Request
from tests.support.engines import complete, largest_gap, make_engine, needs_cpu_vllm
from tests.support.families import make_family
from tests.support.learning import make_batch, make_worker, tensors
from tests.support.models import load_model
from tests.support.remote import Child

pytestmark = pytest.mark.slow
REQUESTS = [Request(tuple(range(10, 60)), 4, 1.0, seed) for seed in range(2)]
LORA = "model.lora_rank=4"


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """A dense layer, and then routed experts beside a shared one."""
    return make_family(tmp_path_factory.mktemp("glm"), "GLM-4.5")


def trained(folder, *settings):
    worker = make_worker(folder, LORA, "learner.max_logprob_gap.float32=9", *settings)
    worker.update(make_batch(load_model(folder), (12,)), lr=0.05, seed=0)
    return worker


@pytest.mark.parametrize("family", ["Mixtral", "Qwen3", "Gemma 3", "Granite 4", "Qwen3.5"])
def test_a_loaded_model_is_laid_out_again_as_its_files_are(tmp_path, family):
    folder = make_family(tmp_path, family)
    files = {key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}
    layout = Layout(folder)
    found = {key: layout.read(key) for key in layout.other_keys}
    for name, parameter in load_model(folder).named_parameters():
        found |= layout.stored(name, parameter.data)
    assert found.keys() == files.keys() and layout.first_unwritable() is None
    assert all(found[key].bfloat16().equal(files[key]) for key in files)
    assert layout.other_keys == (["mtp.fc.weight"] if family == "Qwen3.5" else [])


@pytest.mark.parametrize(
    ("targets", "stacks"),
    [("null", 2), ("[q_proj]", 0), ("[down_proj]", 1), ("[gate_proj, up_proj]", 1), ("[gate_up_proj]", 1)],
)
def test_experts_are_named_as_their_layers_are(glm, targets, stacks):
    model = make_worker(glm, LORA, f"model.lora_targets={targets}").models.policy.network.model
    assert len(expert_adapters(model)) == 2 * stacks
    config = load_config([], [f"model.path={glm}", LORA, f"model.lora_targets={targets}"])
    assert Size.of(inspect_model(config.model)).trained == model.num_parameters(only_trainable=True)


def test_an_unknown_layer_is_refused(glm):
    with pytest.raises(InputError, match="no layer gate_up_prj; did you mean gate_up_proj"):
        make_worker(glm, LORA, "model.lora_targets=[gate_up_prj]")


def test_the_reference_policy_has_no_adapters_on_its_experts(glm):
    batch = make_batch(load_model(glm), (12,))
    found = trained(glm, "kl.coef=0.1").forward(batch)
    assert [one.reference for one in found] == [pytest.approx(sample.logprobs, abs=1e-4) for sample in batch]


def gaps_with_and_without_experts(folder, *settings):
    """The second load is as a checkpoint of format 1 was: with adapters on linear layers alone."""
    worker, engine = trained(folder, *settings), make_engine(folder, LORA, *settings)
    model, weights = worker.models.policy.network.model, tensors(worker.weights())
    engine.load(to_chunks(weights.items()))
    gaps = [largest_gap(model, REQUESTS, complete(engine, REQUESTS))]
    on_experts = expert_adapters(model)
    engine.load(to_chunks(pair for pair in weights.items() if pair[0] not in on_experts))
    replies = complete(engine, REQUESTS)
    assert not on_experts or largest_gap(model, REQUESTS, replies) > 0.01
    with torch.no_grad():
        for name in on_experts:
            model.get_parameter(name).zero_()
    del weights[min(on_experts or weights)]
    with pytest.raises(Disagreement, match="lack"):
        engine.load(to_chunks(weights.items()))
    return [*gaps, largest_gap(model, REQUESTS, replies)]


def test_the_transformers_engine_takes_adapters_on_all_experts_or_on_none(glm):
    assert max(gaps_with_and_without_experts(glm, "engine.name=transformers")) < 2e-4


@pytest.mark.extended
@needs_cpu_vllm
@pytest.mark.parametrize(
    "setting", ["model.quantization=none", "model.quantization=nf4", "model.lora_targets=[q_proj]"]
)
def test_vllm_takes_adapters_on_all_experts_or_on_none(glm, setting):
    with Child() as child:
        assert max(child.submit(gaps_with_and_without_experts, glm, "engine.name=vllm", setting).result()) < 2e-4


async def test_a_checkpoint_without_adapters_on_its_experts_is_exported(glm, tmp_path):
    worker = trained(glm)
    model = worker.models.policy.network.model
    weights = {name: value for name, value in tensors(worker.weights()).items() if name not in expert_adapters(model)}

    async def state(part):
        for chunk in to_chunks(weights.items() if part == "model" else ()):
            yield chunk

    checkpoints = Checkpoints(tmp_path)
    await checkpoints.save(1, glm, state, worker.config.model.adapter)
    export_model(checkpoints.latest(pytest.fail), tmp_path / "out")
    base, merged = load_model(glm).state_dict(), load_model(str(tmp_path / "out")).state_dict()
    changed = {name.split(".")[-2] for name in base if not base[name].equal(merged[name])}
    assert "q_proj" in changed and "experts" not in changed
