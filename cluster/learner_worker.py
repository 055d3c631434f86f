"""What runs in each Ray Train worker: join the process group, then carry out the driver's commands."""

import itertools
import logging
import os
import re
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from ray.exceptions import RayActorError, RayError
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import get_device

from rollmesh.actors.common import log_to, this_node
from rollmesh.actors.learner_link import Command, Done, WorkerStarted
from rollmesh.config import Config
from rollmesh.errors import InputError, LearnerLost, RunError
from rollmesh.learner.budget import out_of_memory
from rollmesh.learner.settings import LearnerSettings
from rollmesh.learner.worker import LearnerWorker
from rollmesh.models.device import pick_device
from rollmesh.models.info import ModelInfo
from rollmesh.utils import tracing
from rollmesh.utils.redaction import describe

log = logging.getLogger(__name__)

# torch has no class for these: a peer that has gone, or a card that has failed.
_LOST = re.compile(r"gloo|NCCL|CUDA error|Connection (closed|reset)")


def serve_commands(config: LearnerSettings | Config, model: ModelInfo, threads: int, link: Any, logs: str) -> None:
    """Ends when the driver removes the link, or dies."""
    rank = ray.train.get_context().get_world_rank()
    log_to(logs, f"learner-{rank}")
    torch.set_num_threads(threads)
    if config.engine.deterministic:  # else the threads of a backward pass add to one gradient in any order
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    gpus = ray.get_gpu_ids()
    worker = reply = _attempt(rank, "start", partial(_start, config, model))
    if isinstance(worker, LearnerWorker):
        reply = WorkerStarted(worker.describe(), this_node(), str(gpus[0]) if gpus else "")
    try:
        for number in itertools.count():
            command = ray.get(link.exchange.remote(rank, number, reply, tracing.drain()))
            reply = _attempt(rank, command.label, partial(_carry_out, command, worker, rank))
    except RayActorError:
        return


def _start(config: LearnerSettings | Config, model: ModelInfo) -> LearnerWorker:
    device = pick_device(get_device().index if ray.get_gpu_ids() else None)
    _join_process_group(device, config.faults.learner_timeout)
    return LearnerWorker(model, config, device)


def _carry_out(command: Command, worker: LearnerWorker, rank: int) -> Done:
    result = ray.get(command.work)(worker)
    return Done(ray.put(result) if rank == 0 else None)


def _attempt(rank: int, label: str, action: Callable[[], Any]) -> Any:
    """The result, or an exception to raise in the driver."""
    try:
        with tracing.span(label):
            return action()
    except (InputError, RunError) as error:
        if error.__cause__:  # such as an exception in a user's loss; only the message reaches the driver
            log.exception("%s failed", label)
        return error
    except torch.OutOfMemoryError:
        log.exception("out of memory")
        return out_of_memory(f"in {label}")
    except Exception as error:
        log.exception("%s failed", label)
        lost = isinstance(error, RayError | dist.DistError) or (
            isinstance(error, RuntimeError) and _LOST.search(str(error))
        )
        return (LearnerLost if lost else RunError)(
            f"Learner worker {rank} failed in {label}: {describe(error).splitlines()[0]}"
        )


def _join_process_group(device: torch.device, timeout: float) -> None:
    """As Ray Train would, but by the device that is really there, and listening on this node's address alone."""
    context = ray.train.get_context()
    rank, size, host = context.get_world_rank(), context.get_world_size(), ray.util.get_node_ip_address()
    if host == "127.0.0.1":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Even on GPUs the workers vote over gloo. By itself it takes the host's name, and that may stand for the loopback.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(one.address == host for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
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
