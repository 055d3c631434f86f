"""TRL's part of step_vs_trl.py. With the arguments SIDE STEPS FOLDER, it writes FOLDER/metrics.jsonl."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workload import MODEL, NEW_TOKENS, PROMPTS, SAMPLES, prompt, reward

# What rollmesh's engine sets, so that this vLLM also uses both cores and stays on loopback.
_VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "TORCH_COMPILE_DISABLE": "1",
}


class Clock(TrainerCallback):
    def __init__(self, metrics: Path) -> None:
        self._metrics, self._sampled = metrics, 0

    def score(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        self._sampled = sum(map(len, completion_ids))
        return [reward(completion[0]["content"]) for completion in completions]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        with self._metrics.open("a") as file:
            print(json.dumps({"time/step": time.monotonic() - self._began, "train/tokens": self._sampled}), file=file)


def train(vllm: bool, steps: int, groups: int, folder: Path) -> None:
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
        gradient_accumulation_steps=groups,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"ignore_eos": True, "stop_token_ids": []} if vllm else {"min_new_tokens": NEW_TOKENS},
        use_vllm=vllm,
        vllm_max_model_length=512,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
    )
    rows = [{"prompt": [{"role": "user", "content": prompt(seed)}]} for seed in range(steps * groups)]
    clock = Clock(folder / "metrics.jsonl")
    GRPOTrainer(MODEL, clock.score, config, Dataset.from_list(rows), callbacks=[clock]).train()


def main(side: str, steps: int, folder: Path) -> None:
    folder.mkdir()
    if side == "trl-vllm":
        os.environ.update(_VLLM)
        train(True, 1 + steps, PROMPTS, folder)
    else:
        train(False, 1, 1, folder)  # TRL takes a group at a time, so one is enough to warm it up
        train(False, steps, PROMPTS, folder)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
