import pytest
import torch
from transformers import AttentionInterface, AutoTokenizer

from rollmesh.models import transformers_compat
from tests.support.models import load_model


def test_a_template_renders_as_in_apply_chat_template(tiny):
    template = "{% for m in messages %}\n  {{ m | tojson }}{% break %}\n{% endfor %}"
    messages = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "never reached"}]
    expected = AutoTokenizer.from_pretrained(tiny).apply_chat_template(messages, chat_template=template, tokenize=False)
    compile_template = transformers_compat.chat_template_compiler()
    assert compile_template(template).render(messages=messages) == expected and "<é>" in expected
    assert compile_template(template) is compile_template(template)  # the Renderer asks again for every context


def test_the_blocks_are_the_decoder_layers(tiny):
    model = load_model(tiny)
    assert transformers_compat.block_class_names(model) == {type(model.model.layers[0]).__name__}


def test_a_loaded_model_takes_another_attention_function(tiny, monkeypatch):
    def attend(*_, **__):
        raise NotImplementedError("the replacement ran")

    monkeypatch.setitem(AttentionInterface._global_mapping, "replacement", attend)
    model = load_model(tiny)
    assert transformers_compat.attention_implementation(model.config) == "sdpa"
    transformers_compat.set_attention_implementation(model.config, "replacement")
    with pytest.raises(NotImplementedError, match="the replacement ran"):
        model(torch.tensor([[5, 6]]))
