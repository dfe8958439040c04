"""Makes the backends of process groups. Their code is the C++ in csrc."""

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from rondo._cuda import stream_handle
from rondo.pytorch import backend_type, build


@functools.cache
def _module() -> Any:
    module: Any = build.load()
    atexit.register(module.stop_completer)
    backend_type.keep_custom(module.Backend)
    _part_batches(module)
    _shorten_all_reduce(module)
    if "2.14" <= torch.__version__ < "2.15":
        _attach_flight_recorders(module)
    return module


def _shorten_all_reduce(module: Any) -> None:
    """Lets an eager call of the operator skip the dispatcher. It stays an operator in all else."""
    operator = torch.ops.rondo.all_reduce_
    base = type(operator)
    shortcut = module.all_reduce_shortcut(functools.partial(base.__call__, operator))
    operator.__class__ = type(base.__name__, (base,), {"__call__": staticmethod(shortcut)})


def _attach_flight_recorders(module: Any) -> None:
    """Later versions of PyTorch do this themselves, and earlier ones cannot."""
    register = c10d._register_pg_in_world

    def register_and_attach(pg: Any, *arguments: Any, **keywords: Any) -> None:
        register(pg, *arguments, **keywords)
        backends = [pg._get_backend(device) for device in pg._device_types]
        ours = [backend for backend in backends if isinstance(backend, module.Backend)]
        if ours and int(os.environ.get("TORCH_FR_BUFFER_SIZE") or 0) > 0:
            # The hook keeps the group alive.
            ours[0].call_at_end(torch._C._distributed_c10d.FlightRecorderHook.attach(pg).remove)

    c10d._register_pg_in_world = register_and_attach


def _part_batches(module: Any) -> None:
    """As with Gloo, batch_isend_irecv then gives a work for each transfer of a CPU tensor."""
    append = c10d._CoalescingManager.append

    def append_each(manager: Any, work: Any = None) -> None:
        parts = module.parts_of(work) if isinstance(work, c10d.Work) else []
        for part in parts or [work]:
            append(manager, part)

    c10d._CoalescingManager.append = append_each


def register_operators() -> None:
    """Makes `torch.ops.rondo` exist. So does making a group."""
    _module()


def create(options: Any, backend_options: Any = None) -> Any:
    """The creator for `register_backend` with `extended_api`. Rondo has no options of its own."""
    backend = _module().Backend(options.group_rank, options.group_size, options.timeout)
    if not getattr(options, "enable_reconfigure", False):
        ranks = options.global_ranks_in_group
        members = ranks or range(options.group_size)
        backend.connect(options.store, options.group_id, members, not ranks)
    return backend


def stream_marker(group: Any, stream: Any) -> Callable[[str | None], None] | None:
    """For `rondo.trace`: begins and ends ranges on the stream. None if the group uses no GPU."""
    cuda = torch.device("cuda")
    backend: Any = group._get_backend(cuda) if cuda in group._device_types else None
    handle = backend.current_stream() if hasattr(backend, "mark_stream") else None
    if handle is None:
        return None
    return functools.partial(
        backend.mark_stream, handle if stream is None else stream_handle(stream)
    )
