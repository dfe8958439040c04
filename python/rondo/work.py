"""Handles for operations that run behind the caller."""

import array
import math
from typing import Any

from rondo import _native, errors
from rondo._cuda import Event
from rondo._waiting import poll, wait_for_request


class Work:
    """An operation under way. Its arrays must be left alone until it is done.

    It may be dropped: the operation goes on, and keeps its arrays alive.
    """

    __slots__ = ("_result",)

    def __init__(self, result: Any) -> None:
        self._result = result

    def done(self) -> bool:
        """Says whether the operation is complete, or raises its error."""
        raise NotImplementedError

    def _wait(self, seconds: float) -> bool:
        return poll(self.done, seconds)

    def wait(self, timeout: float | None = None) -> Any:
        """Waits, and returns the array that holds the result.

        After `timeout` seconds it raises `TimeoutError`. Neither that nor Ctrl-C harms the
        operation, which can be waited for again.
        """
        if not self._wait(math.inf if timeout is None else timeout):
            raise errors.TimeoutError(f"the operation is still under way after {timeout} s")
        return self._result

    def set_timeout(self, seconds: float) -> None:
        """Replaces the communicator's timeout for this operation, counted from now.

        0 means no limit. When the time runs out, the communicator fails with `TimeoutError`.
        """
        raise errors.UsageError("an operation on a GPU takes no timeout of its own")

    def cancel(self) -> None:
        """Ends a tagged receive that has met no send, so that `wait` raises `CanceledError`.

        Any other operation goes on.
        """


class RequestWork(Work):
    """On the host, or keyed."""

    __slots__ = ("_request",)

    def __init__(self, result: Any, request: _native.Request) -> None:
        self._result = result
        self._request = request

    def done(self) -> bool:
        return self._request.test()

    def _wait(self, seconds: float) -> bool:
        return wait_for_request(self._request, seconds)

    def set_timeout(self, seconds: float) -> None:
        self._request.set_timeout(seconds)

    def cancel(self) -> None:
        self._request.cancel()


class TaggedWork(RequestWork):
    """A tagged transfer, whose clock starts only when it is waited for."""

    __slots__ = ("_source", "_timeout")

    def __init__(
        self,
        result: Any,
        request: _native.Request,
        timeout: float,
        source: "array.array[int] | None",
    ) -> None:
        super().__init__(result, request)
        self._timeout: float | None = timeout  # None once the clock runs
        self._source = source

    def set_timeout(self, seconds: float) -> None:
        super().set_timeout(seconds)
        self._timeout = None

    def wait(self, timeout: float | None = None) -> Any:
        if timeout is None and self._timeout is not None:
            self.set_timeout(self._timeout)
        result = super().wait(timeout)
        return result if self._source is None else self._source[0]


class StreamWork(Work):
    """Enqueued on a CUDA stream."""

    __slots__ = ("_comm", "_event", "_is_done")

    def __init__(self, result: Any, comm: _native.Comm, event: Event) -> None:
        super().__init__(result)
        self._comm = comm
        self._event = event
        self._is_done = False

    def done(self) -> bool:
        if not self._is_done:
            # In this order, since a failure also lets the stream go on.
            has_passed = self._event.has_passed()
            self._comm.poll()
            self._is_done = has_passed
        return self._is_done
