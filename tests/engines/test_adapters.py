"""Each engine follows a learner that trains LoRA."""

import pytest
import torch

from rollmesh.types import Request, Sample
from tests.support.engines import VLLM_ON_GPU, complete, largest_gap, make_engine, needs_vllm
from tests.support.learning import make_worker
from tests.support.models import load_model
from tests.support.remote import Child

REQUESTS = [Request(tuple(range(10, 110)), 4, 0.8, seed) for seed in range(3)]


def follows(engine, tiny, *settings, tolerance=2e-4):
    worker = make_worker(tiny, *settings)
    model = worker.models.policy.network.model
    for _ in range(3):
        replies = complete(engine, REQUESTS)
        assert largest_gap(model, REQUESTS, replies) < tolerance
        batch = [Sample(REQUESTS[0].prompt, one.ids, one.logprobs, 0.8, 1.0) for one in replies]
        worker.update(batch, lr=0.01, seed=0)
        assert largest_gap(model, REQUESTS, replies) > 0.1
        engine.load(list(worker.weights()))


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_the_transformers_engine(tiny, quantization):
    lora = f"model={{lora_rank: 4, lora_alpha: 6, quantization: {quantization}}}"
    engine = make_engine(tiny, "engine.name=transformers", lora)
    with torch.no_grad():
        assert (largest_gap(load_model(tiny), REQUESTS, complete(engine, REQUESTS)) > 0.01) == (quantization == "nf4")
    follows(engine, tiny, lora)


@pytest.mark.slow
@pytest.mark.extended
@needs_vllm
def test_vllm_over_a_4_bit_base(tiny):
    lora = "model={lora_rank: 4, lora_alpha: 6, quantization: nf4}"
    with Child() as child:
        if VLLM_ON_GPU:  # where vLLM runs LoRA only in bfloat16
            engine = child.hold(make_engine, tiny, "engine.name=vllm", lora, "model.dtype=bfloat16")
            follows(engine, tiny, lora, "learner.max_logprob_gap.float32=0.1", tolerance=0.1)
        else:
            follows(child.hold(make_engine, tiny, "engine.name=vllm", lora), tiny, lora)
