import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollmesh.config import load_config
from rollmesh.errors import InputError
from rollmesh.models.lora import load_base
from rollmesh.store.export import export_model
from rollmesh.store.folder import find_checkpoint
from tests.support.learning import distance, tensors
from tests.support.local import LocalMesh, tiny_run
from tests.support.models import CHATML, load_model, make_model


@pytest.mark.slow
@pytest.mark.parametrize(("tied", "dtype"), [(True, "float32"), (False, "bfloat16")])
async def test_from_pretrained_loads_the_trained_weights(tmp_path, tied, dtype):
    base = make_model(tmp_path / "base", tie_word_embeddings=tied)
    mesh = LocalMesh(load_config([], [*tiny_run(base, tmp_path), "run.steps=1", "eval.every=0"]))
    await mesh.train()
    checkpoint, out = find_checkpoint(tmp_path / "run", print), tmp_path / "out"
    export_model(checkpoint, out, dtype)

    model = AutoModelForCausalLM.from_pretrained(out)
    trained = {name: value.to(getattr(torch, dtype)) for name, value in tensors(mesh.learner.worker.weights()).items()}
    assert (
        distance(dict(model.named_parameters()), trained)
        == 0
        < distance(dict(load_model(base).named_parameters()), trained)
    )
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert AutoTokenizer.from_pretrained(out).chat_template == CHATML
    with pytest.raises(InputError, match="already exists"):
        export_model(checkpoint, out)
    with pytest.raises(InputError, match="no LoRA adapter"):
        export_model(checkpoint, tmp_path / "adapter", adapter_only=True)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["none", "nf4"])
async def test_an_adapter_is_exported_merged_or_alone(tiny, tmp_path, quantization):
    lora = f"model={{lora_rank: 4, lora_alpha: 6, quantization: {quantization}}}"
    mesh = LocalMesh(load_config([], [*tiny_run(tiny, tmp_path), "run.steps=1", "eval.every=0", "optim.lr=0.01", lora]))
    await mesh.train()
    checkpoint, ids = find_checkpoint(tmp_path / "run", print), torch.arange(10, 40)[None]
    trained = mesh.learner.worker.models.policy.network.model(ids).logits
    export_model(checkpoint, tmp_path / "merged")
    export_model(checkpoint, tmp_path / "adapter", adapter_only=True)

    base = load_base(tiny, torch.float32, checkpoint.adapter, torch.device("cpu"))
    assert (base(ids).logits - trained).abs().max() > 0.1
    for model in (load_model(tmp_path / "merged"), PeftModel.from_pretrained(base, tmp_path / "adapter")):
        assert (model(ids).logits - trained).abs().max() < 1e-4
