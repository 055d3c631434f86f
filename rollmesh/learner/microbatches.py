"""Lays a batch out as forward passes, and scores the sampled tokens of one pass."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from rollmesh.learner.chunked_logits import ToLogits
from rollmesh.learner.scores import logprobs_and_entropy
from rollmesh.models.prefix_tree import Tree, deal, pack
from rollmesh.types import Sample

SLICE = {"cpu": 256, "cuda": 1024}
DEFAULT_BUDGET = {"cpu": 768, "cuda": 8192}


@dataclass
class MicroBatch:
    """A tree, and the loss terms that hang on it.

    A slot is a node at a temperature: one distribution, however many calls sampled from it. A term is one sampled
    token of one call; terms are in the order of their slots. A term's place counts the tokens of all the samples that
    were planned together. `old_logprobs` are the terms' log-probs before the batch's first optimizer step.
    """

    tree: Tree
    slot_nodes: torch.Tensor
    slot_temperatures: torch.Tensor
    term_slots: torch.Tensor
    term_tokens: torch.Tensor
    term_places: torch.Tensor
    old_logprobs: torch.Tensor | None = field(default=None, init=False)

    @classmethod
    def idle(cls, device: torch.device) -> "MicroBatch":
        """One token and no terms: it takes part in the collectives and adds nothing to the gradient."""
        indices = torch.zeros(1, dtype=torch.long, device=device)
        return cls(Tree.of_one(), indices, torch.ones(1, device=device), indices[:0], indices[:0], indices[:0])

    def through(self, network: Callable[..., Any], entropy_grad: bool = False) -> tuple[torch.Tensor, ...]:
        """Each term's log-prob, and the entropy of the distribution that it was drawn from; then each slot's value."""
        # The scorer is a function because FSDP would round any tensor that it finds, such as the temperatures.
        return network(self.tree, self.slot_nodes, partial(self._score, entropy_grad))

    def _score(self, entropy_grad: bool, rows: torch.Tensor, to_logits: ToLogits) -> tuple[torch.Tensor, ...]:
        """Logits are made a slice at a time, and again in the backward pass."""
        size = SLICE[rows.device.type]

        def score(number: int, part: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            own = self.term_slots // size == number
            slots, temperatures = self.term_slots[own] % size, self.slot_temperatures.split(size)[number]
            logprobs, entropy = logprobs_and_entropy(to_logits(part), temperatures, slots, self.term_tokens[own])
            return logprobs, entropy[slots] if entropy_grad else entropy[slots].detach()

        run = partial(checkpoint, score, use_reentrant=False) if len(rows) > size else score
        return tuple(map(torch.cat, zip(*itertools.starmap(run, enumerate(rows.split(size))), strict=True)))


def split_minibatches(samples: Sequence[Sample], count: int, seed: int) -> list[list[Sample]]:
    """Up to `count` parts with equally many episodes. Groups are shuffled whole, to keep their shared prefixes."""
    groups = sorted({sample.group for sample in samples})
    random.Random(seed).shuffle(groups)
    place = {group: index for index, group in enumerate(groups)}
    episodes = sorted({(place[sample.group], sample.episode) for sample in samples})
    part_of = {episode: index * count // len(episodes) for index, episode in enumerate(episodes)}
    parts: list[list[Sample]] = [[] for _ in range(count)]
    for sample in samples:
        parts[part_of[place[sample.group], sample.episode]].append(sample)
    return [part for part in parts if part]


def plan_passes(
    samples: Sequence[Sample], budget: int, branching: bool, rank: int, workers: int, device: torch.device
) -> list[MicroBatch]:
    """This worker's passes. All workers get equally many, at least one, since each is a collective operation."""
    sequences = [sample.inputs for sample in samples]
    trees = pack(sequences, budget, branching)
    if len(trees) < workers:
        trees = pack(sequences, -(-sum(map(len, trees)) // workers), branching)
    hands = deal(trees, workers)
    starts = [0, *itertools.accumulate(len(sample.sampled) for sample in samples)]
    passes = [_pass(tree, samples, starts, device) for tree in hands[rank]]
    return passes + [MicroBatch.idle(device) for _ in range(len(passes), max(1, len(hands[0])))]


def _pass(tree: Tree, samples: Sequence[Sample], starts: Sequence[int], device: torch.device) -> MicroBatch:
    slots: dict[tuple[int, float], int] = {}
    terms = []
    for index, path in tree.paths.items():
        sample = samples[index]
        reply = path[len(sample.context) - 1 :].tolist()
        nodes = [reply[place] for place in sample.places]
        for place, (node, token) in enumerate(zip(nodes, sample.sampled, strict=True), starts[index]):
            terms.append((slots.setdefault((node, sample.temperature), len(slots)), token, place))
    columns = [*zip(*slots, strict=True), *zip(*sorted(terms), strict=True)]
    types = torch.long, torch.float32, torch.long, torch.long, torch.long
    return MicroBatch(tree, *(torch.tensor(c, dtype=t, device=device) for c, t in zip(columns, types, strict=True)))
