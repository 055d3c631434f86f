import json
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModel, PeftModel
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    Llama4Config,
)

from rollmesh.config import load_config
from rollmesh.errors import InputError
from rollmesh.models.image_processor import decoded
from rollmesh.models.lora import load_base
from rollmesh.store.export import export_model
from rollmesh.store.folder import find_checkpoint
from tests.support.exporting import export
from tests.support.learning import distance, tensors
from tests.support.local import LocalMesh, tiny_run
from tests.support.models import CHATML, SIZES, load_model, make_model
from tests.support.vision import make_vision_model, picture

IDS = torch.arange(10, 40)[None]
CHAT = [{"role": "user", "content": "Hello"}]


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


async def exported(base, folder, *settings, options=()):
    """The command's export of one step on text, and the trained model's logits."""
    mesh = LocalMesh(load_config([], [*tiny_run(base, folder), "run.steps=1", "eval.every=0", *settings]))
    await mesh.train()
    export(f"run.dir={folder}/run", f"--out={folder}/out", *options)
    return folder / "out", mesh.learner.worker.models.policy.network.model(input_ids=IDS).logits


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, pytest.param(4, marks=pytest.mark.extended)])
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.extended)])
async def test_a_model_that_sees_and_was_trained_on_text_loads_as_its_base(tmp_path, kind, lora_rank):
    base = Path(make_vision_model(tmp_path / "base", kind))
    out, trained = await exported(base, tmp_path, f"model.lora_rank={lora_rank}")
    for loader in (AutoModelForImageTextToText, AutoModelForCausalLM):
        model, stock = loader.from_pretrained(out), loader.from_pretrained(base)
        assert type(model) is type(stock)
        assert (model(IDS).logits - trained).abs().max() < 1e-4 < (stock(IDS).logits - trained).abs().max()
    assert AutoProcessor.from_pretrained(out).to_dict() == AutoProcessor.from_pretrained(base).to_dict()
    written, original = (load_file(folder / "model.safetensors") for folder in (out, base))
    assert written.keys() == original.keys()
    assert all(
        value.equal(written[key])
        for key, value in original.items()
        if "language_model" not in key and "lm_head" not in key
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.extended)])
async def test_the_adapter_of_a_model_that_sees_loads_with_peft(tmp_path, kind):
    base = make_vision_model(tmp_path / "base", kind)
    out, trained = await exported(base, tmp_path, "model.lora_rank=4", options=["--adapter"])
    stock = AutoModelForImageTextToText.from_pretrained(base)
    assert (stock(IDS).logits - trained).abs().max() > 1e-3
    for model in (PeftModel.from_pretrained(stock, out), AutoPeftModel.from_pretrained(out)):
        assert (model(input_ids=IDS).logits - trained).abs().max() < 1e-4
    assert type(AutoProcessor.from_pretrained(out)) is type(AutoProcessor.from_pretrained(base))
    if kind == "qwen3_5":  # this class names the layers otherwise, and must not run as if it had the adapter
        with pytest.raises(ValueError, match="not found in the base model"):
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out)


@pytest.mark.slow
@pytest.mark.extended
async def test_a_language_model_that_was_loaded_out_of_a_larger_one_goes_back_into_it(tmp_path):
    base = Path(make_model(tmp_path / "base"))
    text = {**SIZES, "vocab_size": 320, "num_local_experts": 2, "intermediate_size_mlp": 64, "pad_token_id": None}
    tower = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32}
    AutoModelForImageTextToText.from_config(Llama4Config(text_config=text, vision_config=tower)).save_pretrained(base)
    out, trained = await exported(base, tmp_path)
    assert load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert (AutoModelForImageTextToText.from_pretrained(out)(IDS).logits - trained).abs().max() < 1e-4


@pytest.mark.slow
async def test_the_bases_files_are_copied_as_they_are_and_no_others(tmp_path):
    base = Path(make_model(tmp_path / "base"))
    refused = '{"eos_token_id": 1, "temperature": 0.6}'  # Transformers writes no temperature without do_sample
    (base / "generation_config.json").write_text(refused)
    (base / "credentials.json").write_text("{}")
    out, _ = await exported(base, tmp_path)
    assert (out / "generation_config.json").read_text() == refused
    assert {path.name for path in out.iterdir()} == {path.name for path in base.iterdir()} - {"credentials.json"}


@pytest.mark.slow
@pytest.mark.parametrize(("stop_tokens", "stop_ids"), [("null", [0, 1]), ("[<|im_start|>]", [0])])
async def test_an_export_writes_and_ends_replies_as_in_training(tiny, tmp_path, stop_tokens, stop_ids):
    template = "\n{% for m in messages %}{{ m.content }}<|im_start|>{% endfor %}{{ thinks }} {{ notes[0].text }}"
    (tmp_path / "own.jinja").write_text(template)
    awkward = "\"%} {{ 1 }}' \\n é🙂\n"
    variables = {"thinks": False, "notes": [{"text": awkward}]}
    settings = {"chat_template": f"{tmp_path}/own.jinja", "chat_template_kwargs": variables}
    out, _ = await exported(
        tiny, tmp_path, f"model={json.dumps(settings, ensure_ascii=False)}", f"model.stop_tokens={stop_tokens}"
    )
    render = partial(AutoTokenizer.from_pretrained(out).apply_chat_template, CHAT, tokenize=False)
    assert render() == f"\nHello<|im_start|>False {awkward}"
    assert render(thinks=True) == f"\nHello<|im_start|>True {awkward}"
    assert GenerationConfig.from_pretrained(out).eos_token_id == stop_ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_vl", {"size": {"shortest_edge": 1024, "longest_edge": 2048}}),
        pytest.param("qwen2_5_vl", {"max_pixels": 4000}, marks=pytest.mark.extended),
        pytest.param("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}, marks=pytest.mark.extended),
    ],
)
async def test_an_export_sees_pictures_as_in_training(tmp_path, kind, options):
    base = Path(make_vision_model(tmp_path / "base", kind))
    (base / "chat_template.json").write_text(json.dumps({"chat_template": (base / "chat_template.jinja").read_text()}))
    settings = {"processor_kwargs": options, "chat_template_kwargs": {"enable_thinking": False}}
    out, _ = await exported(base, tmp_path, f"model={json.dumps(settings)}")
    own, stock = AutoProcessor.from_pretrained(out), AutoProcessor.from_pretrained(base)
    given = {"text": [stock.image_token], "images": [decoded(picture(0, (150, 60)))]}
    assert own(**given)["input_ids"] == stock(**given, **options)["input_ids"] != stock(**given)["input_ids"]
    assert "enable_thinking" in own.chat_template
