"""Grammars and stop strings under tokenizers of SentencePiece's kind, which mark spaces and fall back on bytes."""

import random
from dataclasses import replace

import pytest

from rollmesh.config import load_config
from rollmesh.engines.reply import Reply, Vocabulary
from rollmesh.models.info import stand_in_model
from rollmesh.types import Request

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["LlamaTokenizer", "GemmaTokenizer"])
def vocabulary(request):
    import transformers

    merges = [("▁", "g"), ("▁g", "o"), ("g", "o")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *'▁go{}":', "▁g", "▁go", "go"]
    tokenizer = getattr(transformers, request.param)(
        vocab={piece: at for at, piece in enumerate(pieces)}, merges=merges
    )
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    model = stand_in_model(load_config().model)
    return Vocabulary(replace(model, tokenizer=tokenizer.backend_tokenizer.to_str(), stop_ids=(2,), image_token=None))


def test_forced_text_gains_and_loses_no_space(vocabulary):
    draws, prompt = random.Random(0), (260,)
    reply = Reply(Request(prompt, 50, 1.0, 0, grammar='start: "go {" ("é" | " go") "go: go}"'), vocabulary)
    while not reply.done:
        if reply.choices:
            reply.force(draws.choice(reply.choices))
        else:
            reply.take(draws.randrange(300), -1.0)  # some are beyond the tokenizer's own
    assert vocabulary.renderer.decode(reply.ids, prompt) in ("go {égo: go}</s>", "go { gogo: go}</s>")


@pytest.mark.parametrize(("stop", "count"), [(" go", 1), ("oé", 3), ("é go", 4)])
def test_a_stop_string_may_start_with_a_space_or_span_bytes(vocabulary, stop, count):
    reply = Reply(Request((260,), 50, 1.0, 0, stop=(stop,)), vocabulary)
    for token in (267, 3 + 0xC3, 3 + 0xA9, 267, 267):  # " goé go go"
        if not reply.done:
            reply.take(token, -1.0)
    assert len(reply.ids) == count
