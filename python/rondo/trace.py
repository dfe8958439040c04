"""Rondo's profiler: what it records, and marks for steps and for ranges of computation."""

import functools
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rondo import _native
from rondo.communicator import Communicator


def start(folder: str | os.PathLike[str]) -> None:
    """Traces this process into `folder`, as RONDO_TRACE does."""
    _native.trace_start(os.fsencode(folder))


def stop() -> None:
    """Writes the files, if tracing is on."""
    _native.trace_stop()


@contextmanager
def recording(folder: str | os.PathLike[str]) -> Iterator[None]:
    start(folder)
    try:
        yield
    finally:
        stop()


@contextmanager
def step(number: int) -> Iterator[None]:
    _native.step_begin(operator.index(number))
    try:
        yield
    finally:
        _native.step_end()


def _stream_marker(on: Any, stream: Any) -> Callable[[str | None], None] | None:
    """Gives what begins a range on the stream, or ends it. None if `on` uses no GPU."""
    if isinstance(on, Communicator):
        gpu = on._comm_and_stream(stream)
        return gpu and functools.partial(gpu[0].mark_stream, gpu[1])
    from rondo.pytorch import backend

    return backend.stream_marker(on, stream)


@contextmanager
def range(name: str, *, on: Any = None, stream: Any = None) -> Iterator[None]:
    """Marks computation on this thread.

    `on` is a Communicator or a process group. If that uses a GPU, the work enqueued on `stream`
    meanwhile is timed there too. The default stream is that of its operations.
    """
    mark_stream = None if on is None else _stream_marker(on, stream)
    if mark_stream is None:
        _native.range_begin(name)
    else:
        mark_stream(name)
    try:
        yield
    finally:
        if mark_stream is None:
            _native.range_end()
        else:
            mark_stream(None)
