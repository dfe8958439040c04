"""PyTorch's operators and types that the library lacks, in terms of those that it has."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from rondo import _calls
from rondo.errors import ArgumentError
from rondo.pytorch.batch import Batch, element_of

OPS = {
    int(ReduceOp.SUM): "sum",
    int(ReduceOp.PRODUCT): "prod",
    int(ReduceOp.MAX): "max",
    int(ReduceOp.MIN): "min",
    int(ReduceOp.AVG): "avg",
}
_PREMUL_SUM = int(ReduceOp.PREMUL_SUM)
_BITWISE = {
    int(ReduceOp.BAND): torch.bitwise_and,
    int(ReduceOp.BOR): torch.bitwise_or,
    int(ReduceOp.BXOR): torch.bitwise_xor,
}


def _operator(op: Any, code: int, dtype: torch.dtype) -> int | bytes:
    if code != _PREMUL_SUM:
        return element_of(dtype).operator(OPS.get(code) or op.op.name)
    if not dtype.is_floating_point:
        raise ArgumentError(f"PREMUL_SUM takes floating-point tensors, not {dtype}")
    factor = op.__getstate__()[1]
    scalar = torch.tensor([float(factor)], dtype=torch.float64, device="cpu").to(dtype)
    return bytes(scalar.view(torch.uint8).tolist())


def _add_bitwise(
    batch: Batch, kind: int, source: Tensor, result: Tensor | None, op: Any, size: int, root: int
) -> None:
    """Brings all ranks' parts together, and lets PyTorch combine them."""
    if source.is_floating_point() or source.is_complex():
        raise ArgumentError(f"{op.op.name} takes integer or bool tensors, not {source.dtype}")
    count = source.numel() // size if kind == _calls.REDUCE_SCATTER else source.numel()
    mover = {
        _calls.ALL_REDUCE: _calls.ALL_GATHER,
        _calls.REDUCE_SCATTER: _calls.ALL_TO_ALL,
        _calls.REDUCE: _calls.GATHER,
    }[kind]
    parts = batch.scratch(source, 0 if result is None else size, count)
    batch.add(mover, batch.source(source), parts, count, root=root)
    if result is not None and count:
        rows = parts.view(torch.uint8)
        combine = _BITWISE[int(op.op)]
        batch.steps.append(
            lambda: functools.reduce(lambda left, right: combine(left, right, out=left), rows)
        )
        batch.copy_back(result, parts[0])


def add_reduction(
    batch: Batch,
    kind: int,
    source: Tensor,
    result: Tensor | None,
    op: Any,
    size: int,
    root: int = 0,
) -> None:
    """`result` is None on a rank that gets none."""
    code = int(op.op)
    if code in _BITWISE:
        _add_bitwise(batch, kind, source, result, op, size, root)
        return
    count = (source if result is None else result).numel()
    if not element_of(source.dtype).ops:
        wider = torch.float32 if source.is_floating_point() else torch.int32
        staged = target = batch.copy_of(source, wider)
        if result is not None:
            target = batch.scratch(staged, count)
            batch.copy_back(result, target)
    elif result is source:
        staged = target = batch.target(source, keeps_values=True)
    else:
        staged = batch.source(source)
        target = staged if result is None else batch.target(result)
    batch.add(kind, staged, target, count, _operator(op, code, staged.dtype), root)
