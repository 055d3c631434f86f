"""TRL's part of step_vs_trl.py: `python trl_side.py STEPS FOLDER` writes FOLDER/steps.json."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workload import MODEL, NEW_TOKENS, PROMPTS, SAMPLES, prompt, reward


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.monotonic() - self._began)


def main(steps: int, folder: Path) -> None:
    sampled: list[int] = []

    def score(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        sampled.append(sum(map(len, completion_ids)))
        return [reward(completion[0]["content"]) for completion in completions]

    config = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        beta=0.0,
        learning_rate=2e-5,
        num_generations=SAMPLES,
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=PROMPTS,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        max_steps=steps,
        save_strategy="no",
        report_to="none",
    )
    rows = [{"prompt": [{"role": "user", "content": prompt(seed)}]} for seed in range(steps * PROMPTS)]
    clock = Clock()
    trainer = GRPOTrainer(MODEL, score, config, Dataset.from_list(rows), callbacks=[clock])
    trainer.train()
    (folder / "steps.json").write_text(json.dumps({"seconds": clock.seconds, "sampled": sampled}))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
