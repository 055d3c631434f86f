"""Runs torch code without its arithmetic, and keeps a ledger of the memory that it would hold.

Large tensors of floats are allocated and never touched, so they take addresses and no memory. All else is computed, so
indices and masks are real, and code that branches on them runs as it does in training.
"""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from rollmesh.models.torch_compat import (
    DispatchMode,
    flatten,
    has_result,
    is_in_place,
    is_symbolic,
    on_resize,
    unflatten,
)

_LARGE = 2**16  # bytes
_KEEP_THEIR_INPUT = {"_unsafe_view", "wait_tensor", "_wrap_tensor_autograd", "set_", "all_gather_copy_in"}


class Change(NamedTuple):
    """A storage, by its number, grew or shrank."""

    section: str
    cause: str
    storage: int
    bytes: int


Moment = tuple[str, str, int]
"""A section, an operation and the size of its result. In a model of more layers, the same moments occur."""


class Ledger:
    def __init__(self) -> None:
        self.section = "start"
        self._changes: list[Change] = []
        self._numbers: dict[int, int] = {}
        self._sizes: list[int] = []

    def enter(self, storage: torch.UntypedStorage, cause: str) -> int:
        """The storage's number."""
        if id(storage) not in self._numbers:
            self._numbers[id(storage)] = len(self._sizes)
            self._sizes.append(0)
            weakref.finalize(storage, self._free, id(storage))
        number = self._numbers[id(storage)]
        self._resize(number, storage.nbytes(), cause)
        return number

    def begin(self, section: str) -> None:
        self.section = section
        self._changes.append(Change(section, "begin", -1, 0))

    def size(self, storages: Collection[int]) -> int:
        return sum(self._sizes[number] for number in storages)

    def peaks(self, without: Collection[int] = ()) -> dict[Moment, int]:
        """The most bytes that were held at each kind of moment, had these storages been elsewhere."""
        held, peaks = 0, dict[Moment, int]()
        for section, cause, storage, change in self._changes:
            held += 0 if storage in without else change
            if change >= 0:
                peaks[section, cause, change] = max(held, peaks.get((section, cause, change), 0))
        return peaks

    def _free(self, identity: int) -> None:
        self._resize(self._numbers.pop(identity), 0, "free")

    def _resize(self, number: int, size: int, cause: str) -> None:
        if size != self._sizes[number]:
            self._changes.append(Change(self.section, cause, number, size - self._sizes[number]))
            self._sizes[number] = size


@contextmanager
def hollow() -> Iterator[Ledger]:
    """For a process of its own: FSDP frees and refills storages in place, and following that affects all threads."""
    ledger = Ledger()
    with on_resize(lambda storage: ledger.enter(storage, "resize")), _Hollow(ledger):
        yield ledger


_outlines: dict[Any, Any] = {}
_untouched: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class _Hollow(DispatchMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_symbolic():
            return operation(*args, **kwargs)
        if any(kind is not torch.Tensor and not issubclass(kind, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a sharded tensor comes back here with its local part
        if operation.is_view:
            return operation(*args, **kwargs)
        result = _carry_out(operation, args, kwargs)
        for tensor in [result] if isinstance(result, torch.Tensor) else flatten(result)[0]:
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self._ledger.enter(tensor.untyped_storage(), str(operation))
        return result


def _carry_out(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = operation.overloadpacket.__name__
    inputs, structure = flatten((args, kwargs))
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    if str(kwargs.get("device")) == "meta" or (any(tensor.is_meta for tensor in tensors) and "empty" not in name):
        return operation(*args, **kwargs)
    if "empty" in name:
        return _left_blank(operation(*args, **kwargs))
    large = any(map(_is_hollow, tensors))
    if large and name in ("allclose", "equal"):
        return True
    if large and name == "_local_scalar_dense":
        return 0.0
    if large and name == "all_gather_copy_in":  # FSDP's own: it returns its part of the output, and the output
        _, output, _, size, rank = args
        return output.narrow(0, size * rank, size), output
    if name in _KEEP_THEIR_INPUT or (is_in_place(operation) and not large):
        return operation(*args, **kwargs)
    if operation.namespace == "c10d":  # a collective among workers that do not exist
        emptied = [value.new_zeros(0) if large and isinstance(value, torch.Tensor) else value for value in inputs]
        args, kwargs = unflatten(emptied, structure)
        return operation(*args, **kwargs)
    if is_in_place(operation):
        return kwargs.get("out", args[0]) if has_result(operation) else None
    outline = _outline(operation, inputs, structure)
    if outline is None or not (large or any(map(_is_large, outline[0]))):
        return _finite(operation(*args, **kwargs))
    results = [_left_blank(_like(value, "cpu")) if isinstance(value, torch.Tensor) else value for value in outline[0]]
    return unflatten(results, outline[1])


def _outline(operation: Any, inputs: list[Any], structure: Any) -> tuple[list[Any], Any] | None:
    """The operation's results on the meta device; None if their shapes depend on the inputs' values."""
    key = operation, *((v.shape, v.stride(), v.dtype) if isinstance(v, torch.Tensor) else v for v in inputs)
    if key not in _outlines:
        args, kwargs = unflatten([_like(v, "meta") if isinstance(v, torch.Tensor) else v for v in inputs], structure)
        try:
            _outlines[key] = flatten(operation(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {})))
        except (NotImplementedError, RuntimeError):
            _outlines[key] = None
    return _outlines[key]


def _finite(result: Any) -> Any:
    """Weights of zero lead to 0 / 0, and the learner would skip its step."""
    is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
    return result.nan_to_num_(0, 0, 0) if is_float else result


def _is_large(value: Any) -> bool:
    """Bytes count as floats: they are 4-bit weights, or FSDP's buffers for several types."""
    is_data = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.dtype == torch.uint8)
    return is_data and value.untyped_storage().nbytes() >= _LARGE


def _is_hollow(value: Any) -> bool:
    """A large tensor that came from NumPy, such as a batch's advantages, is not."""
    return isinstance(value, torch.Tensor) and value.untyped_storage() in _untouched


def _left_blank(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_large(tensor):
        return tensor.zero_()
    _untouched.add(tensor.untyped_storage())
    return tensor


def _like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
