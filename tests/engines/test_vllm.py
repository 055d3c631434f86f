import asyncio

import pytest

import rollmesh
from rollmesh.config import load_config
from rollmesh.errors import Disagreement, InputError
from rollmesh.models.weights import to_chunks
from rollmesh.types import Request
from tests.support.engines import (
    VLLM_SETTINGS,
    answers_by_company,
    complete,
    largest_gap,
    make_engine,
    needs_cpu_vllm,
    needs_vllm,
)
from tests.support.families import make_family
from tests.support.local import LocalMesh, tiny_run, withhold
from tests.support.models import load_model
from tests.support.remote import Child

pytestmark = [pytest.mark.slow, needs_vllm]


def train_withholding_version_2(overrides):
    mesh = LocalMesh(load_config([], overrides))
    withhold(mesh, 2)
    with pytest.raises(Disagreement, match="log-probs differ"):
        asyncio.run(mesh.train())
    return mesh.run.folder.rows


@pytest.fixture(scope="module")
def child():
    """Shared, since importing vLLM takes most of a test's time."""
    with Child() as process:
        yield process


@pytest.mark.extended
def test_a_withheld_update_stops_the_run(child, tiny, tmp_path):
    settings = [*tiny_run(tiny, tmp_path), "engine.name=vllm", *VLLM_SETTINGS]
    rows = child.submit(train_withholding_version_2, settings).result()
    assert [row["step"] for row in rows if row.get("train/logprob_gap", 1) < 1e-4] == [1, 2]


@pytest.mark.extended
def test_no_bit_of_a_deterministic_completion_depends_on_other_requests(child, tiny):
    assert len(child.submit(answers_by_company, tiny, "engine.name=vllm", "engine.deterministic=true").result()) == 1


def gap_after_a_stock_reload(folder, of_experts=False):
    from rollmesh.engines import vllm_compat, vllm_worker  # noqa: F401 (importing it replaces the functions, once)

    if of_experts:
        vllm_compat.UnquantizedFusedMoEMethod._setup_kernel = vllm_compat.stock_expert_setup
    else:
        vllm_compat.layer_utils.dispatch_cpu_unquantized_gemm = vllm_compat.stock_cpu_dispatch
    engine, model = make_engine(folder, "engine.name=vllm"), load_model(folder)
    for parameter in model.parameters():
        parameter.data *= 1.5
    engine.load(to_chunks(model.named_parameters()))
    requests = [Request(tuple(range(10, 30)), 4, 1.0, 0)]
    return largest_gap(model, requests, complete(engine, requests))


@needs_cpu_vllm
@pytest.mark.extended
def test_vllm_still_needs_live_weights(tiny):
    with Child() as child:
        assert child.submit(gap_after_a_stock_reload, tiny).result() > 0.01


@pytest.mark.extended
@needs_cpu_vllm
def test_vllm_still_needs_experts_repacked(tmp_path):
    with Child() as child:
        assert child.submit(gap_after_a_stock_reload, make_family(tmp_path, "Mixtral"), True).result() > 0.01


@needs_cpu_vllm
def test_auto_steps_aside_for_a_model_that_vllm_cannot_run_and_says_why(tmp_path):
    folder, reason = make_family(tmp_path, "Granite 4"), "on CPUs vLLM runs recurrent layers only in bfloat16"
    assert make_engine(folder, "engine.name=auto").describe() == f"Transformers, cpu, float32 ({reason})"
    with pytest.raises(InputError, match=reason):
        make_engine(folder, "engine.name=vllm")


@needs_cpu_vllm
@pytest.mark.extended
def test_a_checkpoint_of_packed_weights_is_not_evaluated_on_vllm(tmp_path):
    settings = [*tiny_run(make_family(tmp_path / "base", "gpt-oss in MXFP4"), tmp_path), "cluster.local=true"]
    rollmesh.train([*settings, "run={steps: 1, viewer: false}", "eval.every=0"])
    with pytest.raises(InputError, match="keeps the weights in mxfp4"):
        rollmesh.evaluate([*settings, "engine.name=vllm"])


def frames_compiled(folder):
    from torch._dynamo.utils import counters

    complete(make_engine(folder, "engine.name=vllm"), [Request((1, 2, 3), 2, 1.0, 0)])
    return counters["frames"]["total"]


@pytest.mark.extended
@needs_cpu_vllm
def test_on_cpus_nothing_is_compiled(tiny):
    with Child() as fresh:
        assert fresh.submit(frames_compiled, tiny).result() == 0
