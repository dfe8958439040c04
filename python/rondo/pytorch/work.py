"""PyTorch's handles for operations that have finished, run on the host, or are several."""

import math
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rondo import _native, _waiting, errors
from rondo.pytorch import completer, pending
from rondo.pytorch.batch import Batch

NO_TIMEOUT = timedelta(0)

# These make collectives in callbacks while DDP makes the next bucket's. The ranks have them in one
# order only if, as with NCCL, a future is complete when they get it.
_CHAINING_HOOKS = {
    f"torch.distributed.algorithms.ddp_comm_hooks.{name}"
    for name in ("powerSGD_hook", "quantization_hooks")
}


class Work(dist.Work):
    """It is complete from the start, unless a subclass says otherwise."""

    def __init__(self, results: list[Tensor], peer: int | None = None) -> None:
        dist.Work.__init__(self)
        self._results = results
        self._peer = peer

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        return self._results

    def source_rank(self) -> int:
        if self._peer is None:
            raise errors.UsageError("only a receive has a source rank")
        return self._peer

    _source_rank = source_rank

    def get_future(self) -> Future:
        self.wait()
        future = Future(devices=list({each.device for each in self._results if each.is_cuda}))
        future.set_result(self._results)
        return future


def _raise_if_failed(outcome: Future) -> Any:
    """Only a callback's exception fails a future in a way that PyTorch's C++ sees."""
    value = outcome.value()
    if isinstance(value, BaseException):
        raise value
    return value


def _caller_of_caller() -> str | None:
    """Gives its module's name, unless it is C++ on a thread with no Python above it."""
    frame = sys._getframe(1).f_back
    return frame.f_globals.get("__name__") if frame else None


class HostWork(Work):
    def __init__(self, batch: Batch, request: _native.Request) -> None:
        super().__init__(batch.results, batch.peer)
        self._batch = batch
        self._request = request
        self._lock = threading.Lock()
        self._is_finished = False
        self._error: BaseException | None = None
        self._outcome: Future | None = None
        self._future: Future | None = None
        if batch.peer is None:
            pending.record(self, batch.results, batch.has_copy_back)
            pending.hold(self)

    def settle(self) -> None:
        """Waits, and leaves any error to `wait`."""
        if not self._is_finished:
            self._wait(math.inf)

    def has_ended(self) -> bool:
        """Unlike `is_completed`, this runs no callback."""
        try:
            return self._request.test()
        except errors.Error:
            return True

    def _finish(self) -> None:
        """Called once the request is complete, perhaps by two threads."""
        with self._lock:
            if self._is_finished:
                return
            try:
                self._request.test()
                self._batch.finish()
            except Exception as error:
                self._error = error
            self._is_finished = True
            outcome = self._outcome
        pending.release(self)
        if outcome is not None:
            outcome.set_result(self._error or self._results)

    def _has_failed(self) -> bool:
        try:
            self._request.test()
        except errors.Error:
            return True
        return False

    def _wait(self, seconds: float) -> bool:
        try:
            if not _waiting.wait_for_request(self._request, seconds):
                return False
        except errors.Error:
            # The request's own error is met again by _finish. Any other has only ended the wait.
            if not self._has_failed():
                raise
        self._finish()
        return True

    def is_completed(self) -> bool:
        return self._is_finished or self._wait(0)

    def exception(self) -> BaseException | None:
        return self._error if self.is_completed() else None

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if not self._wait(timeout.total_seconds() if timeout else math.inf):
            raise errors.TimeoutError(f"{self._batch.name} is still under way after {timeout}")
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> Future:
        if _caller_of_caller() in _CHAINING_HOOKS:
            self._wait(math.inf)
            # A completer may have finished the work, but not yet the future that it shares.
            outcome = Future()
            outcome.set_result(self._error or self._results)
            return outcome.then(_raise_if_failed)
        with self._lock:
            if self._future is None:
                self._outcome = Future()
                self._future = self._outcome.then(_raise_if_failed)
                if self._is_finished:
                    self._outcome.set_result(self._error or self._results)
                else:
                    completer.call_when_complete(self._request, self._finish)
            return self._future


class JoinedWork(Work):
    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__([tensor for work in works for tensor in work.result()])
        self._works = works

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def get_future(self) -> Future:
        if not self._works or not all(isinstance(work, HostWork) for work in self._works):
            return super().get_future()
        parts = torch.futures.collect_all([work.get_future() for work in self._works])
        return parts.then(lambda _: self.wait() and self._results)
