"""The batch for each collective of torch.distributed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rondo import _calls
from rondo.errors import ArgumentError
from rondo.pytorch import pending
from rondo.pytorch.batch import Batch
from rondo.pytorch.reductions import add_reduction

Tensors = Sequence[Tensor]


def _is_even(tensors: Tensors) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return bool(first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr())


@dataclass
class Operations:
    rank: int
    size: int

    def all_reduce(self, tensors: Tensors, op: Any) -> Batch:
        batch = Batch("all_reduce", tensors, tensors)
        for tensor in tensors:
            add_reduction(batch, _calls.ALL_REDUCE, tensor, tensor, op, self.size)
        return batch

    def reduce(self, tensor: Tensor, op: Any, root: int) -> Batch:
        batch = Batch("reduce", [tensor], [tensor])
        result = tensor if root == self.rank else None
        add_reduction(batch, _calls.REDUCE, tensor, result, op, self.size, root)
        return batch

    def broadcast(self, tensor: Tensor, root: int) -> Batch:
        batch = Batch("broadcast", [tensor], [tensor])
        plain = batch.source(tensor) if root == self.rank else batch.target(tensor)
        batch.add(_calls.BROADCAST, plain, plain, plain.numel(), root=root)
        return batch

    def all_gather(self, outputs: Tensors, inputs: Tensors) -> Batch:
        batch = Batch("all_gather", inputs, outputs)
        for output, block in zip(outputs, inputs, strict=True):
            batch.expect("the output", output, block, self.size * block.numel())
            batch.add(_calls.ALL_GATHER, batch.source(block), batch.target(output), block.numel())
        return batch

    def all_gather_lists(self, output_lists: Sequence[Tensors], inputs: Tensors) -> Batch:
        batch = Batch("all_gather", inputs, [each for outputs in output_lists for each in outputs])
        for outputs, block in zip(output_lists, inputs, strict=True):
            self._check_list(batch, outputs, block)
            batch.expect("this rank's output", outputs[self.rank], block, block.numel())
            source = batch.source(block)
            if _is_even(outputs):
                batch.add(_calls.ALL_GATHER, source, self._unpacked(batch, outputs), block.numel())
                continue
            for peer, output in enumerate(outputs):
                batch.send(source, peer)
                batch.recv(output, peer)
        return batch

    def gather(self, output: Tensor, block: Tensor, root: int) -> Batch:
        batch = Batch("gather", [block], [output])
        if root == self.rank:
            batch.expect("the output", output, block, self.size * block.numel())
            output = batch.target(output)
        batch.add(_calls.GATHER, batch.source(block), output, block.numel(), root=root)
        return batch

    def gather_list(self, outputs: Tensors, block: Tensor, root: int) -> Batch:
        batch = Batch("gather", [block], outputs)
        source = target = batch.source(block)
        if root == self.rank:
            self._check_list(batch, outputs, block, block.numel())
            target = self._unpacked(batch, outputs)
        batch.add(_calls.GATHER, source, target, block.numel(), root=root)
        return batch

    def scatter(self, output: Tensor, blocks: Tensors, root: int) -> Batch:
        batch = Batch("scatter", blocks, [output])
        source = target = batch.target(output)
        if root == self.rank:
            self._check_list(batch, blocks, output, output.numel())
            source = self._packed(batch, blocks)
        batch.add(_calls.SCATTER, source, target, output.numel(), root=root)
        return batch

    def reduce_scatter(self, outputs: Tensors, inputs: Tensors, op: Any) -> Batch:
        batch = Batch("reduce_scatter", inputs, outputs)
        for output, whole in zip(outputs, inputs, strict=True):
            batch.expect("the input", whole, output, self.size * output.numel())
            add_reduction(batch, _calls.REDUCE_SCATTER, whole, output, op, self.size)
        return batch

    def reduce_scatter_list(self, output: Tensor, blocks: Tensors, op: Any) -> Batch:
        batch = Batch("reduce_scatter", blocks, [output])
        self._check_list(batch, blocks, output)
        batch.expect("this rank's input", blocks[self.rank], output, output.numel())
        if _is_even(blocks):
            whole = self._packed(batch, blocks)
            add_reduction(batch, _calls.REDUCE_SCATTER, whole, output, op, self.size)
            return batch
        for root, block in enumerate(blocks):
            result = output if root == self.rank else None
            add_reduction(batch, _calls.REDUCE, block, result, op, self.size, root)
        return batch

    def all_to_all(
        self, output: Tensor, whole: Tensor, output_rows: list[int], input_rows: list[int]
    ) -> Batch:
        batch = Batch("all_to_all", [whole], [output])
        source = batch.copy_of(whole) if _shares_memory(whole, output) else batch.source(whole)
        target = batch.target(output)
        sent = self._split(source, input_rows, "input")
        received = self._split(target, output_rows, "output")
        if output_rows or input_rows:
            self._exchange(batch, received, sent)
        else:
            batch.expect("the output", output, whole, whole.numel())
            batch.add(_calls.ALL_TO_ALL, source, target, sent[0].numel())
        return batch

    def all_to_all_lists(self, outputs: Tensors, inputs: Tensors) -> Batch:
        batch = Batch("all_to_all", inputs, outputs)
        written = {output.untyped_storage().data_ptr() for output in outputs}
        sources = [
            batch.copy_of(block) if block.untyped_storage().data_ptr() in written else block
            for block in inputs
        ]
        self._exchange(batch, outputs, sources)
        return batch

    def _exchange(self, batch: Batch, outputs: Tensors, inputs: Tensors) -> None:
        self._check_list(batch, inputs, batch.buffers[0])
        self._check_list(batch, outputs, batch.buffers[0])
        for peer in range(self.size):
            batch.send(inputs[peer], peer)
            batch.recv(outputs[peer], peer)

    def _split(self, tensor: Tensor, rows: list[int], what: str) -> Tensors:
        length = len(tensor) if tensor.dim() else 0
        rows = rows or [length // self.size] * self.size
        if not tensor.dim() or len(rows) != self.size or sum(rows) != length or min(rows) < 0:
            raise ArgumentError(
                f"all_to_all: the {what} has {length} rows, "
                f"which do not split as {rows} among {self.size} ranks"
            )
        blocks: Tensors = tensor.detach().split(rows)
        return blocks

    def _check_list(
        self, batch: Batch, tensors: Tensors, like: Tensor, count: int | None = None
    ) -> None:
        if len(tensors) != self.size:
            raise ArgumentError(
                f"{batch.name}: a list has {len(tensors)} tensors, but there are {self.size} ranks"
            )
        for index, tensor in enumerate(tensors):
            expected = tensor.numel() if count is None else count
            batch.expect(f"tensor {index} of a list", tensor, like, expected)

    def _packed(self, batch: Batch, blocks: Tensors) -> Tensor:
        whole = batch.scratch(blocks[0], self.size, blocks[0].numel())
        with torch.no_grad():
            for row, block in zip(whole, blocks, strict=True):
                pending.await_writer(block)
                row.view(block.shape).copy_(block)
        return whole

    def _unpacked(self, batch: Batch, outputs: Tensors) -> Tensor:
        whole = batch.scratch(outputs[0], self.size, outputs[0].numel())
        for output, row in zip(outputs, whole, strict=True):
            batch.copy_back(output, row)
        return whole
