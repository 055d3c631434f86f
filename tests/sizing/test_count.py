import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.workers import config_for, start_worker, write_model
from rollmesh.config import load_config
from rollmesh.models.info import outline_model
from rollmesh.models.weights import CHUNK_BYTES
from rollmesh.sizing.count import count
from rollmesh.sizing.job import Job
from rollmesh.types import Sample
from tests.support.families import FAMILIES, make_family
from tests.support.published import config_folder

pytestmark = pytest.mark.slow
SMALL = "Qwen/Qwen2.5-0.5B-Instruct"


def counted(folder, settings, tokens, dtype="bfloat16", all_layers=False):
    config = load_config([], [f"model.path={folder}", *settings])
    return count(Job.of(config, outline_model(config.model), "apart"), dtype, tokens, all_layers)


def test_the_state_is_shared_among_the_workers(call, tmp_path):
    found = call(counted, config_folder(tmp_path, SMALL), ["learner.workers=4"], 64)
    assert found.weights == found.gradients == 494_032_768
    assert found.moments == pytest.approx(2 * found.weights, rel=1e-5)


def test_a_teacher_adds_its_own_weights_and_no_state(call, tmp_path):
    student = config_folder(tmp_path / "student", SMALL, num_hidden_layers=1)
    teacher = config_folder(tmp_path / "teacher", SMALL, num_hidden_layers=3)
    settings = ["model.lora_rank=2"]
    alone, taught = (call(counted, student, settings + more, 64) for more in ([], [f"teacher.path={teacher}"]))
    layer, embeddings = 14_912_384, 151_936 * 896
    assert taught.weights - alone.weights == 2 * (3 * layer + embeddings + 896)
    assert (taught.gradients, taught.moments) == (alone.gradients, alone.moments)


@pytest.mark.extended
@pytest.mark.parametrize(
    "settings",
    [
        ["learner.workers=3", "learner.gradient_checkpointing=true"],
        ["model.lora_rank=8"],
        ["algorithm.name=ppo", "critic.kind=separate", "kl.coef=0.1"],
    ],
)
def test_two_shallow_models_tell_what_the_whole_one_holds(call, tmp_path, settings):
    folder = config_folder(tmp_path, SMALL, num_hidden_layers=12)
    quick, whole = (call(counted, folder, settings, 4096, "bfloat16", every) for every in (False, True))
    assert (quick.weights, quick.gradients, quick.moments) == (whole.weights, whole.gradients, whole.moments)
    for name in ("whole", "without_moments", "without_state"):
        for section, peak in getattr(whole, name).items():
            slack = CHUNK_BYTES if section in ("publishing", "saving") else 2**20
            assert getattr(quick, name)[section] == pytest.approx(peak, rel=0.01, abs=slack), (name, section)


def allocated(folder, settings, tokens):
    """The most that torch's allocator held, by its own events."""
    calls = [Sample((first, 5), (7,) * (tokens - 1), (0.0,) * (tokens - 1), 1.0, 1.0, first) for first in (2, 3)]
    config = config_for(folder, f"learner.token_budget={tokens}", *settings)
    worker = start_worker(config)
    weights = sum(parameter.nbytes for parameter in worker.models.policy.network.parameters())
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(2):
            worker.update(calls, lr=0.0, seed=0)
    torch.distributed.destroy_process_group()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return weights + changes.cumsum(0).max().item()


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        ("float32", ["model.lora_rank=8"]),
        pytest.param("bfloat16", ["learner.gradient_checkpointing=true"], marks=pytest.mark.extended),
    ],
)
def test_the_count_is_what_torch_allocates_in_a_real_update(call, tmp_path, dtype, settings):
    sizes = {"hidden_size": 224, "intermediate_size": 512, "num_hidden_layers": 8, "vocab_size": 4096}
    folder, settings = write_model(tmp_path, SMALL, **sizes), [f"model.dtype={dtype}", *settings]
    found = call(counted, folder, settings, 256, dtype)
    assert found.whole["passes"] == pytest.approx(call(allocated, folder, settings, 256), rel=0.1)


@pytest.mark.extended
@pytest.mark.parametrize("settings", [[], ["model.lora_rank=4"]], ids=["full", "LoRA"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_can_be_counted(call, tmp_path, family, settings):
    make_family(tmp_path, family)
    pictures = "tasks.maze.images={max_side: 64, keep: 2}"
    found = call(counted, str(tmp_path), [*settings, pictures, "learner.workers=2"], 400)
    assert found.whole["passes"] > found.weights + found.gradients + found.moments > 0
