"""Spans for torch.profiler, named as Gloo's and NCCL's are."""

from collections.abc import Callable

import torch

from rondo.pytorch.batch import Batch
from rondo.pytorch.work import HostWork, Work

is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def launch_in_span(batch: Batch, launch: Callable[[], Work]) -> Work:
    """On the host the span lasts until the work is complete. On a GPU it covers the enqueue."""
    span = torch.autograd._record_function_with_args_enter(f"rondo:{batch.name}", *batch.inputs)
    work = None
    try:
        work = launch()
    finally:
        if isinstance(work, HostWork):
            torch.ops.profiler._call_end_callbacks_on_jit_fut(span, work.get_future())
        else:
            torch.autograd._record_function_with_args_exit(span)
    return work
