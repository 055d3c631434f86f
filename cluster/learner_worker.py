"""What runs in each Ray Train worker: join the process group, then carry out the driver's commands."""

import itertools
import logging
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.exceptions import RayActorError
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import get_device

from rollmesh.actors.common import log_to, this_node
from rollmesh.actors.learner_link import WorkerStarted
from rollmesh.actors.weight_store import StoredWeights
from rollmesh.config import Config
from rollmesh.errors import InputError, RunError
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models.device import pick_device
from rollmesh.models.info import ModelInfo
from rollmesh.models.weights import Chunk
from rollmesh.utils import tracing
from rollmesh.utils.redaction import describe

log = logging.getLogger(__name__)


def serve_commands(config: Config, model: ModelInfo, threads: int, link: Any, logs: str) -> None:
    """Ends when the driver removes the link, or dies."""
    rank = ray.train.get_context().get_world_rank()
    log_to(logs, f"learner-{rank}")
    torch.set_num_threads(threads)
    if config.engine.deterministic:  # else the threads of a backward pass add to one gradient in any order
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    commands = _Commands(rank)
    command = "start", config, model
    try:
        for number in itertools.count():
            with tracing.span(command[0]):
                reply = commands.carry_out(*command)
            command = ray.get(link.exchange.remote(rank, number, reply, tracing.drain()))
    except RayActorError:
        return


class _Commands:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._chunks: Iterator[Chunk] = iter(())

    def carry_out(self, name: str, *args: Any) -> Any:
        """The result, or an exception to raise in the driver."""
        try:
            return getattr(self, name)(*args)
        except (InputError, RunError) as error:
            if error.__cause__:  # such as an exception in a user's loss; only the message reaches the driver
                log.exception("%s failed", name)
            return error
        except torch.OutOfMemoryError:
            log.exception("out of memory")
            return RunError(
                "the Learner ran out of GPU memory; lower learner.token_budget, set "
                "learner.gradient_checkpointing=true, add learner.workers, or train with LoRA (model.lora_rank)"
            )
        except Exception as error:
            log.exception("%s failed", name)
            return RunError(f"Learner worker {self._rank} failed in {name}: {describe(error).splitlines()[0]}")

    def start(self, config: Config, model: ModelInfo) -> WorkerStarted:
        gpus = ray.get_gpu_ids()
        device = pick_device(get_device().index if gpus else None)
        _join_process_group(device, config.faults.learner_timeout)
        self._worker = LearnerWorker(model, config, device)
        return WorkerStarted(self._worker.describe(), this_node(), str(gpus[0]) if gpus else "")

    def read(self, samples: Any) -> Any:
        readings = self._worker.read(ray.get(samples))
        return readings if self._rank == 0 else None

    def update(self, samples: Any, lr: float, seed: int, critic_only: bool) -> Any:
        return self._worker.update(ray.get(samples), lr, seed, critic_only)

    def publish(self, weights: StoredWeights, version: int) -> None:
        chunks = self._worker.weights()
        if self._rank == 0:
            weights.publish(version, chunks)
        for _ in chunks:  # gathering a tensor takes every worker
            pass

    def restore(self, chunk: Any) -> None:
        self._worker.restore(ray.get(chunk))

    def open_state(self, part: str) -> None:
        self._chunks = self._worker.state(part)

    def next_state(self) -> Any:
        chunk = next(self._chunks, None)
        return [ray.put(chunk)] if chunk and self._rank == 0 else None

    def offload(self, away: bool) -> None:
        self._worker.offload(away)


def _join_process_group(device: torch.device, timeout: float) -> None:
    """As Ray Train would, but by the device that is really there, and listening on this node's address alone."""
    context = ray.train.get_context()
    rank, size, host = context.get_world_rank(), context.get_world_size(), ray.util.get_node_ip_address()
    if host == "127.0.0.1":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    limit = timedelta(seconds=timeout)
    if rank == 0:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        host, port = broadcast_from_rank_zero((host, listener.getsockname()[1]))
        store = dist.TCPStore(host, port, size, True, limit, master_listen_fd=listener.detach())
    else:
        host, port = broadcast_from_rank_zero(None)
        store = dist.TCPStore(host, port, size, False, limit)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
