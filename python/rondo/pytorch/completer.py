"""The thread that completes futures, and so runs their callbacks, while the caller goes on."""

import atexit
import os
import threading
from collections.abc import Callable

from rondo import _native

_thread: threading.Thread | None = None
_lock = threading.Lock()


def _run() -> None:
    while notice := _native.next_notice():
        notice()
        del notice  # it holds tensors


def call_when_complete(request: _native.Request, notice: Callable[[], None]) -> None:
    """`notice` must not raise."""
    global _thread  # noqa: PLW0603
    with _lock:
        if _thread is None:
            _thread = threading.Thread(target=_run, name="rondo-completer", daemon=True)
            _thread.start()
    request.notify(notice)


def is_current_thread() -> bool:
    return threading.current_thread() is _thread


@atexit.register
def _stop() -> None:
    """A thread that is inside PyTorch while Python exits would abort the process."""
    if _thread is not None:
        _native.post_notice(None)
        _thread.join(timeout=5)


def _forget() -> None:
    global _thread, _lock
    _thread, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
