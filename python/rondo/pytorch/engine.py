"""Runs a group's batches on the communicator that suits each."""

import itertools
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor

from rondo import _calls, _native, _waiting
from rondo.errors import ArgumentError, MismatchError, UsageError
from rondo.pytorch.batch import CPU, Batch
from rondo.pytorch.cuda import CudaEngine
from rondo.pytorch.profiling import is_profiling, launch_in_span
from rondo.pytorch.store import Rendezvous
from rondo.pytorch.work import HostWork, JoinedWork, Work


class Engine:
    def __init__(
        self, rendezvous: Rendezvous, rank: int, size: int, before_cuda: Callable[[], None]
    ) -> None:
        self._before_cuda = before_cuda
        self.rendezvous = rendezvous
        self._rank = rank
        self._size = size
        self.host = rendezvous.join("host", rank, size, _calls.HOST)
        # Uneven collectives are made of sends, which the user's receives must not catch.
        self._host_transfers = rendezvous.join("host-transfers", rank, size, _calls.HOST)
        self._cuda: CudaEngine | None = None
        self._coalesced: list[Work] | None = None
        self._deferred: list[Batch] = []

    def cuda(self, device: torch.device) -> CudaEngine:
        if device.type != "cuda":
            raise UsageError(f"Rondo takes CPU and CUDA tensors, not those on {device}")
        if self._cuda is None:
            self.host.poll()  # the group may have ended
            self._before_cuda()
            self._cuda = CudaEngine(self.rendezvous, self._rank, self._size, device)
        if device != self._cuda.device:
            raise ArgumentError(f"a tensor is on {device}, but this rank uses {self._cuda.device}")
        return self._cuda

    def cuda_collectives(self) -> _native.Comm | None:
        return self._cuda.collectives() if self._cuda else None

    def launch(self, batch: Batch, is_async: bool) -> Work:
        if is_profiling():
            work = launch_in_span(batch, lambda: self._launch(batch, is_async))
        else:
            work = self._launch(batch, is_async)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _launch(self, batch: Batch, is_async: bool) -> Work:
        if batch.device != CPU:
            return self.cuda(batch.device).launch([batch], is_async)
        if not is_async:
            self.host.run(0, *batch.calls)
            batch.finish()
            return Work(batch.results)
        comm = self.host if batch.peer is None else self._host_transfers
        if batch.timeout is None:
            request = comm.start(batch.buffers, *batch.calls)
        else:
            request = comm.start_with_timeout(batch.timeout, batch.buffers, *batch.calls)
        work = HostWork(batch, request)
        if batch.has_copy_back:
            work.get_future()  # so that the outputs arrive even if nobody waits
        return work

    def transfer(self, kind: int, tensor: Tensor, peer: int, tag: int) -> Work | None:
        """Gives None for one that waits for the end of coalescing."""
        is_send = kind == _calls.SEND
        batch = Batch("send" if is_send else "recv", [tensor], [tensor])
        batch.peer = peer
        if not 0 <= peer < self._size:
            raise ArgumentError(f"{batch.name}: there is no rank {peer} among {self._size}")
        add = batch.send if is_send else batch.recv
        if tensor.is_cpu:
            label = torch.tensor(tag, dtype=torch.int64, device="cpu")
            batch.buffers.append(label)
            add(label, peer)
            add(tensor, peer)
            if not is_send:
                batch.steps.append(lambda: _check_tag(int(label), tag, peer))
            return self.launch(batch, is_async=True)
        if tag != 0:
            raise UsageError(f"{batch.name}: a CUDA tensor cannot have a tag")
        add(tensor, self.cuda(batch.device).rank_in_pair(peer))
        if self._coalesced is None:
            return self.launch(batch, is_async=True)
        self._deferred.append(batch)
        return None

    @property
    def is_coalescing(self) -> bool:
        return self._coalesced is not None

    def start_coalescing(self) -> None:
        self._coalesced, self._deferred = [], []

    def cancel_coalescing(self) -> None:
        self._coalesced, self._deferred = None, []

    def end_coalescing(self) -> Work:
        works, deferred = self._coalesced or [], self._deferred
        self.cancel_coalescing()
        # All ranks take their pairs in one order, so none waits for another in a circle.
        deferred.sort(key=lambda batch: batch.peer or 0)
        for _, batches in itertools.groupby(deferred, key=lambda batch: batch.peer):
            works.append(self._launch_together(list(batches)))
        return JoinedWork(works)

    def _launch_together(self, batches: list[Batch]) -> Work:
        engine = self.cuda(batches[0].device)
        if is_profiling():
            return launch_in_span(batches[0], lambda: engine.launch(batches, is_async=True))
        return engine.launch(batches, is_async=True)

    def barrier(self, is_async: bool, timeout: timedelta | None) -> Work:
        """Like NCCL's, it also waits for the work on the current stream."""
        if self._cuda is not None:
            _waiting.poll(self._is_stream_idle)
        batch = Batch("barrier", [], [])
        batch.calls.append(_calls.BARRIER_CALL)
        if timeout is None:
            return self.launch(batch, is_async)
        batch.timeout = timeout.total_seconds()  # which only a request can have
        work = self.launch(batch, is_async=True)
        if not is_async:
            work.wait()
        return work

    def _is_stream_idle(self) -> bool:
        assert self._cuda is not None
        is_idle: bool = torch.cuda.current_stream(self._cuda.device).query()
        self._cuda.check()
        return is_idle

    def set_timeout(self, timeout: timedelta) -> None:
        self.rendezvous.timeout = timeout
        for comm in self._comms():
            comm.set_timeout(timeout.total_seconds())

    def close(self) -> None:
        try:
            for comm in self._comms():
                _waiting.close(comm)
        finally:
            self.abort()

    def abort(self) -> None:
        for comm in self._comms():
            comm.abort()

    def _comms(self) -> list[_native.Comm]:
        return [*(self._cuda.comms() if self._cuda else []), self.host, self._host_transfers]


def _check_tag(received: int, expected: int, peer: int) -> None:
    if received != expected:
        raise MismatchError(
            f"recv: rank {peer} sent tag {received} where tag {expected} was expected; "
            "Rondo matches sends and receives in order"
        )
