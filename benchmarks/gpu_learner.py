"""Checks and times the learner on one GPU, with only torch and Transformers installed and no network.

Run it from the checkout's root, as `python -m benchmarks.gpu_learner`. It exits with 1 if a check fails. The model is
random. Without a GPU it is also tiny, so that the times say little.
"""

import argparse
import copy
import os
import random
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import group
from rollmesh.learner.backend import recompute_blocks
from rollmesh.learner.fsdp import Fsdp
from rollmesh.learner.microbatches import DEFAULT_BUDGET, plan_passes
from rollmesh.learner.network import Network
from rollmesh.models.device import dtype_name, pick_device, pick_dtype
from rollmesh.models.sparse_attention import flex_error
from rollmesh.types import Sample

_KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_SIZES = {"cuda": (151936, 896, 4864, 24, 14, 2), "cpu": (32768, 64, 128, 2, 2, 1)}  # the first is about 0.5B
_LEARNER: Any = SimpleNamespace(offload_parameters=False, offload_optimizer=False)
_OPTIM: Any = SimpleNamespace(lr=0.0, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, grad_clip=0.0)


class Learner:
    """The learner's network, passes and FSDP backend under a plain policy gradient."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.network = device, Network(copy.deepcopy(model), device, dtype)
        self.backend, self.budget = Fsdp(self.network, _LEARNER, _OPTIM, device), DEFAULT_BUDGET[device.type]

    def backward(self, samples: Sequence[Sample], branching: bool = True) -> None:
        advantages = torch.tensor([one.advantage for one in samples for _ in one.sampled], device=self.device)
        for one in plan_passes(samples, self.budget, branching, 0, 1, self.device):
            logprobs, _ = one.through(self.backend.forward)
            self.backend.backward(-logprobs @ advantages[one.term_places])

    def gradient(self, samples: Sequence[Sample]) -> list[torch.Tensor]:
        self.backward(samples)
        gradient = [self.backend.full_tensor(one.grad).cpu() for one in self.network.parameters()]
        self.network.zero_grad()
        return gradient

    def seconds(self, samples: Sequence[Sample], branching: bool = True) -> float:
        began = time.monotonic()
        self.backward(samples, branching)
        self.backend.step([0.0])
        torch.get_device_module(self.device).synchronize()
        return time.monotonic() - began


def flat_gradient(model: Any, samples: Sequence[Sample], device: torch.device) -> list[torch.Tensor]:
    """Each call alone, through the stock model in float32."""
    model = copy.deepcopy(model).to(device)
    for one in samples:
        row = torch.tensor([one.context + one.sampled[:-1]], device=device)
        logprobs = model(row, use_cache=False, logits_to_keep=len(one.sampled)).logits[0].log_softmax(-1)
        (-one.advantage * logprobs[range(len(one.sampled)), list(one.sampled)].sum()).backward()
    return [one.grad.cpu() for one in model.parameters()]


def distance(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    errors = torch.stack([(one - right).norm() for one, right in zip(found, expected, strict=True)])
    return (errors.norm() / torch.stack([right.norm() for right in expected]).norm()).item()


def check(name: str, error: float, limit: float) -> bool:
    print(f"{'ok    ' if error <= limit else 'FAILED'} {name:58} {error:.1e}, limit {limit:g}", flush=True)
    return error <= limit


def check_gradients(model: Any, device: torch.device) -> list[bool]:
    draw = random.Random(0)
    samples = [*group(draw, 250, 32, members=3), *group(draw, 40, 16, turns=3, members=2), *group(draw, 5, 1100, 1, 1)]
    expected, results = flat_gradient(model, samples, device), []
    for dtype, limit in ((torch.float32, 1e-4), (torch.bfloat16, 0.1)):
        learner = Learner(model, device, dtype)
        for masking in dict.fromkeys([learner.network.masking, "blocks", "dense"]):
            learner.network.masking = masking
            name = f"gradient of a tree ({masking}, {dtype_name(dtype)}) against flat"
            results.append(check(name, distance(learner.gradient(samples), expected), limit))
    return results


def check_flex(config: Any, device: torch.device) -> list[bool]:
    cases = [(torch.float32, None, 1e-4), (torch.float32, 200, 1e-4)]
    if device.type == "cuda":
        cases += [(torch.bfloat16, None, 0.02), (torch.bfloat16, 200, 0.02)]
    else:
        print("       FlexAttention has no backward pass on CPUs, so only its forward pass is checked")
    results = []
    for dtype, window, limit in cases:
        name = f"FlexAttention ({dtype_name(dtype)}, window {window}) against dense"
        try:
            results.append(check(name, flex_error(config, device, dtype, window), limit))
        except Exception as error:
            print(f"FAILED {name}: {type(error).__name__}: {error}")
            results.append(False)
    return results


def time_updates(learner: Learner) -> None:
    draw = random.Random(0)
    shapes = {"250 + 32 tokens": (250, 32, 1), "250 + 3 turns of 16": (250, 16, 3), "2000 + 256 tokens": (2000, 256, 1)}
    for name, shape in list(shapes.items())[: None if learner.device.type == "cuda" else 1]:
        samples = [sample for _ in range(4) for sample in group(draw, *shape)]
        tree, flat = (min(learner.seconds(samples, branching) for _ in range(2)) for branching in (True, False))
        print(f"4 x 8 of {name:20} tree {tree:6.2f} s   flat {flat:6.2f} s   {flat / tree:.1f}x", flush=True)


def measure_memory(learner: Learner, longest: int) -> None:
    """One tree: a prompt of three quarters of its nodes, and four replies."""
    recompute_blocks(learner.network.model)
    learner.network.zero_grad()
    on_gpu, vocabulary = learner.device.type == "cuda", learner.network.model.config.vocab_size
    before = torch.cuda.memory_allocated() if on_gpu else _resident("VmRSS")
    for nodes in (longest // 4, longest):
        samples = group(random.Random(0), nodes * 3 // 4, nodes // 16, members=4)
        learner.budget = nodes
        torch.cuda.reset_peak_memory_stats() if on_gpu else Path("/proc/self/clear_refs").write_text("5")
        seconds = learner.seconds(samples)
        peak = (torch.cuda.max_memory_allocated() if on_gpu else _resident("VmHWM")) - before
        print(
            f"a tree of {nodes:6} nodes takes {seconds:5.1f} s and {peak / 2**20:6.0f} MiB; in float32, its mask would "
            f"take {nodes**2 * 4 / 2**20:.0f} MiB and one copy of its logits {nodes * vocabulary / 2**20:.0f} MiB",
            flush=True,
        )


def _resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest", type=int, default=32768, help="nodes of the largest tree")
    longest, device = max(1024, parser.parse_args().longest), pick_device(0)
    on_gpu = device.type == "cuda"
    print(torch.cuda.get_device_name() if on_gpu else "no GPU, so on CPUs", f"with torch {torch.__version__}")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    sizes = dict(zip(_KEYS.split(), _SIZES[device.type], strict=True))
    config = AutoConfig.for_model("qwen2", **sizes, max_position_embeddings=longest, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config).eval()

    results = check_flex(config, device) + check_gradients(model, device)
    learner = Learner(model, device, pick_dtype("auto", device))
    print(f"updates in {dtype_name(learner.network.dtype)}, with attention by {learner.network.masking}:")
    time_updates(learner)
    measure_memory(learner, longest)
    dist.destroy_process_group()
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
