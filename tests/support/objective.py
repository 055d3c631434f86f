"""Every loss at once, written out plainly in float64, for a worker's gradient to be compared with."""

import random
from collections import Counter
from dataclasses import replace

import torch

from rollmesh.learner.microbatches import split_minibatches
from rollmesh.types import ForwardResult
from tests.support.learning import make_batch, make_worker, tensors
from tests.support.models import load_model, reference_logits

EVERYTHING = [
    "algorithm={name: ppo, entropy_coef: 0.05, loss_mean: sequence, importance_cap: 2}",
    "kl.coef=0.3",
    "critic.coef=0.7",
    "rollout.max_staleness=1",
    "optim.grad_clip=0",
]


class Plain:
    """The models of a run with these settings, at weights that have moved: no adapter or head is still zero."""

    def __init__(self, folder, settings):
        self.folder, self.settings = folder, settings
        worker = make_worker(folder, *settings, "learner={backend: fsdp}")
        self.config, self.start = worker.config, {}
        torch.manual_seed(1)
        for part in ("model", "critic"):
            own = tensors(worker.state(part))
            self.start[part] = {name: value + 0.03 * torch.randn_like(value) for name, value in own.items()}
        named = {**self.start["model"], **self.start["critic"]}
        self.leaves = {name: value.double().requires_grad_() for name, value in named.items()}
        self.base = load_model(folder).double()

    def chunks(self):
        return [{name: value.numpy() for name, value in own.items()} for own in self.start.values() if own]

    def batch(self, **shape):
        """Uneven episodes, of which every second is stale, with an advantage and a target for each token."""
        draw, samples = random.Random(1), []
        for one in make_batch(self.base, **shape):
            with torch.no_grad():
                logprobs = self._policy(one, self._weights(""))[0].log_prob(torch.tensor(one.sampled))
            stale = one.episode % 2 == 1
            behaviour = tuple(value + stale * draw.uniform(-1, 1) for value in logprobs.tolist())
            advantage, returns = (tuple(draw.uniform(-1, 1) for _ in one.sampled) for _ in range(2))
            samples.append(replace(one, logprobs=behaviour, advantage=advantage, returns=returns, stale=stale))
        return [replace(one, reading=self.reading(one)) for one in samples]

    @torch.no_grad()
    def reading(self, sample):
        reference = self._policy(sample, {})[0].log_prob(torch.tensor(sample.sampled))
        return ForwardResult(tuple(self._values(sample).tolist()), tuple(reference.tolist()))

    def gradient(self, samples):
        lengths, total = Counter(), 0
        for one in samples:
            lengths[one.group, one.episode] += len(one.sampled)
        for one in samples:
            policy, _ = self._policy(one, self._weights(""))
            logprobs = policy.log_prob(torch.tensor(one.sampled))
            weight = (logprobs.detach() - torch.tensor(one.logprobs)).exp() if one.stale else torch.tensor(1.0)
            gap = torch.tensor(one.reading.reference) - logprobs
            loss = -weight * (weight <= 2) * torch.tensor(one.advantage) * logprobs - 0.05 * policy.entropy()
            loss += 0.3 * (gap.exp() - gap - 1).clamp(max=10)
            share = 0.7 if self.config.critic.kind == "head" else 1
            loss += share * (self._values(one) - torch.tensor(one.returns)) ** 2 / 2
            total += loss.sum() / lengths[one.group, one.episode] / len(lengths)
        return dict(zip(self.leaves, torch.autograd.grad(total, list(self.leaves.values())), strict=True))

    def _values(self, sample):
        _, hidden = self._policy(sample, self._weights("" if self.config.critic.kind == "head" else "critic."))
        return hidden @ self.leaves["critic.value_head.weight"][0] + self.leaves["critic.value_head.bias"]

    def _weights(self, prefix):
        """Under LoRA, each adapted layer's weight is its base plus twice B times A."""
        own = {name.removeprefix(prefix): v for name, v in self.leaves.items() if name.startswith(f"{prefix}model.")}
        if not self.config.model.lora_rank:
            return own | ({"lm_head.weight": self.leaves["lm_head.weight"]} if "lm_head.weight" in self.leaves else {})
        a, b = ".lora_A.default.weight", ".lora_B.default.weight"
        layers = [name.removesuffix(a) for name in own if name.endswith(a)]
        return {
            f"{one}.weight": self.base.get_submodule(one).weight + 2 * own[one + b] @ own[one + a] for one in layers
        }

    def _policy(self, sample, weights):
        ids, last = torch.tensor([sample.context + sample.sampled[:-1]]), slice(-len(sample.sampled), None)
        output = torch.func.functional_call(self.base, weights, (ids,), {"output_hidden_states": True})
        policy = torch.distributions.Categorical(logits=output.logits[0, last] / sample.temperature)
        return policy, output.hidden_states[-1][0, last]


