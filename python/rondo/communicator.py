"""Communicators, and the operations on arrays."""

from __future__ import annotations

import array as typed_array
import operator
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from rondo import _calls, _native, _waiting
from rondo._arrays import View
from rondo._calls import HOST, Op
from rondo._cuda import stream_handle
from rondo._launcher import Launcher
from rondo.errors import ArgumentError, UsageError
from rondo.window import Window
from rondo.work import TaggedWork

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NO_COLOR = -1
_LARGEST_TAG = 2**32 - 1


class MemoryUse(NamedTuple):
    """The GPU memory that a communicator takes on this rank while it is not suspended."""

    suspendable_bytes: int
    persistent_bytes: int
    is_suspended: bool


class TransferOptions(TypedDict, total=False):
    async_op: bool
    """Return a `Work` at once, instead of the result."""
    stream: Any
    """For CUDA arrays. By default, the legacy default stream."""


class Options(TransferOptions, total=False):
    key: str | None
    """Match by this name and not by order."""
    after: Sequence[str]
    """Keys to launch first."""
    priority: int
    """Of the keys that are ready, the highest goes first."""
    once: bool
    """The key is not used again, and is forgotten. Keep its `Work` to name it in `after`."""


def _open(
    array: Any, out: Any, options: TransferOptions, writes: bool = True
) -> tuple[View, View, Any]:
    """Gives views of the input and the output, and the array that will hold the result."""
    stream = stream_handle(options["stream"]) if "stream" in options else 0
    source = View("array", array, writes and out is None, stream)
    if out is None:
        return source, source, array
    target = View("out", out, writes, stream)
    if target.element != source.element:
        raise ArgumentError(f"array holds {source.element.name}, but out {target.element.name}")
    if target.device != source.device:
        raise ArgumentError("array and out are on different devices")
    return source, target, out


