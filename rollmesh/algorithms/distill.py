"""On-policy distillation: a token's advantage is how much likelier the teacher finds it than the policy did."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rollmesh.types import Group, Metrics, Sample


def compute_advantages(groups: Sequence[Group]) -> list[list[float]]:
    """Rewards count for nothing."""
    return [[0.0] * len(group.episodes) for group in groups]


def with_teacher(samples: Sequence[Sample], coef: float) -> list[Sample]:
    """Added after any normalising. Samples that no teacher has read stay as they are."""
    return [
        replace(one, advantage=tuple((coef * _log_ratios(one) + one.advantage).tolist()))
        if one.reading.teacher
        else one
        for one in samples
    ]


def teacher_metrics(samples: Sequence[Sample]) -> Metrics:
    """The mean estimates the KL divergence of the policy from the teacher, for each token."""
    ratios = [_log_ratios(sample) for sample in samples if sample.reading.teacher]
    return {"train/teacher_kl": -float(np.concatenate(ratios).mean())} if ratios else {}


def _log_ratios(sample: Sample) -> np.ndarray:
    return np.subtract(sample.reading.teacher, sample.logprobs)
