"""Random models of published sizes, and the real learner on them."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.sizes import published_config
from rollmesh.config import Config, load_config
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models.device import pick_device
from rollmesh.models.info import inspect_model
from tests.support.models import CHATML, make_tokenizer

T = TypeVar("T")
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 1, "vocab_size": 32768}

# Their samples have made-up log-probs.
_UNCHECKED = "learner.max_logprob_gap={float32: 1e9, bfloat16: 1e9}", "algorithm.importance=stale"


def write_model(folder: Path, name: str, **changes: Any) -> str:
    """In bfloat16, as published, with a small tokenizer."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(), eos_token="<|im_end|>", chat_template=CHATML)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    with pick_device(0):
        config = published_config(name, bos_token_id=0, eos_token_id=1, **changes)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def config_for(folder: str, *settings: str) -> Config:
    return load_config([], [f"model.path={folder}", *_UNCHECKED, *settings])


def start_worker(config: Config) -> LearnerWorker:
    device = pick_device(0)
    if not dist.is_initialized():
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return LearnerWorker(inspect_model(config.model), config, device)


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
