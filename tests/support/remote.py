"""Calls in a child process, for what changes a process for good: vLLM, or a process group."""

import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context

from tests.support.processes import end_family

_held = {}


class Child(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(1, get_context("spawn"))

    def __exit__(self, *_):
        for pid in list(self._processes):
            end_family(pid)
        self.shutdown()

    def hold(self, create, *args):
        """A stand-in for the object that `create(*args)` makes in the child."""
        self.submit(_create, create, args).result()
        return _StandIn(self)


class _StandIn:
    def __init__(self, child):
        self._child = child

    def __getattr__(self, method):
        return lambda *args: self._child.submit(_call, method, args).result()


def _create(create, args):
    _held["object"] = create(*args)


def _call(method, args):
    return getattr(_held["object"], method)(*args)


def join_group(store, rank, workers=2):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    limit = timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", f"file://{store}", limit, world_size=workers, rank=rank)
