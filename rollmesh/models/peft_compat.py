"""The private parts of PEFT that rollmesh uses. `tests/models/test_peft_compat.py` fails when one changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

import torch

from rollmesh.errors import RunError


@contextmanager
def adapters_disabled(model: torch.nn.Module) -> Iterator[None]:
    """The model computes as its base does. For forward passes without gradients.

    PEFT's public switch would also freeze the adapters, which a backend has laid out as trainable.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    try:
        for layer in layers:
            layer._disable_adapters = True
        # The assignment would succeed under any name, so the public property has to confirm it.
        if not layers or not all(layer.disable_adapters for layer in layers):
            raise _cannot_disable()
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


@torch.no_grad()
def check_adapters_can_be_disabled() -> None:
    """Try `adapters_disabled` on one small layer, so that a run fails at its start and not after its first batch."""
    from peft import LoraConfig, inject_adapter_in_model

    with torch.random.fork_rng([]):
        model, inputs = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(1, 4)
        base_output = model(inputs)
        inject_adapter_in_model(LoraConfig(r=2, target_modules=["0"], init_lora_weights=False), model)
    with adapters_disabled(model):
        if not torch.equal(model(inputs), base_output):
            raise _cannot_disable()


def _cannot_disable() -> RunError:
    return RunError(
        f"cannot turn the LoRA adapters off with PEFT {metadata.version('peft')}, so the KL reference would be the "
        "policy itself; install a version of PEFT that rollmesh's requirements allow"
    )
