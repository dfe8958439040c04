"""Waits that Ctrl-C can end."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from rondo import _native, errors

_SPIN_SECONDS = 1e-3
_LONGEST_SLEEP = 5e-3


def poll(is_done: Callable[[], bool], seconds: float = math.inf) -> bool:
    """Says whether `is_done` came true in time. It sleeps for a tenth of the time waited."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        if waited > _SPIN_SECONDS:
            time.sleep(min(waited / 10, _LONGEST_SLEEP))
    return True


def wait_for_request(request: _native.Request, seconds: float = math.inf) -> bool:
    # Another thread could still make the call that this one waits for, so that is no deadlock.
    return request.wait(seconds, threading.active_count() == 1)


def ready(comm: _native.Comm, seconds: float = math.inf) -> _native.Comm:
    """Waits for a new communicator's set-up."""
    try:
        if not poll(comm.poll, seconds):
            raise errors.TimeoutError(f"not all ranks joined within {seconds:g} s")
    except BaseException:
        comm.abort()
        raise
    return comm


def close(comm: _native.Comm) -> None:
    """Waits for the communicator's work and frees it. If that is interrupted, aborts it."""

    def close_if_open() -> None:
        with contextlib.suppress(errors.UsageError, errors.AbortedError):
            comm.close()

    try:
        if not comm.is_interrupted():
            closer = threading.Thread(target=close_if_open, name="rondo-closer")
            try:
                closer.start()
            except RuntimeError:  # Python is exiting, and starts no more threads
                close_if_open()
            else:
                closer.join()
    finally:
        comm.abort()
