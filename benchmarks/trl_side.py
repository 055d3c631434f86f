"""TRL's part of step_vs_trl.py. With the arguments SIDE SHAPE STEPS FOLDER, it writes FOLDER/metrics.jsonl."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from benchmarks.workload import MODEL, SAMPLES, SHAPES, Shape, look, reward, tool_template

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
        self._metrics, self.sampled = metrics, 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began, self.sampled = time.monotonic(), 0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        with self._metrics.open("a") as file:
            print(json.dumps({"time/step": time.monotonic() - self._began, "train/tokens": self.sampled}), file=file)


class Counting(GRPOTrainer):
    clock: Clock

    def _generate_single_turn(self, *arguments: Any, **options: Any) -> Any:
        replies, *rest = super()._generate_single_turn(*arguments, **options)
        self.clock.sampled += sum(map(len, replies))
        return replies, *rest


def score(completions: list[Any], **_: Any) -> list[float]:
    return [reward(completion[-1]["content"]) for completion in completions]


def as_call(tokenizer: Any, ids: list[int], **_: Any) -> dict[str, Any]:
    """In place of TRL's parser, since so small a model would end its episodes at once."""
    text = tokenizer.decode(ids)
    call = {"type": "function", "function": {"name": "look", "arguments": {"query": text}}}
    return {"role": "assistant", "content": text, "tool_calls": [call]}


def train(vllm: bool, shape: Shape, steps: int, folder: Path) -> None:
    length = shape.new_tokens
    exactly = {"min_new_tokens": length, "max_new_tokens": length}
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
        gradient_accumulation_steps=shape.prompts,
        max_completion_length=length if shape.turns == 1 else 1024,  # it bounds all turns, with the tool's results
        max_tool_calling_iterations=shape.turns - 1,
        generation_kwargs={"ignore_eos": True, "stop_token_ids": [], "max_tokens": length} if vllm else exactly,
        use_vllm=vllm,
        vllm_max_model_length=1024,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
    )
    options: dict[str, Any] = {}
    if shape.turns > 1:
        tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        tokenizer.chat_template = tool_template().read_text()
        options = {"tools": [look], "processing_class": tokenizer}
        grpo_trainer.parse_response = as_call
    rows = [{"prompt": [{"role": "user", "content": shape.prompt(seed)}]} for seed in range(steps * shape.prompts)]
    clock = Clock(folder / "metrics.jsonl")
    trainer = Counting(MODEL, score, config, Dataset.from_list(rows), callbacks=[clock], **options)
    trainer.clock = clock
    trainer.train()


def main(side: str, shape: Shape, steps: int, folder: Path) -> None:
    folder.mkdir()
    if side == "trl-vllm":
        os.environ.update(_VLLM)
    train(side == "trl-vllm", shape, 1 + steps, folder)


if __name__ == "__main__":
    main(sys.argv[1], SHAPES[sys.argv[2]], int(sys.argv[3]), Path(sys.argv[4]))
