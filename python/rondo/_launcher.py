"""Sends a call on its way: to the host or a GPU, blocking or not, keyed or in order."""

import _thread
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from rondo import _native, _waiting
from rondo._calls import BROADCAST, HOST, UINT8, Call
from rondo._cuda import Context, Event, stream_handle
from rondo.errors import ArgumentError
from rondo.work import RequestWork, StreamWork, Work

_ID_BYTES = 128


class _Device:
    """The communicator for CUDA arrays, and the arrays that its streams still use."""

    def __init__(self, ordinal: int, comm: _native.Comm) -> None:
        self.ordinal = ordinal
        self.comm = comm
        self._context = Context(ordinal)
        self._in_use: deque[tuple[Event, object]] = deque()
        self._lock = threading.Lock()

    def enqueue(self, call: Call, buffers: object, stream: int, result: Any) -> Work:
        with self._lock, self._context.current():
            while self._in_use and self._in_use[0][0].has_passed():
                self._in_use.popleft()
            self.comm.run(stream, call)
            event = Event(stream)
            self._in_use.append((event, buffers))
        return StreamWork(result, self.comm, event)


class Launcher:
    def __init__(self, host: _native.Comm, name: str | None, timeout: float | None) -> None:
        self.host = host
        self.name = name
        self.timeout = timeout
        self.device: _Device | None = None
        self._device_lock = threading.Lock()
        self._prepare(host)

    def _prepare(self, comm: _native.Comm) -> _native.Comm:
        _waiting.ready(comm)
        if self.timeout is not None:
            comm.set_timeout(self.timeout)
        return comm

    def comms(self) -> list[_native.Comm]:
        return [self.device.comm, self.host] if self.device else [self.host]

    def connect(self, ordinal: int) -> _Device:
        """The first call waits for every rank's."""
        with self._device_lock:
            if self.device is None:
                rank, size = self.host.place()
                comm = _native.create(self._share_id(rank), rank, size, ordinal, self.name)
                self.device = _Device(ordinal, self._prepare(comm))
        if ordinal != self.device.ordinal:
            raise ArgumentError(
                f"the array is on CUDA device {ordinal}, but this rank uses {self.device.ordinal}"
            )
        return self.device

    def _share_id(self, rank: int) -> bytes:
        """By key, since ranks may come here at different points among their other calls."""
        buffer = memoryview(bytearray(_native.unique_id() if rank == 0 else _ID_BYTES))
        address = _native.buffer_address(buffer)
        call = (BROADCAST, address, address, _ID_BYTES, UINT8, 0, 0)
        request = self.host.submit(buffer, call, 0, "rondo.cuda_id", (), 0, True)
        _waiting.wait_for_request(request)
        return buffer.tobytes()

    def launch(
        self,
        call: Call,
        device: int,
        buffers: object,
        result: Any,
        *,
        async_op: bool = False,
        key: str | None = None,
        after: Sequence[str] = (),
        priority: int = 0,
        once: bool = False,
        stream: Any = None,
    ) -> Any:
        work: Work
        if key is not None:
            comm = self.host if device == HOST else self.connect(device).comm
            keys = (after,) if isinstance(after, str) else tuple(after)
            request = comm.submit(buffers, call, stream_handle(stream), key, keys, priority, once)
            work = RequestWork(result, request)
        elif after or priority or once:
            raise ArgumentError("after, priority and once need a key")
        elif device != HOST:
            work = self.connect(device).enqueue(call, buffers, stream_handle(stream), result)
        elif async_op:
            work = RequestWork(result, self.host.start(buffers, call))
        else:
            # The first count is ten times as quick, but a forked child inherits its parent's.
            if _thread._count() and threading.active_count() > 1:
                self.host.run_as_request(call)  # the peers may be waiting for another thread's send
            else:
                self.host.run(0, call)
            return result
        return work if async_op else work.wait()
