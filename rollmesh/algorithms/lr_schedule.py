"""The learning rate, as a pure function of the step."""

import math

from rollmesh.config.schema import OptimConfig


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """For a step counted from 1. The decay would reach its floor just after the last step, so none is wasted."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = min(1.0, (step - 1 - config.warmup_steps) / max(1, steps - config.warmup_steps))
    left = {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.decay]
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)
