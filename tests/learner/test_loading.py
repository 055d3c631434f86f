"""Workers that read only their slices of the files hold the model that they would have loaded whole."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollmesh.config import load_config
from rollmesh.learner.backend import rank_and_size
from rollmesh.learner.slices import Slices
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models.info import inspect_model, load_pretrained
from rollmesh.models.layout import Layout
from rollmesh.models.skeleton import skeleton
from tests.support.families import FAMILIES, make_family
from tests.support.learning import make_batch, make_vision_batch, make_worker, tensors
from tests.support.models import load_model, make_model

CPU = torch.device("cpu")
LORA, BFLOAT16 = "model.lora_rank=4", "model.dtype=bfloat16"
PPO = ["algorithm.name=ppo", "kl.coef=0.3"]


def everything(folder, batch, settings, whole):
    """All tensors at the start and after a step, what the probes chose, and how many models were loaded whole."""
    with (
        patch.object(Layout, "has_rows", return_value=False) if whole else nullcontext(),
        patch("rollmesh.models.lora.load_pretrained", wraps=load_pretrained) as loads,
    ):
        worker = make_worker(folder, "learner.max_logprob_gap={float32: 9, bfloat16: 9}", *settings)
    found, choices = {}, []
    for role in ("policy", "critic", "reference"):
        if backend := getattr(worker.models, role):
            network = backend.network
            choices.append((network.masking, network.sliced, [one.requires_grad for one in network.parameters()]))
            for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
                found[f"{role} {name}"] = backend.full_tensor(tensor).clone()
    batch = [
        replace(one, reading=reading, returns=(1.0,) * len(one.sampled))
        for one, reading in zip(batch, worker.forward(batch), strict=True)
    ]
    worker.update(batch, lr=1e-3, seed=0)
    found |= tensors([*worker.state("model"), *worker.state("optimizer")])
    found |= tensors(worker.state("critic")) if worker.models.critic else {}
    return found, choices, loads.call_count


def whole_loads_if_all_is_equal(folder, batch, settings):
    expected, expected_choices, loads = everything(folder, batch, settings, whole=True)
    assert loads
    found, choices, loads = everything(folder, batch, settings, whole=False)
    assert choices == expected_choices
    assert any(value.any() for name, value in found.items() if name.endswith("/exp_avg"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return loads


def batch_for(folder):
    model = load_model(folder)
    sees = model.config.model_type in ("qwen2_5_vl", "idefics3")
    return make_vision_batch(model) if sees else make_batch(model, (12, 3), members=2)


IN_CI = [
    ("Qwen3", [*PPO, "critic.kind=separate"]),
    ("Llama 3", [*PPO, "critic.kind=separate", BFLOAT16, "learner.offload_parameters=true"]),
    ("Qwen2.5", [*PPO, LORA, BFLOAT16]),
    ("Mixtral", [LORA]),
    ("GLM-4.5", ["kl.coef=0.3", BFLOAT16]),
    ("Qwen2.5-VL", []),
    ("SmolVLM", [LORA]),
]
FURTHER = [(family, settings) for family in FAMILIES for settings in ([], [LORA, BFLOAT16])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"), [*IN_CI, *(pytest.param(*case, marks=pytest.mark.extended) for case in FURTHER)], ids=str
)
def test_slices_give_the_weights_and_gradients_of_a_whole_load(on_both, tmp_path, family, settings):
    folder = make_family(tmp_path, family)
    for loads in on_both(whole_loads_if_all_is_equal, folder, batch_for(folder), settings):
        assert loads == ("MXFP4" in family)


@pytest.mark.slow
def test_rows_that_the_workers_do_not_divide(on_both, tmp_path):
    """The shared expert's gate has one row, which leaves the second worker none."""
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    folder = make_model(tmp_path, "qwen2_moe", vocab_size=331, num_experts=11, **sizes)
    assert on_both(whole_loads_if_all_is_equal, folder, batch_for(folder), []) == [0, 0]


def choices_where_one_worker_disagrees(folder):
    with patch("rollmesh.models.tree_attention.is_rounding", return_value=rank_and_size()[0] == 0):
        return make_worker(folder).models.policy.network.masking


