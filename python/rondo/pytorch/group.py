"""The ProcessGroup. PyTorch's Python calls these methods directly, and its C++ by their names."""

import inspect
import sys
from collections.abc import Sequence
from datetime import timedelta
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from rondo import _calls, _native
from rondo._cuda import stream_handle
from rondo.errors import UsageError
from rondo.pytorch import pending
from rondo.pytorch.batch import element_of, is_plain
from rondo.pytorch.engine import Engine
from rondo.pytorch.operations import Operations, Tensors
from rondo.pytorch.profiling import is_profiling
from rondo.pytorch.reductions import OPS
from rondo.pytorch.store import Rendezvous
from rondo.pytorch.work import Work

NAME = "rondo"

_BATCH_CODE = inspect.unwrap(dist.batch_isend_irecv).__code__
_BATCH_DEPTH = 5


def _only(items: Any) -> Any:
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise UsageError(f"a rank passes one tensor or list to a call, not {len(items)}")
    return items[0]


def _options(given: Any, kind: Any, root: int | None = None, op: Any = None) -> Any:
    """A ProcessGroup's methods also take a root or an operator in place of options, or nothing."""
    if hasattr(given, "asyncOp"):
        if getattr(given, "config", None) is not None:
            raise UsageError("Rondo takes no config for a single collective")
        return given
    options = kind()
    for value in (given, root, op):
        if isinstance(value, int):
            options.rootRank = value
        elif value is not None:
            options.reduceOp = value
    return options


def _enclosing_batch() -> tuple[list[dist.P2POp], dist.P2POp] | None:
    """The transfers of the calling batch_isend_irecv, and the one in hand.

    PyTorch 2.11 announces a batch only to groups written in C++. On a GPU, a send and a receive
    that are launched apart can wait for each other, so this looks up the stack instead.
    """
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_BATCH_DEPTH):
        if frame is None:
            break
        if frame.f_code is _BATCH_CODE:
            return frame.f_locals["p2p_op_list"], frame.f_locals["p2p_op"]
        frame = frame.f_back
    return None


def _save_overwritten(transfers: list[dist.P2POp]) -> dict[dist.P2POp, Tensor]:
    """Copies what a batch sends from a storage that it also receives into."""
    written = {pending.storage_of(each.tensor) for each in transfers if each.op is dist.irecv}
    return {
        each: each.tensor.detach().clone()
        for each in transfers
        if each.op is dist.isend and pending.storage_of(each.tensor) in written
    }


