"""The threads that complete futures, and so run their callbacks, while the caller goes on.

A callback may wait for anything, even a later future. So while one thread runs a callback another
collects the next, and starts it as soon as the first has returned or has run for a while.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable

from rondo import _native

# It keeps a burst of brief callbacks in order, and on few threads.
_ORDERING_SECONDS = 0.002
_MOST_IDLE_THREADS = 2
_EXIT_SECONDS = 5


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the next two
        self._threads: set[threading.Thread] = set()
        self._idle_count = 0
        self._collecting = threading.Lock()  # guards the next one
        self._latest_running = threading.Lock()  # held while the latest callback runs

    def start(self) -> None:
        with self._lock:
            if not self._threads:
                self._add_thread()

    def stop(self) -> None:
        _native.post_callback(None)
        deadline = time.monotonic() + _EXIT_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            with self._lock:
                thread = next(iter(self._threads), None)
            if thread is None:
                return
            thread.join(left)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name="rondo-completer", daemon=True)
        thread.start()
        self._threads.add(thread)
        self._idle_count += 1

    def _serve(self) -> None:
        try:
            while self._run_next_callback():
                with self._lock:
                    if self._idle_count >= _MOST_IDLE_THREADS:
                        return
                    self._idle_count += 1
        finally:
            with self._lock:
                self._threads.remove(threading.current_thread())

    def _run_next_callback(self) -> bool:
        running = threading.Lock()
        with self._collecting:
            callback = _native.next_callback()
            if callback is None:
                _native.post_callback(None)  # for the other threads
                return False
            self._latest_running.acquire(timeout=_ORDERING_SECONDS)
            self._latest_running = running
            running.acquire()
        with self._lock:
            self._idle_count -= 1
            if not self._idle_count:
                with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more
                    self._add_thread()
        callback()
        running.release()
        return True


_pool = _Pool()


def call_when_complete(request: _native.Request, callback: Callable[[], None]) -> None:
    """`callback` must not raise."""
    _pool.start()
    request.notify(callback)


@atexit.register
def _stop() -> None:
    """A thread that is inside PyTorch while Python exits would abort the process."""
    _pool.stop()


def _forget() -> None:
    global _pool  # noqa: PLW0603
    _pool = _Pool()


os.register_at_fork(after_in_child=_forget)
