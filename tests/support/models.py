"""Tiny random models, saved as any model is, with a real byte-level BPE tokenizer and chat template."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = ["system", "user", "assistant", "Escape the maze.", "I go north east south west", "Light to the a pit"]
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the smallest that vLLM takes on CPUs
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # large enough for the context to matter
}


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def make_model(folder, model_type="llama", template=CHATML, seed=0, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(), eos_token="<|im_end|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **{**SIZES, **ids, "tie_word_embeddings": True, **settings})
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def load_model(folder):
    import torch

    from rollmesh.models.info import load_pretrained

    return load_pretrained(folder, torch.float32)


def reference_logits(model, context, sampled, images=()):
    """The logits before each sampled id, from one plain forward pass with none of rollmesh's code."""
    import torch

    from tests.support.vision import stock_inputs

    inputs = (
        stock_inputs(model, context, sampled[:-1], images)
        if images
        else {"input_ids": torch.tensor([[*context, *sampled[:-1]]])}
    )
    model.base_model.rope_deltas = None  # Qwen's vision models carry this over from their last call
    return model(**inputs, use_cache=False).logits[0, -len(sampled) :]


def reference_logprobs(model, context, sampled, temperature=1.0, images=()):
    logits = reference_logits(model, context, sampled, images)
    return (logits / (temperature or 1.0)).log_softmax(-1)[range(len(sampled)), list(sampled)]
