"""How long a save keeps training waiting, in a real run of two workers with a random model of 360M parameters.

Run it from the checkout's root, as `python -m benchmarks.saving`. Every second checkpoint goes through the driver, as
all do where the workers cannot see the run folder. Episodes are slow, so that a checkpoint is on disk before the next.
"""

import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.report import RUNS, spread
from rollmesh.cluster.learner_client import LearnerClient
from rollmesh.store.files import read_lines
from tests.support.commands import run

_START_SAVING = LearnerClient.start_saving


def switch(step: int) -> None:
    """A callback, in the driver. The workers write those of odd steps."""
    LearnerClient.start_saving = mock.AsyncMock(return_value=False) if step % 2 else _START_SAVING


def main() -> None:
    from benchmarks.workers import in_new_process, write_model

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        model = in_new_process(write_model, Path(scratch, "model"), "HuggingFaceTB/SmolLM2-360M-Instruct")
        settings = [
            f"model.path={model}",
            "tasks.slow={env: benchmarks.workload:Waits, max_turns: 1, config: {seconds: 20}}",
            "rollout={n: 4, groups: 1, max_tokens: 2}",
            "engine={name: transformers, cache_gib: 0.05}",
            "learner.workers=2",
            "eval.every=0",
            f"run={{dir: {folder}, steps: {2 * RUNS}, save_every: 1, keep: 1, callbacks: [benchmarks.saving:switch]}}",
        ]
        run("rollmesh", "train", *settings, RAY_ADDRESS="local", limit=1800)
        saves = [event["dur"] / 1e6 for event in read_lines(folder / "traces/driver.jsonl") if event["name"] == "save"]
    behind, by_driver = saves[0::2], saves[1::2]
    print(f"behind the training {spread(behind)} s; through the driver {spread(by_driver)} s")
    print(f"the ratio is {spread([one / other for one, other in zip(behind, by_driver, strict=True)])}")


if __name__ == "__main__":
    main()
