"""Lets vLLM's CPU build sleep as its CUDA build does. For a child process, since it changes vLLM for good."""

from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollmesh.engines.vllm import set_variables

POISON = 0xFF  # not a number, in any floating type


class Allocator(TorchDispatchMode):
    """In place of vLLM's for CUDA. It notes each tensor that is made in a pool, and poisons what a sleep discards."""

    def __init__(self):
        super().__init__()
        self.events, self._storages, self._backups = [], {}, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_new = function is torch.ops.aten.lift_fresh.default or not any(
            returned.alias_info for returned in function._schema.returns
        )
        for tensor in tree_leaves(result) if is_new else ():
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.numel():
                self._storages[StorageWeakRef(tensor.untyped_storage())] = self._tag
        return result

    @contextmanager
    def pool(self, tag):
        self._tag = tag
        if tag in ("weights", "kv_cache"):
            with self:
                yield
        else:
            yield

    @property
    def pointer_to_data(self):
        from vllm.device_allocator import AllocationData

        return {
            memory.data_ptr(): AllocationData((0, memory.nbytes, memory.data_ptr(), 0), tag)
            for memory, tag in self._alive()
        }

    def sleep(self, offload_tags):
        self.events.append("copy to the host" if "weights" in offload_tags else "discard")
        self._backups = [(memory, memory.clone()) for memory, tag in self._alive() if tag in offload_tags]
        for memory, tag in self._alive():
            memory.fill_(POISON if tag == "weights" else 0)

    def wake_up(self, tags):
        self.events.append(f"wake {tags[0] if tags else 'all'}")
        while self._backups:
            memory, backup = self._backups.pop()
            memory.copy_(backup)

    def _alive(self):
        for reference, tag in self._storages.items():
            if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None:
                yield torch.empty(0, dtype=torch.uint8).set_(storage), tag


def sleep_as_on_cuda():
    """For the next engine. Returns its allocator."""
    set_variables(torch.device("cpu"))
    from vllm import device_allocator
    from vllm.v1.worker.cpu_worker import CPUWorker
    from vllm.v1.worker.gpu_worker import Worker

    allocator = Allocator()

    def pool(worker, tag):
        worker.model_config.enable_sleep_mode = True
        return allocator.pool(tag)

    CPUWorker.sleep, CPUWorker.wake_up, CPUWorker._maybe_get_memory_pool_context = Worker.sleep, Worker.wake_up, pool
    device_allocator.get_mem_allocator_instance = lambda: allocator
    torch.accelerator.synchronize, torch.accelerator.get_memory_info = lambda: None, lambda: (0, 0)
    return allocator
