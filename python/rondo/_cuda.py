"""Events of the CUDA driver, which tell when an enqueued operation has finished."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rondo.errors import CudaError

LEGACY_STREAM = 1

_NOT_READY = 600
_EVENT_DISABLE_TIMING = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> bool:
    """Gives False for "not ready"."""
    result: int = getattr(_driver(), function)(*arguments)
    if result not in (0, _NOT_READY):
        text = ctypes.c_char_p(b"unknown error")
        _driver().cuGetErrorString(result, ctypes.byref(text))
        raise CudaError(f"{function}: {(text.value or b'').decode()} ({result})")
    return result == 0


def stream_handle(stream: Any) -> int:
    """Takes None, an integer, or a stream of PyTorch, CuPy, Numba or cuda.core."""
    if stream is None:
        return 0
    if isinstance(stream, int):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    raise TypeError(f"stream is a {type(stream).__name__}, which is not a CUDA stream")


class Context:
    """A device's primary context, which array libraries use."""

    def __init__(self, ordinal: int) -> None:
        device = ctypes.c_int()
        self._handle = ctypes.c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", ctypes.byref(device), ordinal)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._handle), device)

    @contextmanager
    def current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


class Event:
    """Marks the present end of a stream of the current context."""

    def __init__(self, stream: int) -> None:
        self._handle = ctypes.c_void_p()
        self._destroy = _driver().cuEventDestroy_v2
        _call("cuEventCreate", ctypes.byref(self._handle), _EVENT_DISABLE_TIMING)
        _call("cuEventRecord", self._handle, ctypes.c_void_p(stream))

    def has_passed(self) -> bool:
        return _call("cuEventQuery", self._handle)

    def __del__(self) -> None:
        self._destroy(self._handle)
