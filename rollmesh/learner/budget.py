"""The token budget of a pass, which all workers halve when one of them runs out of memory."""

import gc
import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from rollmesh.errors import RunError
from rollmesh.learner.lockstep import PeerOutOfMemory, check_peers, greatest, stop_peers
from rollmesh.learner.microbatches import MicroBatch

log = logging.getLogger(__name__)

T = TypeVar("T")

_OUTSIDE_TORCH = "CUBLAS_STATUS_ALLOC_FAILED", "CUDA error: out of memory", "[CUDA]: out of memory"
_REMEDIES = (
    "set learner.offload_optimizer=true or learner.offload_parameters=true, lower model.max_context, set "
    "learner.gradient_checkpointing=true, add learner.workers, or train with LoRA (model.lora_rank). "
    "`rollmesh plan` shows which settings fit"
)


def out_of_memory(when: str) -> RunError:
    return RunError(f"the Learner ran out of GPU memory {when}; {_REMEDIES}")


class TokenBudget:
    """`abandon` drops the gradients and all that a broken pass has left. DeepSpeed has none, and gets no second try."""

    def __init__(self, tokens: int, abandon: Callable[[], None] | None) -> None:
        self.tokens, self._abandon = tokens, abandon
        self.trunks = True

    def fit(self, plan: Callable[[], list[MicroBatch]], work: Callable[[list[MicroBatch]], T]) -> T:
        """Do `work` on the passes that `plan` makes for the budget. It may be started again, on smaller ones."""
        while True:
            passes = plan()
            try:
                return self._together(partial(work, passes))
            except _Failed:
                pass  # until this block ends, the traceback holds the activations
            assert self._abandon
            self._abandon()  # also if the run ends here, since it may still save a checkpoint
            for trunk in filter(None, (one.trunk for one in passes)):
                trunk.forget()
            gc.collect()
            torch.cuda.empty_cache()
            self._halve(passes)

    def step(self, step: Callable[[], T]) -> T:
        """An optimizer's step takes the same memory under any budget, and may have moved some weights already."""
        try:
            return self._together(step)
        except _Failed as error:
            raise out_of_memory("in the optimizer's step, where a lower token budget does not help") from error

    def _together(self, work: Callable[[], T]) -> T:
        """Returns on all workers, or raises `_Failed` on all."""
        try:
            result = work()
            check_peers()
        except PeerOutOfMemory as error:
            raise _Failed from error
        except RuntimeError as error:
            if not _lacks_memory(error):
                raise
            if not self._abandon:  # the others may be inside one of DeepSpeed's collectives
                raise RunError(
                    "the Learner ran out of GPU memory, and only learner.backend=fsdp tries again with smaller passes; "
                    f"lower learner.token_budget, {_REMEDIES}"
                ) from error
            log.warning("out of memory: %s", str(error))
            stop_peers()
            raise _Failed from error
        return result

    def _halve(self, passes: list[MicroBatch]) -> None:
        """As often as it takes to split the largest pass. Where one call sets their size, trunks are given up."""
        trees = [one.tree for one in passes]
        largest, longest_call = greatest(
            max(len(tree.tokens) for tree in trees), 1 + max(int(tree.depths.max()) for tree in trees)
        )
        if min(largest, self.tokens) <= longest_call and any(one.trunk for one in passes):
            log.warning("a worker ran out of memory; from now on, each pass computes its own prefix")
            self.trunks = False
            return
        if largest <= longest_call:
            raise out_of_memory(f"in passes no larger than one call of {longest_call} tokens, which cannot be split")
        self.tokens //= 2
        while self.tokens >= largest:
            self.tokens //= 2
        log.warning(
            "a worker ran out of memory in passes of up to %d tokens; the token budget is %d from now on",
            largest,
            self.tokens,
        )


def _lacks_memory(error: RuntimeError) -> bool:
    """cuBLAS and the loading of a kernel allocate outside torch. A collective that has failed cannot be tried again."""
    outside = any(words in str(error) for words in _OUTSIDE_TORCH) and not isinstance(error, dist.DistError)
    return outside or isinstance(error, torch.OutOfMemoryError)


class _Failed(Exception):
    """This worker or another ran out of memory, and all of them know."""
