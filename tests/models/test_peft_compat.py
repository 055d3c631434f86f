from dataclasses import replace

import pytest
import torch
from peft.tuners.lora import Linear
from peft.tuners.tuners_utils import BaseTunerLayer

from rollmesh.errors import RunError
from rollmesh.models.peft_compat import adapters_disabled
from tests.support.learning import make_batch, make_worker
from tests.support.models import load_model

LORA_WITH_KL = "model.lora_rank=4", "kl.coef=0.1"


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_the_reference_stays_where_the_policy_started_and_the_adapters_stay_trainable(tiny, quantization):
    settings = f"model.quantization={quantization}", "learner.max_logprob_gap.float32=9"
    worker, batch = make_worker(tiny, *LORA_WITH_KL, *settings), make_batch(load_model(tiny))
    start = worker.forward(batch)
    batch = [replace(sample, reading=result) for sample, result in zip(batch, start, strict=True)]
    assert worker.update(batch, lr=0.01, seed=0)["train/kl"] == pytest.approx(0, abs=1e-6)
    assert worker.forward(batch) == start
    metrics = worker.update(batch, lr=0.01, seed=0)
    assert metrics["train/kl"] > 1e-3 and metrics["train/grad_norm"] > 0


def rename_the_flag(monkeypatch):
    monkeypatch.setattr(BaseTunerLayer, "disable_adapters", property(lambda layer: getattr(layer, "_off", False)))


def ignore_the_flag(monkeypatch):
    def forward(layer, x):
        return layer.base_layer(x) + layer.lora_B["default"](layer.lora_A["default"](x))

    monkeypatch.setattr(Linear, "forward", forward)


@pytest.mark.slow
@pytest.mark.parametrize("change", [rename_the_flag, ignore_the_flag])
def test_a_peft_whose_adapters_stay_on_is_refused_at_the_start(tiny, monkeypatch, change):
    change(monkeypatch)
    with pytest.raises(RunError, match="the KL reference would be the policy"):
        make_worker(tiny, *LORA_WITH_KL)


def test_a_model_in_which_no_adapter_is_found_is_not_taken_for_its_own_reference():
    with pytest.raises(RunError, match="the KL reference would be"), adapters_disabled(torch.nn.Linear(2, 2)):
        pass
