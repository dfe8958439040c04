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
    lane = None if on is None else on._device_lane(stream)
    if lane is None:
        _native.range_begin(name)
    else:
        lane[0].mark_stream(lane[1], name)
    try:
        yield
    finally:
        if lane is None:
            _native.range_end()
        else:
            lane[0].mark_stream(lane[1], None)
