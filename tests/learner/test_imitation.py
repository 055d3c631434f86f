"""The gradients of imitation and distillation, against Transformers' own loss and plain torch."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from rollmesh.algorithms.distill import teacher_metrics, with_teacher
from rollmesh.algorithms.imitation import imitated
from rollmesh.config import load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.errors import Disagreement, InputError
from rollmesh.types import Sample
from tests.support.imitation import chat, cross_entropy, gradient_of, write_demos
from tests.support.learning import (
    distance,
    first_gradient,
    make_batch,
    make_vision_batch,
    make_worker,
    reference_backward,
)
from tests.support.models import load_model, make_model, reference_logits, reference_logprobs
from tests.support.vision import load_eager, make_vision_model

pytestmark = pytest.mark.slow
UNCLIPPED = "optim.grad_clip=0"


def policy_gradient(logprobs, advantages):
    """A user's loss, which must be shown no imitated token."""
    assert advantages.all()
    return -advantages * logprobs


def mixed_batch(model):
    played = make_batch(model)
    shown = make_batch(model, (9, 12), members=1)
    return played, imitated([(shown[:2], 0.25), (shown[2:], 2.0)])


def test_sft_has_the_gradient_of_transformers_own_loss_on_the_replies(tiny, tmp_path):
    rows = [chat("Light to the north", "I go north", "a pit", "south"), chat("Escape the maze.", "west")]
    settings = f"data.demos={write_demos(tmp_path / 'demos.jsonl', *rows)}", "algorithm.name=sft", UNCLIPPED
    schedule = run_preflight(load_config([], [f"model.path={tiny}", *settings]), True).schedule
    samples = imitated((calls, 1.0) for calls in schedule.demonstrations(1))

    marked = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    )
    model, tokenizer = load_model(tiny), AutoTokenizer.from_pretrained(tiny, pad_token="<|im_end|>")
    options = {"return_assistant_tokens_mask": True, "padding": True, "return_tensors": "pt", "chat_template": marked}
    inputs = tokenizer.apply_chat_template([row["messages"] for row in rows], **options)
    labels = inputs["input_ids"].masked_fill(inputs.pop("assistant_masks") == 0, -100)
    loss = model(**inputs, labels=labels).loss
    loss.backward()

    assert distance(first_gradient(make_worker(tiny, *settings), samples), gradient_of(model)) < 1e-5
    metrics = make_worker(tiny, *settings).update(samples, 0.0, 0)
    assert metrics["train/imitation_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert (metrics["train/imitated_tokens"], metrics["train/tokens"]) == ((labels >= 0).sum(), 0)


@pytest.mark.parametrize("loss", ["clip", "gspo", "tests.learner.test_imitation:policy_gradient"])
@pytest.mark.parametrize("budget", [4096, 1])
def test_imitation_is_added_to_the_policy_loss_and_leaves_its_mean_alone(tiny, loss, budget):
    model = load_model(tiny)
    played, shown = mixed_batch(model)
    reference_backward(model, played)
    cross_entropy(model, shown).backward()
    worker = make_worker(tiny, UNCLIPPED, f"algorithm.loss={loss}", f"learner.token_budget={budget}")
    assert distance(first_gradient(worker, played + shown), gradient_of(model)) < 1e-5


def test_a_reused_batch_has_the_gradient_that_it_had_when_fresh(tiny):
    batch = make_batch(load_model(tiny), still=(0, 2))
    reused = [replace(sample, stale=True, reused=True) for sample in batch]
    fresh, again = (first_gradient(make_worker(tiny, UNCLIPPED), samples) for samples in (batch, reused))
    assert distance(again, fresh) < 1e-4


def test_imitated_tokens_hide_no_disagreement(tiny):
    played, shown = mixed_batch(load_model(tiny))
    wrong = [replace(sample, logprobs=tuple(value - 0.1 for value in sample.logprobs)) for sample in played]
    with pytest.raises(Disagreement):
        make_worker(tiny).update(wrong + shown, 0.0, 0)


def test_the_expected_gradient_of_distillation_is_that_of_the_exact_reverse_kl(tiny, tmp_path):
    """Every token is taken once, with its advantage weighed by the chance that it is sampled."""
    model, teacher, context = load_model(tiny), make_model(tmp_path, seed=1, num_hidden_layers=3), (5, 6, 7)
    ours = reference_logits(model, context, (0,))[0].log_softmax(-1)
    theirs = reference_logits(load_model(teacher), context, (0,))[0].log_softmax(-1).detach()
    (0.5 * torch.nn.functional.kl_div(theirs, ours, log_target=True, reduction="sum")).backward()

    worker = make_worker(tiny, UNCLIPPED, f"teacher.path={teacher}", "algorithm.name=distill")
    samples = [Sample(context, (token,), (value,), 1.0, 0.0, 0, token) for token, value in enumerate(ours.tolist())]
    read = [replace(sample, reading=reading) for sample, reading in zip(samples, worker.forward(samples), strict=True)]
    weighed = [
        replace(sample, advantage=(sample.advantage[0] * chance * len(samples),))
        for sample, chance in zip(with_teacher(read, 0.5), ours.exp().tolist(), strict=True)
    ]
    assert distance(first_gradient(worker, weighed), gradient_of(model)) < 1e-4
    assert teacher_metrics(read)["train/teacher_kl"] == pytest.approx((ours - theirs).mean().item(), abs=1e-5)


def test_a_teacher_beside_a_reward_has_no_adapter_and_adds_to_each_advantage(tiny, tmp_path):
    teacher, batch = make_model(tmp_path, seed=1), make_batch(load_model(tiny))
    readings = make_worker(tiny, f"teacher.path={teacher}", "model.lora_rank=2").forward(batch)
    taught = with_teacher([replace(one, reading=reading) for one, reading in zip(batch, readings, strict=True)], 2.0)
    model = load_model(teacher)
    for sample, found in zip(batch, taught, strict=True):
        theirs = reference_logprobs(model, sample.context, sample.sampled, sample.temperature)
        expected = sample.advantage + 2 * (theirs - torch.tensor(sample.logprobs))
        assert found.advantage == pytest.approx(expected.tolist(), abs=1e-4)


def test_pictures_are_imitated_and_shown_to_the_teacher(tmp_path):
    student = make_vision_model(tmp_path / "student", "idefics3")
    teacher = make_vision_model(tmp_path / "teacher", "idefics3", num_hidden_layers=3)
    model, other = load_eager(student), load_eager(teacher)
    batch, worker = make_vision_batch(model), make_worker(student, UNCLIPPED, f"teacher.path={teacher}")
    for sample, reading in zip(batch, worker.forward(batch), strict=True):
        expected = reference_logprobs(other, sample.context, sample.sampled, 1.0, sample.images)
        assert reading.teacher == pytest.approx(expected.tolist(), abs=1e-4)
    shown = imitated([(batch, 1.0)])
    cross_entropy(model, shown).backward()
    assert distance(first_gradient(worker, shown), gradient_of(model)) < 1e-4


def test_a_teacher_that_cannot_read_the_policys_tokens_is_refused_with_advice(tiny, tmp_path, monkeypatch):
    def start(teacher):
        run_preflight(load_config([], [f"model.path={tiny}", f"teacher.path={teacher}"]), True)

    monkeypatch.setattr("tests.support.models._CORPUS", ["Quite other words"])
    with pytest.raises(InputError, match=r"teacher\.path: .* another tokenizer .* same family; or .* data\.demos"):
        start(make_model(tmp_path / "other"))
    (tmp_path / "run.json").touch()
    with pytest.raises(InputError, match="rollmesh export"):
        start(tmp_path)
