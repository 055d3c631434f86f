"""Checkpoints of Qwen3.5 from when it was loaded as a language model alone."""

import json

import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from rollmesh.config import load_config
from rollmesh.store.export import export_model
from rollmesh.store.files import MANIFEST
from rollmesh.store.folder import find_checkpoint
from rollmesh.types import Request
from tests.support.engines import complete, largest_gap, make_engine
from tests.support.learning import tensors
from tests.support.local import LocalMesh, tiny_run
from tests.support.vision import load_eager, make_vision_model


def make_old(checkpoint):
    manifest = json.loads((checkpoint.path / MANIFEST).read_text())
    del manifest["crc32"], manifest["weights"]
    for file in (checkpoint.path / name for name in checkpoint.files):
        kept = {name: value.copy() for name, value in load_file(file).items() if ".visual." not in name}
        save_file({name.replace(".language_model.", "."): value for name, value in kept.items()}, file)
        manifest["files"][file.name] = file.stat().st_size
    (checkpoint.path / MANIFEST).write_text(json.dumps(manifest))


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, pytest.param(4, marks=pytest.mark.extended)])
async def test_it_resumes_samples_and_exports(tmp_path, lora_rank):
    base, lora = make_vision_model(tmp_path / "base", "qwen3_5"), f"model.lora_rank={lora_rank}"
    settings = [*tiny_run(base, tmp_path), lora, "eval.every=0", "algorithm.name=ppo", "critic.kind=separate"]
    first = LocalMesh(load_config([], [*settings, "run.steps=1"]))
    await first.train()
    checkpoint = find_checkpoint(tmp_path / "run", print)
    make_old(checkpoint)
    names = {name for name, _ in AutoModelForCausalLM.from_pretrained(base).named_parameters()}
    assert lora_rank or tensors(checkpoint.chunks("model")).keys() == names

    export_model(checkpoint, tmp_path / "out")
    model, ids = load_eager(tmp_path / "out"), torch.arange(10, 40)[None]
    trained = first.learner.worker.models.policy.network.model(input_ids=ids).logits
    assert (model(ids).logits - trained).abs().max() < 1e-4

    engine, requests = make_engine(base, "engine.name=transformers", lora), [Request(tuple(range(10, 40)), 4, 1.0, 0)]
    engine.load(checkpoint.chunks("model"))
    assert largest_gap(model, requests, complete(engine, requests)) < 1e-4

    second = LocalMesh(load_config([], [*settings, "run.steps=2", "optim.lr=0"]))
    await second.train()
    before, after = (tensors(mesh.learner.worker.state("model")) for mesh in (first, second))
    assert all(after[name].equal(value) for name, value in before.items())
    states = tensors([*second.learner.worker.state("optimizer"), *second.learner.worker.state("critic")])
    assert {value.item() for name, value in states.items() if name.endswith("/step")} == {2}