class Communicator:
    """One rank's end of a group of processes. `init` and `join` make one.

    An operation works in place on `array`, unless it is given `out`. It returns the array that
    holds the result, or with `async_op=True` a `Work`. Where an array holds a block for each rank,
    the blocks follow each other in memory, whatever its shape.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._rank, self._size = launcher.host.place()

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<rondo.Communicator: rank {self._rank} of {self._size}>"

    def all_reduce(
        self, array: Any, op: Op = "sum", *, out: Any = None, **options: Unpack[Options]
    ) -> Any:
        """Combines the ranks' arrays, and gives every rank the result."""
        source, target, result = _open(array, out, options)
        target.expect(source.count)
        element = source.element
        count = source.count * element.parts
        code = element.operator(op)
        call = (_calls.ALL_REDUCE, source.address, target.address, count, element.type, code, 0)
        return self._launcher.launch(call, source.device, (source, target), result, **options)

    def reduce(
        self,
        array: Any,
        op: Op = "sum",
        root: int = 0,
        *,
        out: Any = None,
        **options: Unpack[Options],
    ) -> Any:
        """Combines the ranks' arrays, and gives `root` the result."""
        views = source, target, _ = _open(array, out, options, self._rank == root)
        target.expect(source.count)
        span = source.address, target.address, source.count
        return self._launch(_calls.REDUCE, span, views, options, op, root)

    def reduce_scatter(
        self, array: Any, op: Op = "sum", *, out: Any = None, **options: Unpack[Options]
    ) -> Any:
        """Combines the ranks' arrays, and gives each rank its block of the result."""
        views = source, target, _ = _open(array, out, options)
        own, count = self._own_block(source, target)
        span = source.address, own, count
        return self._launch(_calls.REDUCE_SCATTER, span, views, options, op)

    def broadcast(self, array: Any, root: int = 0, **options: Unpack[Options]) -> Any:
        """Copies the array of `root` to every rank's."""
        views = view, _, _ = _open(array, None, options, self._rank != root)
        span = view.address, view.address, view.count
        return self._launch(_calls.BROADCAST, span, views, options, root=root)

    def all_gather(
        self,
        array: Any,
        *,
        out: Any = None,
        counts: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Gives every rank all ranks' blocks. With `counts`, those have so many elements each.

        In place, `array` has room for all of them and holds this rank's own.
        """
        views = source, target, _ = _open(array, out, options)
        if counts is None:
            own, count = self._own_block(target, source)
            return self._launch(_calls.ALL_GATHER, (own, target.address, count), views, options)
        sizes = self._check_counts("counts", counts, target)
        if out is None:
            own = target.address + sum(sizes[: self._rank]) * target.element.bytes
        else:
            source.expect(sizes[self._rank])
            own = source.address
        return self._launch(_calls.ALL_GATHER_V, (own, target.address, sizes), views, options)

    def gather(
        self, array: Any, root: int = 0, *, out: Any = None, **options: Unpack[Options]
    ) -> Any:
        """Gives `root` all ranks' blocks.

        On `root` the arguments are as for `all_gather`. Elsewhere `array` is the rank's block.
        """
        is_root = self._rank == root
        views = source, target, _ = _open(array, out if is_root else None, options, is_root)
        own, count = self._own_block(target, source) if is_root else (source.address, source.count)
        return self._launch(_calls.GATHER, (own, target.address, count), views, options, root=root)

    def scatter(
        self, array: Any, root: int = 0, *, out: Any = None, **options: Unpack[Options]
    ) -> Any:
        """Gives each rank its block of the array of `root`.

        The block goes to `out` or, on a rank other than `root` that has none, to `array`.
        """
        if self._rank == root:
            views = source, target, _ = _open(array, out, options, out is not None)
            own, count = self._own_block(source, target)
        else:
            views = source, _, _ = _open(array if out is None else out, None, options)
            own, count = source.address, source.count
        return self._launch(_calls.SCATTER, (source.address, own, count), views, options, root=root)

    def all_to_all(
        self,
        array: Any,
        *,
        out: Any = None,
        counts: Sequence[int] | None = None,
        out_counts: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Sends block r to rank r, and receives block r from it.

        Uneven blocks need both `counts` and `out_counts`.
        """
        source, target, result = _open(array, out, options)
        count: int | tuple[int, ...]
        if counts is None and out_counts is None:
            kind, count = _calls.ALL_TO_ALL, source.block(0, self._size)[1]
            target.expect(source.count)
        else:
            kind = _calls.ALL_TO_ALL_V
            count = self._check_counts("counts", counts, source)
            count += self._check_counts("out_counts", out_counts, target)
        span = source.address, target.address, count
        return self._launch(kind, span, (source, target, result), options)

    def barrier(self, **options: Unpack[Options]) -> Any:
        """Completes on no rank before every rank has reached it."""
        return self._launcher.launch(_calls.BARRIER_CALL, HOST, None, None, **options)

    def send(
        self, array: Any, peer: int, *, tag: int | None = None, **options: Unpack[TransferOptions]
    ) -> Any:
        """Sends meet their receives first in, first out, for each pair of ranks and each tag."""
        views = view, _, _ = _open(array, None, options, writes=False)
        if tag is not None:
            return self._tagged(_calls.SEND_TAGGED, view, array, options, peer, tag)
        return self._transfer(_calls.SEND, (view.address, 0, view.count), views, options, peer)

    def recv(
        self, array: Any, peer: int, *, tag: int | None = None, **options: Unpack[TransferOptions]
    ) -> Any:
        """Receives exactly as many elements as `array` has, from a send with the same tag."""
        views = view, _, _ = _open(array, None, options)
        if peer == _calls.ANY_RANK:
            raise ArgumentError(f"peer is {peer}, which is no rank: recv_any takes any rank's send")
        if tag is not None:
            return self._tagged(_calls.RECV_TAGGED, view, array, options, peer, tag)
        return self._transfer(_calls.RECV, (0, view.address, view.count), views, options, peer)

    def recv_any(self, array: Any, *, tag: int, **options: Unpack[TransferOptions]) -> Any:
        """Like `recv`, from whichever rank sends with that tag. The result is that rank."""
        view, _, _ = _open(array, None, options)
        source = typed_array.array("i", [0])
        return self._tagged(_calls.RECV_TAGGED, view, array, options, _calls.ANY_RANK, tag, source)

    def window(self, array: Any) -> Window:
        """Lets the other ranks put into `array`. Every rank calls it, in the order of its splits.

        The communicator keeps the array alive until the window or the communicator is closed.
        """
        return Window(self._launcher, array)

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Ranks of one color form a communicator, ordered by key and then by rank.

        Every rank calls it. The color None gets None.
        """
        child = self._launcher.host.split(_NO_COLOR if color is None else color, key)
        _waiting.poll(self._launcher.host.poll)
        return None if child is None else self._derive(child)

    def lost_ranks(self) -> list[int]:
        """The ranks that have died, aborted or left, as far as this one knows."""
        return typed_array.array("i", self._launcher.host.lost_ranks()).tolist()

    def shrink(self, excluded: Sequence[int]) -> Communicator:
        """Makes a communicator of the other ranks, which all call this, even after an error.

        This communicator takes no more operations.
        """
        return self._derive(self._launcher.host.shrink(typed_array.array("i", excluded)))

    def suspend(self) -> None:
        """Frees the communicator's GPU memory. Every rank calls it.

        It takes no operations until `resume`.
        """
        for comm in self._launcher.comms():
            comm.suspend()

    def resume(self) -> None:
        """Every rank calls it. If any lacks the memory, all get CudaError and stay suspended."""
        for comm in self._launcher.comms():
            comm.resume()

    def memory(self) -> MemoryUse:
        """The sizes are 0 until the first operation on a CUDA array."""
        return MemoryUse(*self._launcher.comms()[0].memory())

    def close(self) -> None:
        """Waits for this rank's operations, and leaves."""
        for comm in self._launcher.comms():
            _waiting.close(comm)

    def abort(self) -> None:
        """Ends this rank's operations and waits, on every thread, and leaves."""
        for comm in self._launcher.comms():
            comm.abort()

    def __enter__(self) -> Communicator:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self.abort()

    def _comm_and_stream(self, stream: Any) -> tuple[_native.Comm, int] | None:
        """For `rondo.trace`."""
        device = self._launcher.device
        return None if device is None else (device.comm, stream_handle(stream))

    def _derive(self, child: _native.Comm) -> Communicator:
        return Communicator(Launcher(child, self._launcher.name, self._launcher.timeout))

    def _own_block(self, whole: View, part: View) -> tuple[int, int]:
        address, count = whole.block(self._rank, self._size)
        if part is whole:
            return address, count
        part.expect(count)
        return part.address, count

    def _check_counts(self, name: str, counts: Sequence[int] | None, view: View) -> tuple[int, ...]:
        sizes = () if counts is None else tuple(map(operator.index, counts))
        if len(sizes) != self._size or min(sizes) < 0:
            raise ArgumentError(f"{name} must be {self._size} numbers, none of them negative")
        view.expect(sum(sizes))
        return sizes

    def _launch(
        self,
        kind: int,
        span: tuple[int, int, int | tuple[int, ...]],
        views: tuple[View, View, Any],
        options: Any,
        op: Op | None = None,
        root: int = 0,
    ) -> Any:
        """`span` is the input's address, the output's, and the count."""
        view, _, result = views
        element = view.element
        source, target, count = span
        if isinstance(count, tuple):
            count = tuple(each * element.parts for each in count)
        else:
            count *= element.parts
        code = 0 if op is None else element.operator(op)
        call = (kind, source, target, count, element.type, code, root)
        return self._launcher.launch(call, view.device, views, result, **options)

    def _transfer(
        self,
        kind: int,
        span: tuple[int, int, int],
        views: tuple[View, View, Any],
        options: TransferOptions,
        peer: int,
    ) -> Any:
        """Always a request, so that a blocked receive does not keep other threads from sending."""
        work = self._launch(kind, span, views, {**options, "async_op": True}, root=peer)
        return work if options.get("async_op") else work.wait()

    def _tagged(
        self,
        kind: int,
        view: View,
        array: Any,
        options: TransferOptions,
        peer: int,
        tag: int,
        source: typed_array.array[int] | None = None,
    ) -> Any:
        if view.device != HOST:
            raise UsageError("a CUDA array takes no tag: its sends and receives match in order")
        if not 0 <= tag <= _LARGEST_TAG:
            raise ArgumentError(f"tag is {tag}, but must be from 0 to {_LARGEST_TAG}")
        if unknown := options.keys() - TransferOptions.__optional_keys__:
            raise TypeError(f"a tagged transfer takes no option {min(unknown)!r}")
        if kind == _calls.SEND_TAGGED:
            addresses = view.address, 0
        else:
            addresses = 0 if source is None else source.buffer_info()[0], view.address
        element = view.element
        call = (kind, *addresses, view.count * element.parts, element.type, tag, peer)
        host = self._launcher.host
        timeout = host.timeout()
        work = TaggedWork(array, host.start((view, source), call), timeout, source)
        return work if options.get("async_op") else work.wait()


def _connect(launcher: Launcher, device: int | None) -> Communicator:
    if device is not None:
        launcher.connect(device)
    return Communicator(launcher)


def init(
    *, device: int | None = None, name: str | None = None, timeout: float | None = None
) -> Communicator:
    """Joins the ranks that `rondo run`, torchrun, mpirun or Slurm started, or is a single rank.

    The ranks connect their GPUs at their first call with a CUDA array, or here if `device` gives a
    CUDA device's ordinal. `name` shows in messages. `timeout` is in seconds, and replaces
    RONDO_TIMEOUT.
    """
    return _connect(Launcher(_native.create_from_environment(name), name, timeout), device)


def set_encryption(key: str | None) -> None:
    """Encrypts the traffic between hosts, for the ids and communicators that are made afterwards.

    `key` is a random text of at least 32 bytes, the same in all ranks. None drops the key, and
    leaves the choice to RONDO_ENCRYPT.
    """
    _native.set_encryption(key)


def unique_id() -> bytes:
    """Names a communicator for `join`. It holds a secret: give it to the ranks only."""
    return _native.unique_id()


def join(
    id: bytes,
    rank: int,
    size: int,
    *,
    device: int | None = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Communicator:
    """Like `init`, without a launcher. The process that made `id` must live until all have come."""
    return _connect(Launcher(_native.create(id, rank, size, HOST, name), name, timeout), device)
