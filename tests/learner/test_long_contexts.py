"""Nothing in an update grows with nodes x nodes, or with tokens x vocabulary."""

import random

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from rollmesh.learner import microbatches
from rollmesh.learner.chunked_logits import slice_head
from rollmesh.models import sparse_attention
from rollmesh.models.prefix_tree import pack
from rollmesh.models.tree_attention import choose_masking, tree_inputs
from rollmesh.types import Sample
from tests.support.learning import distance, first_gradient, make_batch, make_worker, reference_gradient
from tests.support.models import load_model, make_model
from tests.support.objective import EVERYTHING, Plain, read_and_differentiate

CPU = torch.device("cpu")
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "num_key_value_heads": 1}


def random_tree(seed, longest):
    draw, sequences = random.Random(seed), [[]]
    for _ in range(8):
        parent = draw.choice(sequences)
        sequences.append(parent[: draw.randint(0, len(parent))] + draw.choices(range(300), k=draw.randint(1, longest)))
    return pack(sequences[1:], budget=10**6)[0]


@pytest.mark.parametrize("window", [None, 3, 20])
@pytest.mark.parametrize("seed", range(8))
def test_the_block_mask_skips_and_trusts_only_what_it_may(monkeypatch, seed, window):
    monkeypatch.setattr(sparse_attention, "BLOCK", 4)
    tree = random_tree(seed, 40)
    mask = sparse_attention.block_mask(
        sparse_attention.outline(torch.from_numpy(tree.ends), torch.from_numpy(tree.depths), window)
    )
    size = mask.shape[-1]
    truth = torch.eye(size, dtype=torch.bool)
    for path in tree.paths.values():
        for depth, node in enumerate(path):
            truth[node, path[max(0, depth + 1 - (window or size)) : depth]] = True
    index = torch.arange(size)
    assert torch.equal(mask.mask_mod(0, 0, index[:, None], index), truth)

    def listed(counts, indices):
        flags = torch.arange(size // 4) < counts[0, 0, :, None]
        return torch.zeros_like(flags).scatter(1, indices[0, 0].long(), flags)

    masked, full = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    blocks = truth.view(size // 4, 4, size // 4, 4)
    some, every = blocks.any((1, 3)), blocks.all((1, 3))
    assert not (masked & full).any() and not (some & ~masked & ~full).any() and torch.equal(full, every)
    assert window or torch.equal(masked | full, some)


def test_the_block_mask_reaches_the_end_of_an_image(monkeypatch):
    monkeypatch.setattr(sparse_attention, "BLOCK", 4)
    index = torch.arange(20)
    lasts = torch.where((index >= 3) & (index <= 13), 13, index)
    mask = sparse_attention.block_mask(sparse_attention.outline(torch.full((20,), 20), index, None, lasts))
    truth = index <= lasts[:, None]
    assert torch.equal(mask.mask_mod(0, 0, index[:, None], index), truth)
    assert torch.equal(mask.to_dense()[0, 0].bool(), truth.view(5, 4, 5, 4).any((1, 3)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_a_model_reads_a_block_mask_as_it_does_a_dense_one(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_attention, "_compiled_flex", lambda: flex_attention)  # a benchmark compiles it
    model, tree = load_model(make_model(tmp_path, "gemma3_text", **WINDOWED)), random_tree(0, 40)
    assert choose_masking(model, CPU, torch.float32) == "blocks"
    flex, dense = (model(**tree_inputs(model.config, tree, one, CPU, torch.float32)) for one in ("flex", "dense"))
    torch.testing.assert_close(flex.logits, dense.logits, atol=1e-4, rtol=0)


def test_flex_attention_that_fails_or_is_wrong_is_not_used(tiny, monkeypatch):
    config = load_model(tiny).config
    for kernel in (lambda query, *_, **__: query, lambda *_, **__: 1 / 0):
        monkeypatch.setattr(sparse_attention, "_compiled_flex", lambda kernel=kernel: kernel)
        assert not sparse_attention.flex_works(config, CPU, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["packing=tree", "packing=flat", "gradient_checkpointing=true"])
def test_the_gradient_does_not_depend_on_the_blocks(tmp_path, monkeypatch, setting):
    monkeypatch.setattr(sparse_attention, "BLOCK", 16)
    monkeypatch.setattr(sparse_attention, "_KEPT", 45)
    folder = make_model(tmp_path, "gemma3_text", **WINDOWED)
    model, worker = load_model(folder), make_worker(folder, "optim.grad_clip=0", f"learner.{setting}")
    batch = make_batch(model, members=2)
    assert distance(first_gradient(worker, batch), reference_gradient(model, batch)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "masking"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}, "blocks"),
        ("granite", {"logits_scaling": 3.0}, "blocks"),
        ("cohere", {"logit_scale": 0.5}, "blocks"),
        ("gptj", {"rotary_dim": 16}, "dense"),
    ],
)
def test_what_a_model_does_to_its_logits_is_done_to_each_slice(tmp_path, model_type, settings, masking):
    folder = make_model(tmp_path, model_type, **settings)
    model, worker = load_model(folder), make_worker(folder, "optim.grad_clip=0")
    assert (worker.models.policy.network.sliced, worker.models.policy.network.masking) == (True, masking)
    batch = make_batch(model, (12,))
    assert distance(first_gradient(worker, batch), reference_gradient(model, batch)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("critic", ["head", "separate"])
def test_logits_made_in_an_unknown_way_are_left_to_the_model(tiny, monkeypatch, critic):
    model = load_model(tiny)
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 1.01))
    assert not slice_head(model)

    monkeypatch.setattr("rollmesh.learner.network.slice_head", lambda *_: False)
    plain = Plain(tiny, [*EVERYTHING, f"critic.kind={critic}"])
    batch = plain.batch(prompt_lengths=(12,))
    assert (
        distance(read_and_differentiate(tiny, plain.settings, plain.chunks(), batch)[1], plain.gradient(batch)) < 1e-5
    )


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replies", "kind", "settings"),
    [
        (2, "mistral", {"sliding_window": None}),
        (1, "mistral", {"sliding_window": 600}),
        (1, "gemma2", {"layer_types": ["full_attention"], "num_attention_heads": 1, "num_key_value_heads": 1}),
    ],
    ids=["tree", "windowed row", "capped row"],
)
def test_an_update_neither_makes_nor_keeps_a_square_mask_or_all_logits(tmp_path, monkeypatch, replies, kind, settings):
    nodes = vocabulary = 2048
    monkeypatch.setitem(microbatches.SLICE, "cpu", 128)
    small = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 1}
    folder = make_model(tmp_path, kind, vocab_size=vocabulary, **settings, **small)
    worker = make_worker(folder, f"learner.token_budget={nodes}", "learner.max_logprob_gap.float32=99")
    length = (nodes - 1024) // replies
    batch = [Sample((5,) * 1024, (6 + one,) * length, (0.0,) * length, 1.0, 1.0, 0, one) for one in range(replies)]
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        assert worker.update(batch, lr=0.0, seed=0)["train/grad_norm"] > 0
    assert len(worker.plan(batch)) == 1
    assert largest.elements <= 128 * nodes
    assert sum(kept.values()) < 2 * nodes**2  # half of the logits in float32, or of such a mask
