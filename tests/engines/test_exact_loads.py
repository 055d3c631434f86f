"""A load that is not exact stops the run there. In bfloat16 at a low rate, the log-probs would never show it."""

import numpy as np
import pytest

import rollmesh
from rollmesh.cluster import local
from rollmesh.errors import Disagreement
from rollmesh.models.weights import Published, copied, exactly, load_version
from rollmesh.store.files import read_lines
from tests.support.engines import needs_vllm
from tests.support.local import tiny_run
from tests.support.remote import Child

ONE = np.ones(1)


def withheld(chunks, earlier):
    return earlier


def one_missing(chunks, earlier):
    del chunks[0][next(name for name in chunks[0] if "layers.1.self_attn.k_proj" in name)]
    return chunks


def for_no_layer(chunks, earlier):
    return [{name.replace("layers.", "blocks."): array for name, array in chunk.items()} for chunk in chunks]


def spoil_version_1(patch, spoil):
    publish = local._Weights.publish

    def spoiled(self, version, chunks):
        chunks = list(map(copied, chunks))
        publish(self, version, spoil(chunks, self.latest()[1]) if version == 1 else chunks)

    patch.setattr(local._Weights, "publish", spoiled)


def drop_inside_vllm(patch, part):
    """vLLM's own loader passes over a tensor, as it does with names that it does not know."""
    from vllm.model_executor.models.llama import LlamaForCausalLM

    load = LlamaForCausalLM.load_weights
    patch.setattr(
        LlamaForCausalLM, "load_weights", lambda self, pairs: load(self, (p for p in pairs if part not in p[0]))
    )


def only_claim_inside_vllm(patch, part):
    """vLLM reports a tensor as loaded, but it goes nowhere."""
    from vllm.model_executor.models.llama import LlamaForCausalLM

    load = LlamaForCausalLM.load_weights

    def claiming(self, pairs):
        pairs = list(pairs)
        return {name for name, _ in pairs} if part in pairs[0][0] else load(self, pairs)

    patch.setattr(LlamaForCausalLM, "load_weights", claiming)


def misname_for_vllm(patch, _):
    """As where Transformers and vLLM hold one model under different names."""
    from rollmesh.engines.vllm_weights import VllmWeights

    patch.setattr(VllmWeights, "_stored_name", lambda _, name: name.replace("model.", "model.language_model."))


def keep_a_stale_copy(patch, _):
    from rollmesh.engines import vllm_compat, vllm_worker  # noqa: F401 (importing it replaces the function, once)

    def dispatch(layer, remove_weight):
        if not hasattr(layer, "cpu_linear"):
            first = layer.weight.clone()
            layer.cpu_linear = lambda inputs, _, bias: vllm_compat.linear(inputs, first, bias)

    patch.setattr(vllm_compat.layer_utils, "dispatch_cpu_unquantized_gemm", dispatch)


def train_with(fault, argument, tiny, folder, *settings):
    """The error, and the steps that finished before it."""
    settings = [*tiny_run(tiny, folder), "cluster.local=true", "run.viewer=false", "eval.every=0", *settings]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Disagreement) as caught:
        fault(patch, argument)
        rollmesh.train([*settings, "model.dtype=bfloat16", "optim.lr=1e-6"])
    played = {record["step"] for file in folder.glob("run/episodes/*.jsonl") for record in read_lines(file)}
    return str(caught.value), sorted(played)


@pytest.fixture(scope="module")
def child():
    with Child() as process:
        yield process


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=[needs_vllm, pytest.mark.extended])])
@pytest.mark.parametrize(
    ("spoil", "rank", "message"),
    [
        (withheld, 0, "given weights of version 0 in place of 1"),
        (one_missing, 0, "lack model.layers.1.self_attn.k_proj.weight (1 of 20 tensors)"),
        (withheld, 4, "given weights of version 0 in place of 1"),
        (one_missing, 4, "lack model.layers.1.self_attn.k_proj.lora_A.default.weight"),
        (for_no_layer, 4, "matches no layer"),
    ],
)
def test_a_spoiled_update_stops_the_run_before_its_first_episode(child, tiny, tmp_path, engine, spoil, rank, message):
    settings = f"engine.name={engine}", f"model.lora_rank={rank}"
    error, played = child.submit(train_with, spoil_version_1, spoil, tiny, tmp_path, *settings).result()
    assert message in error and played == [1]


@pytest.mark.slow
@pytest.mark.extended
@needs_vllm
@pytest.mark.parametrize(
    ("fault", "rank", "message"),
    [
        (drop_inside_vllm, 0, "did not take 2 of the published tensors, such as model.layers.0.mlp.down_proj.weight"),
        (only_claim_inside_vllm, 0, "did not reach 2 of vLLM's tensors, such as model.layers.0.mlp.down_proj.weight"),
        (misname_for_vllm, 4, "14 of the adapters match no layer in vLLM"),
        (keep_a_stale_copy, 0, "the sampler does not compute this model as Transformers does"),
    ],
)
def test_what_vllm_leaves_out_stops_the_run_at_its_start(child, tiny, tmp_path, fault, rank, message):
    settings = "engine.name=vllm", f"model.lora_rank={rank}"
    error, played = child.submit(train_with, fault, "down_proj", tiny, tmp_path, *settings).result()
    assert message in error and played == []


def test_an_engine_that_reads_no_chunk_is_found_out():
    chunks = [Published({"a": ONE}, 3), Published({"b": ONE}, 3)]
    load_version(list, chunks, 3)
    for load in (lambda _: None, next):
        with pytest.raises(Disagreement, match="did not read all of version 3"):
            load_version(load, chunks, 3)


def test_a_tensor_may_not_come_twice():
    with pytest.raises(Disagreement, match="hold a"):
        list(exactly("ab", [{"a": ONE}, {"a": ONE, "b": ONE}]))


def test_optional_tensors_may_only_be_absent_together():
    assert len(list(exactly("abc", [{"a": ONE}], all_or_none="bc"))) == 1
    with pytest.raises(Disagreement, match="lack c"):
        list(exactly("abc", [{"a": ONE, "b": ONE}], all_or_none="bc"))
