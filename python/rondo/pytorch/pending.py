"""Keeps the copies that Python makes in order with the collectives that are still under way.

The library orders its own calls. But a tensor that is not contiguous is copied at the call, and
written back after it, so those copies must wait for earlier work on the same storage.
"""

import weakref
from collections.abc import Iterable
from typing import Protocol

from torch import Tensor


class _Writer(Protocol):
    def settle(self) -> None: ...


_writers: "weakref.WeakValueDictionary[int, _Writer]" = weakref.WeakValueDictionary()
_deliverers: "weakref.WeakValueDictionary[int, _Writer]" = weakref.WeakValueDictionary()


def storage_of(tensor: Tensor) -> int:
    """Its address. Unlike `untyped_storage`, this takes a tensor that only wraps another."""
    address: int = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
    return address


def note(work: _Writer, results: Iterable[Tensor], has_deliveries: bool) -> None:
    for tensor in results:
        if tensor.data_ptr():
            _writers[storage_of(tensor)] = work
            if has_deliveries:
                _deliverers[storage_of(tensor)] = work


def await_writer(tensor: Tensor) -> None:
    """Before Python reads the tensor."""
    if work := _writers.get(storage_of(tensor)):
        work.settle()


def await_deliveries(tensors: Iterable[Tensor]) -> None:
    """Before the library uses the tensors."""
    for tensor in tensors if _deliverers else ():
        if work := _deliverers.get(storage_of(tensor)):
            work.settle()