def read_and_differentiate(folder, settings, chunks, samples):
    """What a worker reads in the samples, and its unclipped gradient, which Adam's first moment holds a tenth of."""
    worker = make_worker(folder, *settings)
    for chunk in chunks:
        worker.restore(chunk)
    readings = worker.read([replace(one, reading=ForwardResult()) for one in samples])
    worker.update(samples, lr=0.0, seed=0)
    state = tensors([*worker.state("optimizer"), *worker.state("critic")])
    return readings, {name.removesuffix("/exp_avg"): v * 10 for name, v in state.items() if name.endswith("/exp_avg")}


def flat(readings):
    return [value for one in readings for value in (*one.values, *one.reference)]


def entangled(logprobs, old_logprobs, ref_logprobs, advantages, entropy, episode):
    """A user's loss in which each token depends on its episode and on the whole mini-batch, whatever its advantage."""
    advantages -= advantages.mean()
    same = (episode[:, None] == episode).to(logprobs.dtype)
    ratio = (same @ (logprobs - old_logprobs) / same.sum(1)).exp()
    spread = (logprobs - logprobs.mean()).square()
    return -ratio * advantages / (advantages.std() + 1) + spread / 10 - entropy / 3 + (logprobs - ref_logprobs) ** 2


def constant(logprobs):
    return torch.ones(len(logprobs))


def noisy(logprobs, advantages):
    return -logprobs * advantages * torch.rand_like(logprobs)


def _surrogate(ratio, advantage):
    plain = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.98, 1.03))
    return torch.where(advantage < 0, torch.minimum(plain, -1.05 * advantage), plain)


def _clip(episodes):
    return sum(_surrogate((new - old).exp(), advantage).sum() for new, old, advantage, _ in episodes) / len(episodes)


def _gspo(episodes):
    """As in the paper: one ratio and one term for each episode."""
    terms = [_surrogate((new - old).mean().exp(), advantage[0]) for new, old, advantage, _ in episodes]
    return sum(terms) / len(episodes)


def _cispo(episodes):
    terms = [-(new - old).exp().clamp(max=1.03).detach() * advantage * new for new, old, advantage, _ in episodes]
    return torch.cat(terms).sum() / (len(episodes) * 7)


def _entangled(episodes):
    new, old, advantage, entropy = map(torch.cat, zip(*episodes, strict=True))
    owner = torch.cat([torch.full((len(columns[0]),), number) for number, columns in enumerate(episodes)])
    return entangled(new, old, old, advantage, entropy, owner).mean()


CLIPS = "clip_low: 0.02, clip_high: 0.03, dual_clip: 1.05"
LOSSES = {
    "clip": (f"algorithm={{{CLIPS}, loss_mean: sequence_sum}}", _clip),
    "gspo": (f"algorithm={{loss: gspo, {CLIPS}, loss_mean: sequence}}", _gspo),
    "cispo": ("algorithm={loss: cispo, clip_low: 10, clip_high: 0.03, loss_mean: constant, loss_scale: 7}", _cispo),
    "a user's": ("algorithm.loss=tests.support.objective:entangled", _entangled),
}
"""Each loss's setting, and the same loss written out over a mini-batch's episodes."""


def moves_of_worker(folder, batch, settings):
    """How four optimizer steps on the batch move each weight, and their metrics."""
    steps = "algorithm={epochs: 2, minibatches: 2}", "optim={grad_clip: 0, eps: 1e-2}"
    worker = make_worker(folder, *steps, *settings)
    start = tensors(worker.state("model"))
    batch = [replace(one, reading=reading) for one, reading in zip(batch, worker.read(batch), strict=True)]
    metrics = worker.update(batch, lr=3e-3, seed=7)
    return {name: value - start[name] for name, value in tensors(worker.state("model")).items()}, metrics


def moves_in_float64(folder, batch, objective):
    """The same steps on a stock model with one call in each forward pass, and their mean loss."""
    model = load_model(folder).double()
    start = {name: value.detach().clone() for name, value in model.named_parameters()}
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-2, weight_decay=0), []
    for minibatch in split_minibatches(batch, 2, seed=7) * 2:
        calls = {}
        for one in minibatch:
            logits = reference_logits(model, one.context, one.sampled) / one.temperature
            policy = torch.distributions.Categorical(logits=logits)
            new, old = policy.log_prob(torch.tensor(one.sampled)), torch.tensor(one.logprobs).double()
            columns = new, old, torch.full_like(old, one.advantage), policy.entropy()
            calls.setdefault((one.group, one.episode), []).append(columns)
        loss = objective([tuple(map(torch.cat, zip(*own, strict=True))) for own in calls.values()])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {name: value.detach() - start[name] for name, value in model.named_parameters()}, sum(losses) / 4
