"""Rondo's profiler: what it records, and marks for steps and for ranges of computation."""

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rondo import _native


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


@contextmanager
def range(name: str, *, on: Any = None, stream: Any = None) -> Iterator[None]:
    """Marks computation on this thread.

    `on` is a Communicator or a process group. If that uses a GPU, the work enqueued on `stream`
    meanwhile is timed there too. The default stream is that of its operations.
    """
    gpu = None if on is None else on._comm_and_stream(stream)
    if gpu is None:
        _native.range_begin(name)
    else:
        comm, handle = gpu
        comm.mark_stream(handle, name)
    try:
        yield
    finally:
        if gpu is None:
            _native.range_end()
        else:
            comm.mark_stream(handle, None)