@pytest.mark.slow
def test_a_probe_that_fails_on_one_worker_fails_on_all(on_both, tiny):
    assert on_both(choices_where_one_worker_disagrees, tiny) == ["none", "none"]


@torch.no_grad()
def logits_from_slices(folder, ids):
    """And the most numbers that a parameter holds afterwards."""
    model = skeleton(folder, torch.float32, CPU)
    with Slices(model, Layout(folder).read_rows, CPU).gathered_on_use():
        logits = model(ids).logits
    return logits, max(one.untyped_storage().nbytes() // one.itemsize for one in model.parameters())


@pytest.mark.slow
def test_the_probes_compute_with_the_whole_weights_and_keep_none(on_both, tiny):
    ids = torch.arange(8)[None]
    for logits, kept in on_both(logits_from_slices, tiny, ids):
        torch.testing.assert_close(logits, load_model(tiny)(ids).logits)
        assert kept == 1


def test_quantized_files_are_left_to_transformers_even_if_their_shapes_fit(tiny, tmp_path):
    file = Path(shutil.copytree(tiny, tmp_path / "model")) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    assert not Layout(str(file.parent)).has_rows()


def test_only_a_workers_own_experts_are_read(tmp_path):
    folder = make_model(tmp_path, "mixtral", num_local_experts=12)
    layout, name = Layout(folder), "model.layers.1.mlp.experts.gate_up_proj"
    with patch.object(layout, "read", wraps=layout.read) as read:
        assert torch.equal(layout.read_rows(name, slice(9, 12)), load_model(folder).get_parameter(name)[9:])
    assert {call.args[0].split(".")[-3] for call in read.call_args_list} == {"9", "10", "11"}


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored.pop("model.norm.weight"),
        lambda stored: stored.update({"model.norm.weight": torch.ones(1)}),
        lambda stored: stored.update({"lm_head.weight": 2 * stored["model.embed_tokens.weight"]}),
    ],
    ids=["missing", "misshapen", "untied"],
)
def test_files_that_need_more_than_reading_are_left_to_transformers(tiny, tmp_path, change):
    file = Path(shutil.copytree(tiny, tmp_path / "model")) / "model.safetensors"
    assert Layout(str(file.parent)).has_rows()
    stored = {name: value.clone() for name, value in load_file(file).items()}
    change(stored)
    save_file(stored, file)
    assert not Layout(str(file.parent)).has_rows()


def test_a_skeleton_has_the_dtypes_of_a_loaded_model_and_one_number_for_each_parameter(tmp_path):
    folder = make_family(tmp_path, "GLM-4.5")
    model, loaded = skeleton(folder, torch.bfloat16, CPU), load_pretrained(folder, torch.bfloat16)
    dtypes = {name: value.dtype for name, value in model.state_dict().items()}
    assert dtypes == {name: value.dtype for name, value in loaded.state_dict().items()}
    assert set(dtypes.values()) == {torch.bfloat16, torch.float32}
    assert {one.untyped_storage().nbytes() // one.itemsize for one in model.parameters()} == {1}


def outline(worker):
    network = worker.models.policy.network
    parameters = {
        name: (type(one), one.shape, one.dtype, one.device, one.requires_grad, one.is_contiguous())
        for name, one in network.named_parameters()
    }
    return network.masking, network.sliced, parameters, [type(one).__name__ for one in network.modules()]


def check_weightless(folder, bare, settings):
    config = load_config([], [f"model.path={folder}", *settings])
    info = inspect_model(config.model)
    expected = outline(LearnerWorker(info, config, CPU))
    assert outline(LearnerWorker(replace(info, folder=bare, weightless=True), config, CPU)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Qwen2.5-VL", PPO),
        ("Mixtral", [LORA]),
        ("Qwen2.5", [LORA, "model.quantization=nf4"]),
        pytest.param("Qwen3.5", [], marks=pytest.mark.extended),
        pytest.param("gpt-oss in MXFP4", [LORA], marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_a_weightless_model_has_the_layers_of_the_real_one(on_both, tmp_path, family, settings):
    folder = make_family(tmp_path / "real", family)
    bare = str(shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors*")))
    check_weightless(folder, bare, settings)
    on_both(check_weightless, folder, bare, [*settings, BFLOAT16])