class ProcessGroupRondo(dist.ProcessGroup):
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._name = self._description = ""
        self._operations = Operations(rank, size)
        self._engine = Engine(Rendezvous(store, timeout), rank, size, self._check_serves_cuda)
        self._left_in_batch = 0
        self._saved_sends: dict[dist.P2POp, Tensor] = {}

    # ---- Collectives. A method has as many names as PyTorch's versions give it. ----

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Work:
        if type(opts) is c10d.AllreduceOptions and not opts.asyncOp:
            work = self._all_reduce_directly(tensors, opts)
            if work is not None:
                return work
        return self.allreduce_coalesced([_only(tensors)], op if opts is None else opts)

    def _all_reduce_directly(self, tensors: Tensors, opts: Any) -> Work | None:
        """The commonest call, at a fraction of a batch's cost. Gives None for any other."""
        tensor = _only(tensors)
        if type(tensor) is not Tensor or not tensor.is_cpu or not is_plain(tensor):
            return None
        element = element_of(tensor.dtype)
        op = element.ops.get(OPS.get(int(opts.reduceOp.op), ""))
        if op is None or is_profiling() or getattr(opts, "config", None) is not None:
            return None
        pending.await_copies_back([tensor])
        address = tensor.data_ptr()
        count = tensor.numel() * element.parts
        self._engine.host.run(0, (_calls.ALL_REDUCE, address, address, count, element.type, op, 0))
        return Work([tensor])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        opts = _options(opts, c10d.AllreduceOptions)
        batch = self._operations.all_reduce(tensors, opts.reduceOp)
        return self._engine.launch(batch, opts.asyncOp)

    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = None, *, root: int | None = None
    ) -> Work:
        opts = _options(opts, c10d.ReduceOptions, root, op)
        batch = self._operations.reduce(_only(tensors), opts.reduceOp, opts.rootRank)
        return self._engine.launch(batch, opts.asyncOp)

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int | None = None) -> Work:
        opts = _options(opts, c10d.BroadcastOptions, root)
        batch = self._operations.broadcast(_only(tensors), opts.rootRank)
        return self._engine.launch(batch, opts.asyncOp)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        opts = _options(opts, c10d.AllgatherOptions)
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._engine.launch(self._operations.all_gather_lists(outputs, inputs), opts.asyncOp)

    def allgather_coalesced(
        self, outputs_by_rank: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather(list(zip(*outputs_by_rank, strict=True)), inputs, opts)

    def all_gather_single(self, output: Tensor, block: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [block], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        opts = _options(opts, c10d.AllgatherOptions)
        return self._engine.launch(self._operations.all_gather(outputs, inputs), opts.asyncOp)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def gather(
        self, outputs: Any, inputs: Any, opts: Any = None, *, root: int | None = None
    ) -> Work:
        opts = _options(opts, c10d.GatherOptions, root)
        if outputs and not isinstance(inputs, Tensor):
            outputs = _only(outputs)
        batch = self._operations.gather_list(outputs, _only(inputs), opts.rootRank)
        return self._engine.launch(batch, opts.asyncOp)

    def gather_single(self, output: Tensor, block: Tensor, opts: Any = None) -> Work:
        opts = _options(opts, c10d.GatherOptions)
        batch = self._operations.gather(output, block, opts.rootRank)
        return self._engine.launch(batch, opts.asyncOp)

    gather_into_tensor = gather_single

    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, *, root: int | None = None
    ) -> Work:
        opts = _options(opts, c10d.ScatterOptions, root)
        if inputs and not isinstance(outputs, Tensor):
            inputs = _only(inputs)
        batch = self._operations.scatter(_only(outputs), inputs, opts.rootRank)
        return self._engine.launch(batch, opts.asyncOp)

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, *, op: Any = None
    ) -> Work:
        opts = _options(opts, c10d.ReduceScatterOptions, op=op)
        blocks = inputs if isinstance(outputs, Tensor) else _only(inputs)
        batch = self._operations.reduce_scatter_list(_only(outputs), blocks, opts.reduceOp)
        return self._engine.launch(batch, opts.asyncOp)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        opts = _options(opts, c10d.ReduceScatterOptions)
        batch = self._operations.reduce_scatter(outputs, inputs, opts.reduceOp)
        return self._engine.launch(batch, opts.asyncOp)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        opts = _options(opts, c10d.AllToAllOptions)
        return self._engine.launch(self._operations.all_to_all_lists(outputs, inputs), opts.asyncOp)

    def all_to_all_single(
        self,
        output: Tensor,
        whole: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        opts = _options(opts, c10d.AllToAllOptions)
        rows = [int(each) for each in output_rows], [int(each) for each in input_rows]
        return self._engine.launch(self._operations.all_to_all(output, whole, *rows), opts.asyncOp)

    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        opts = _options(opts, c10d.BarrierOptions)
        has_timeout = opts.timeout > timedelta(0) and opts.timeout != c10d.BarrierOptions().timeout
        return self._engine.barrier(opts.asyncOp, opts.timeout if has_timeout else None)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._engine.barrier(is_async=False, timeout=timeout)

    # ---- Sends and receives ----

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._transfer(_calls.SEND, _only(tensors), peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._transfer(_calls.RECV, _only(tensors), peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work | None:
        if self.size() != 2:
            raise UsageError("recv: Rondo cannot receive from any of several ranks; give src")
        return self._transfer(_calls.RECV, _only(tensors), 1 - self.rank(), tag)

    def _transfer(self, kind: int, tensor: Tensor, peer: int, tag: int) -> Work | None:
        if batch := _enclosing_batch():
            transfers, transfer = batch
            if transfer is transfers[0]:
                self._saved_sends = _save_overwritten(transfers)
            tensor = self._saved_sends.pop(transfer, tensor)
            if tensor.is_cuda and not self._engine.is_coalescing:
                self._left_in_batch = len(transfers) - transfers.index(transfer)
                self._engine.start_coalescing()
        try:
            work = self._engine.transfer(kind, tensor, peer, tag)
        except BaseException:
            self._left_in_batch = 0
            self._engine.cancel_coalescing()
            raise
        if not self._left_in_batch:
            return work
        self._left_in_batch -= 1
        return None if self._left_in_batch else self._engine.end_coalescing()

    def _start_coalescing(self, device: torch.device) -> None:
        self._engine.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self._engine.end_coalescing()

    start_coalescing = _start_coalescing
    end_coalescing = _end_coalescing
    recvAnysource = recv_anysource

    # ---- The group's life ----

    def split_group(
        self, ranks: list[int], timeout: timedelta | None = None, **details: Any
    ) -> "ProcessGroupRondo | None":
        if self.rank() not in ranks:
            return None
        name = details["group_name"]
        store = dist.PrefixStore(f"{name}/", self.get_group_store())
        timeout = timeout or self._engine.rendezvous.timeout
        child = ProcessGroupRondo(store, ranks.index(self.rank()), len(ranks), timeout)
        child.setGroupName(name)
        child.setGroupDesc(details.get("group_desc") or "")
        return child

    def _check_serves_cuda(self) -> None:
        """PyTorch drops a group's other backends once one of them is a ProcessGroup."""
        config = dist.distributed_c10d._world.pg_backend_config.get(self, f"cuda:{NAME}")
        if f"cuda:{NAME}" not in config:
            raise UsageError(
                f'the backend "{config}" cannot take CUDA tensors: '
                f'use "{NAME}" alone, or a group for each backend'
            )

    def _comm_and_stream(self, stream: Any) -> tuple[_native.Comm, int] | None:
        """For `rondo.trace`."""
        comm = self._engine.cuda_collectives()
        if comm is None:
            return None
        return comm, stream_handle(torch.cuda.current_stream() if stream is None else stream)

    def set_timeout(self, timeout: timedelta) -> None:
        self._engine.set_timeout(timeout)

    def shutdown(self) -> None:
        self._engine.close()

    def abort(self) -> None:
        self._engine.abort()

    # ---- What PyTorch otherwise asks of a group's backends, which are C++ objects ----

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._engine.rendezvous.store

    _get_backend_name = getBackendName

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes a group that has any, PyTorch attaches its flight recorder to C++ backends.
        is_made = self in dist.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if is_made else []

    def _get_backend(self, device: torch.device) -> Any:
        return SimpleNamespace(
            name=self.getBackendName,
            options=SimpleNamespace(_timeout=self._engine.rendezvous.timeout),
            # As with Gloo, a batch of CPU transfers gives a Work for each.
            supports_coalescing=device.type == "cuda",
            supports_splitting=True,
            supports_shrinking=False,
            supports_tensor_alloc=lambda _: False,
            _supports_time_estimate=False,
            eager_connect_single_device=self._connect,
        )

    def _connect(self, device: torch.device) -> None:
        if device.type != "cpu":
            self._engine.cuda(device).connect(None)
