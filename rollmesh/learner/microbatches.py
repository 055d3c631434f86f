"""Lays a batch out as forward passes, and scores the sampled tokens of one pass."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from rollmesh.learner.chunked_logits import ToLogits
from rollmesh.learner.rounds import lay_out
from rollmesh.learner.scores import logprobs_and_entropy
from rollmesh.learner.trunk import Trunk
from rollmesh.models.prefix_tree import Tree
from rollmesh.models.rows import Rows
from rollmesh.types import Sample

SLICE = {"cpu": 768, "cuda": 1024}
DEFAULT_BUDGET = {"cpu": 768, "cuda": 8192}


@dataclass
class MicroBatch:
    """A tree, and the loss terms that hang on it.

    A slot is a node at a temperature: one distribution, however many calls sampled from it. A term is one sampled
    token of one call; terms are in the order of their slots. A term's place counts the tokens of all the samples that
    were planned together. `old_logprobs` are the terms' log-probs before the batch's first optimizer step.
    The passes of a `trunk` must run in the order of their `number`s.
    """

    tree: Tree
    slot_nodes: torch.Tensor
    slot_temperatures: torch.Tensor
    term_slots: torch.Tensor
    term_tokens: torch.Tensor
    term_places: torch.Tensor
    trunk: Trunk | None = field(default=None, kw_only=True)
    number: int = field(default=0, kw_only=True)
    old_logprobs: torch.Tensor | None = field(default=None, init=False)

    @classmethod
    def idle(cls, device: torch.device) -> "MicroBatch":
        """One token and no terms: it takes part in the collectives and adds nothing to the gradient."""
        indices = torch.zeros(1, dtype=torch.long, device=device)
        return cls(Tree.of_one(), indices, torch.ones(1, device=device), indices[:0], indices[:0], indices[:0])

    def through(self, network: Callable[..., Any], entropy_grad: bool = False) -> tuple[torch.Tensor, ...]:
        """Each term's log-prob, and the entropy of the distribution that it was drawn from; then each slot's value."""
        sharing = self.trunk.sharing(self.number, self.tree.cached) if self.trunk else None
        # The scorer is a function because FSDP would round any tensor that it finds, such as the temperatures.
        return network(self.tree, self.slot_nodes, partial(self._score, entropy_grad), *filter(None, [sharing]))

    def backward(self, loss: torch.Tensor, backward: Callable[[torch.Tensor], None]) -> None:
        if self.trunk:
            self.trunk.backward(self.number, loss, backward)
        else:
            backward(loss)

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
    samples: Sequence[Sample],
    budget: int,
    branching: bool,
    rank: int,
    workers: int,
    device: torch.device,
    trunks: bool = False,
) -> list[MicroBatch]:
    """This worker's passes. All workers get equally many, at least one, since each is a collective operation."""
    starts = [0, *itertools.accumulate(len(sample.sampled) for sample in samples)]

    def inputs(index: int) -> np.ndarray:
        return np.concatenate([np.asarray(samples[index].context), np.array(samples[index].reply_inputs, np.int64)])

    passes = []
    for together in lay_out(Rows.of(map(inputs, range(len(samples)))), budget, workers, branching, trunks):
        own = [_pass(Tree.of(rows, inputs), samples, starts, device) for rows in together[rank]]
        own += [MicroBatch.idle(device) for _ in range(len(own), max(1, *map(len, together)))]
        if len(own) > 1:
            trunk = Trunk(len(own) - 1, shares=len(together[rank]) > 1)
            own = [replace(one, trunk=trunk, number=number) for number, one in enumerate(own)]
        passes += own
    return passes


def _pass(tree: Tree, samples: Sequence[Sample], starts: Sequence[int], device: torch.device) -> MicroBatch:
    """A call may have terms both on a trunk and on a branch. Each pass takes those on the nodes that it computes."""
    slots: dict[tuple[int, float], int] = {}
    terms = []
    for index, path in tree.paths.items():
        sample = samples[index]
        reply = (path[len(sample.context) - 1 :] - tree.cached).tolist()
        for term, (place, token) in enumerate(zip(sample.places, sample.sampled, strict=True), starts[index]):
            if place < len(reply) and reply[place] >= 0:
                terms.append((slots.setdefault((reply[place], sample.temperature), len(slots)), token, term))
    if not terms:
        return replace(MicroBatch.idle(device), tree=tree)
    columns = [*zip(*slots, strict=True), *zip(*sorted(terms), strict=True)]
    types = torch.long, torch.float32, torch.long, torch.long, torch.long
    return MicroBatch(tree, *(torch.tensor(c, dtype=t, device=device) for c, t in zip(columns, types, strict=True)))
