"""Training and evaluation from a script or a notebook. docs/guides/python.md describes them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollmesh.api.arguments import Arguments, Source
from rollmesh.api.identity import check_trained
from rollmesh.api.process import borrowed
from rollmesh.cluster import launch
from rollmesh.config import Config
from rollmesh.errors import InputError
from rollmesh.store.export import export_model
from rollmesh.store.files import read_lines, read_versioned
from rollmesh.store.folder import find_checkpoint
from rollmesh.store.outputs import check_new, deliver, scratch
from rollmesh.store.paths import durable
from rollmesh.utils.console import Console

Function = str | Callable[..., Any]
"""The function itself, or `module:function`."""
Functions = Function | Sequence[Function]


@dataclass(frozen=True)
class Result:
    """`metrics` are the rows of metrics.jsonl, and `summary` is summary.json."""

    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    summary: dict[str, Any]
    config: Config = field(repr=False)

    def export(
        self, out: str | os.PathLike[str], checkpoint: str | int = "last", dtype: str = "float32", adapter: bool = False
    ) -> None:
        """Write a new folder that `from_pretrained` loads. `checkpoint` is "last", "best" or a step.

        With `adapter`, a LoRA adapter is written alone, and not merged.
        """
        if dtype not in ("float32", "bfloat16"):
            raise InputError(f"dtype should be float32 or bfloat16, not {dtype!r}")
        found = find_checkpoint(self.folder, Console().warn, str(checkpoint))
        target = durable(os.fspath(out))
        check_new(target, "folder", folder=True)
        with scratch(target) as made:
            export_model(found, made, dtype, adapter_only=adapter, settings=self.config.model)
            deliver(made, target)


def train(
    config: Source | Sequence[Source] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    dataset: Any = None,
    eval_dataset: Any = None,
    rewards: Functions | None = None,
    tools: Functions | None = None,
    env: Function | Mapping[str, Any] | None = None,
    loss: Function | None = None,
    advantage: Function | None = None,
    callbacks: Functions | None = None,
) -> Result:
    """Train; or, where the same call was cut short before, go on from its last checkpoint.

    `config` is a recipe's name, a path, a nested mapping, a `key=value`, or a list of those. The other arguments are
    merged over it. A data set is a path, a name on the hub, a list of mappings or a `datasets.Dataset`.
    """
    with Arguments(config, model, dataset, eval_dataset, rewards, tools, env, loss, advantage, callbacks) as given:
        resolved = given.for_training()
        with borrowed() as on_logs:
            folder = launch.train(resolved, _console(resolved), on_logs, may_exit=False)
        check_trained(resolved, folder)
        return _result(folder, resolved)


def evaluate(
    config: Source | Sequence[Source] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    dataset: Any = None,
    eval_dataset: Any = None,
    rewards: Functions | None = None,
    tools: Functions | None = None,
    env: Function | Mapping[str, Any] | None = None,
    loss: Function | None = None,
    advantage: Function | None = None,
    callbacks: Functions | None = None,
    checkpoint: str | int = "last",
) -> Result:
    """Evaluate the training run in `run.dir`, on its own config; without one, the model as it is.

    It takes `train`'s arguments, so that one set serves both; `loss`, `advantage` and `callbacks` are for training.
    """
    with Arguments(config, model, dataset, eval_dataset, rewards, tools, env, loss, advantage, callbacks) as given:
        resolved = given.for_evaluation()
        with borrowed() as on_logs:
            folder = launch.evaluate(resolved, _console(resolved), on_logs, str(checkpoint), may_exit=False)
        return _result(folder, resolved)


def _console(config: Config) -> Console:
    return Console(figures="console" in config.run.loggers)


def _result(folder: Path, config: Config) -> Result:
    return Result(folder, read_lines(folder / "metrics.jsonl"), read_versioned(folder / "summary.json"), config)
