"""Keeps the copies that Python makes in order with the collectives that are still under way.

The library orders its own calls. But a tensor that is not contiguous is copied at the call, and
written back after it, so those copies must wait for earlier work on the same storage.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

from torch import Tensor


class _Writer(Protocol):
    def settle(self) -> None: ...

    def has_ended(self) -> bool: ...


_writers: "weakref.WeakValueDictionary[int, _Writer]" = weakref.WeakValueDictionary()
_copiers: "weakref.WeakValueDictionary[int, _Writer]" = weakref.WeakValueDictionary()
# Oldest first. It keeps those in the tables above whose handles the program has dropped.
_held: dict[_Writer, None] = {}
_held_lock = threading.Lock()


def storage_of(tensor: Tensor) -> int:
    """Its address. Unlike `untyped_storage`, this takes a tensor that only wraps another."""
    address: int = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
    return address


def record(work: _Writer, results: Iterable[Tensor], has_copy_back: bool) -> None:
    for tensor in results:
        if tensor.data_ptr():
            _writers[storage_of(tensor)] = work
            if has_copy_back:
                _copiers[storage_of(tensor)] = work


def hold(work: _Writer) -> None:
    """Until it is released, or a later call finds it complete."""
    while oldest := _oldest():
        if not oldest.has_ended():
            break
        release(oldest)
    with _held_lock:
        _held[work] = None


def release(work: _Writer) -> None:
    with _held_lock:
        _held.pop(work, None)


def _oldest() -> _Writer | None:
    with _held_lock:
        return next(iter(_held), None)


def await_writer(tensor: Tensor) -> None:
    """Before Python reads the tensor."""
    if work := _writers.get(storage_of(tensor)):
        work.settle()


def await_copies_back(tensors: Iterable[Tensor]) -> None:
    """Before the library uses the tensors."""
    for tensor in tensors if _copiers else ():
        if work := _copiers.get(storage_of(tensor)):
            work.settle()
