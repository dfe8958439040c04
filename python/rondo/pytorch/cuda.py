"""Runs batches of CUDA tensors. An error that comes after its call is raised by a later one."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.futures import Future

from rondo import _native, _waiting, errors
from rondo.pytorch import pending
from rondo.pytorch.batch import Batch
from rondo.pytorch.store import Rendezvous
from rondo.pytorch.work import NO_TIMEOUT, Work


class _Completion:
    """The end of an operation on its stream. Unlike a work, it keeps no tensor alive."""

    def __init__(self, event: Any, device: torch.device) -> None:
        self._event = event
        self._device = device
        self.is_captured = torch.cuda.is_current_stream_capturing()
        self.is_awaited = False

    def has_ended(self) -> bool:
        """A capture may not ask."""
        return not torch.cuda.is_current_stream_capturing() and bool(self._event.query())

    def settle(self) -> None:
        """Python's copies run on the current stream. A graph cannot wait for what is outside it."""
        if not self.is_awaited and self.is_captured == torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(self._device).wait_event(self._event)


class CudaWork(Work):
    """As with NCCL, a wait makes the current stream wait, and not the host."""

    def __init__(self, batches: Sequence[Batch], event: Any, check: Callable[[], None]) -> None:
        super().__init__([each for batch in batches for each in batch.results], batches[0].peer)
        self._device = batches[0].device
        self._event = event
        self._check = check
        self._future: Future | None = None
        self._completion = _Completion(event, self._device)
        if batches[0].peer is None:
            pending.record(self._completion, self._results, batches[0].has_copy_back)
            if not self._completion.is_captured:
                pending.hold(self._completion)

    def keep_future(self) -> None:
        """Called on the operation's stream, which the future's users then wait for."""
        self._future = Future(devices=[self._device])
        self._future.set_result(self._results)

    def is_completed(self) -> bool:
        return bool(self._event.query()) or self.exception() is not None

    def exception(self) -> BaseException | None:
        try:
            self._check()
        except errors.Error as error:
            return error
        return None

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if timeout and not _waiting.poll(self.is_completed, timeout.total_seconds()):
            raise errors.TimeoutError(f"the operation is still under way after {timeout}")
        self._check()
        torch.cuda.current_stream(self._device).wait_event(self._event)
        self._completion.is_awaited = True
        pending.release(self._completion)
        return True

    def get_future(self) -> Future:
        return self._future or super().get_future()


class CudaEngine:
    """One communicator for the collectives, and one for each peer's sends and receives.

    A communicator runs its calls in order, and making one takes all its ranks. So with a single
    one, a send could hold up a collective, or wait for ranks that have no part in it.
    """

    def __init__(self, rendezvous: Rendezvous, rank: int, size: int, device: torch.device) -> None:
        self.device = device
        self._rendezvous = rendezvous
        self._rank = rank
        self._size = size
        self._by_peer: dict[int | None, tuple[_native.Comm, Any]] = {}
        self._by_peer_lock = threading.Lock()
        self._failure: errors.Error | None = None

    def comms(self) -> list[_native.Comm]:
        return [comm for comm, _ in list(self._by_peer.values())]

    def collectives(self) -> _native.Comm | None:
        return self._by_peer[None][0] if None in self._by_peer else None

    def rank_in_pair(self, peer: int) -> int:
        return int(peer > self._rank)

    def connect(self, peer: int | None) -> tuple[_native.Comm, Any]:
        """The communicator, and the stream for its asynchronous work."""
        with self._by_peer_lock:
            if peer not in self._by_peer:
                ranks = range(self._size) if peer is None else sorted({self._rank, peer})
                name = "cuda" if peer is None else f"cuda-{ranks[0]}-{ranks[-1]}"
                rank = ranks.index(self._rank)
                comm = self._rendezvous.join(name, rank, len(ranks), self.device.index)
                self._by_peer[peer] = comm, torch.cuda.Stream(self.device, priority=-1)
            return self._by_peer[peer]

    def check(self) -> None:
        self._failure = self._failure or self._find_failure()
        if self._failure is not None:
            raise self._failure

    def launch(self, batches: Sequence[Batch], is_async: bool) -> Work:
        """The batches are one collective, or transfers with one peer."""
        comm, side = self.connect(batches[0].peer)
        current = torch.cuda.current_stream(self.device)
        if not is_async:
            self._enqueue(comm, current, batches)
            return Work(batches[0].results)
        side.wait_stream(current)
        with torch.cuda.stream(side):
            self._enqueue(comm, side, batches)
            for batch in batches:
                for tensor in batch.buffers:
                    tensor.record_stream(side)
            work = CudaWork(batches, side.record_event(), self.check)
            if batches[0].peer is None:
                work.keep_future()
        return work

    def _enqueue(self, comm: _native.Comm, stream: Any, batches: Sequence[Batch]) -> None:
        try:
            comm.run(stream.cuda_stream, *(call for batch in batches for call in batch.calls))
        except errors.Error:
            self.check()
            raise
        for batch in batches:
            batch.finish()

    def _find_failure(self) -> errors.Error | None:
        try:
            for comm in self.comms():
                comm.poll()
        except errors.UsageError:  # it is closed, and its work was done
            return None
        except errors.Error as error:
            return error
        return None
