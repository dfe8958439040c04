"""Turns one operation of torch.distributed into the library's calls, and copies around them."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rondo import _calls
from rondo._calls import Call, Element
from rondo.errors import ArgumentError, UsageError
from rondo.pytorch import pending

CPU = torch.device("cpu")


@functools.cache
def element_of(dtype: torch.dtype) -> Element:
    return _calls.element_named(str(dtype).removeprefix("torch."), dtype.itemsize)


def is_plain(tensor: Tensor) -> bool:
    """Says whether the tensor's memory is its elements, in order."""
    return (
        tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
    )


class Batch:
    """Calls that run together, then `steps` that bring their outputs to the user's tensors."""

    def __init__(self, name: str, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self.name = name
        self.inputs = inputs
        self.results = list(results)
        self.buffers = [*inputs] if inputs is results else [*inputs, *results]
        self.device = self.buffers[0].device if self.buffers else CPU
        self.peer: int | None = None  # of a send or receive
        self.timeout: float | None = None  # in place of the group's
        self.calls: list[Call] = []
        self.steps: list[Callable[[], object]] = []
        self.has_copy_back = False
        for tensor in self.buffers:
            if tensor.device != self.device:
                raise ArgumentError(f"{name}: tensors are on {self.device} and {tensor.device}")
            if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
                raise UsageError(f"{name}: Rondo takes no sparse, nested or quantized tensors")
        pending.await_copies_back(self.buffers)

    def scratch(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or like.dtype, device=like.device)
        self.buffers.append(tensor)
        return tensor

    def copy_of(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        pending.await_writer(tensor)
        return self.scratch(tensor, *tensor.shape, dtype=dtype).copy_(tensor.detach())

    def source(self, tensor: Tensor) -> Tensor:
        """Plain memory with the tensor's values."""
        return tensor if is_plain(tensor) else self.copy_of(tensor)

    def target(self, tensor: Tensor, keeps_values: bool = False) -> Tensor:
        """Plain memory whose values will end up in the tensor."""
        if is_plain(tensor):
            return tensor
        staged = self.copy_of(tensor) if keeps_values else self.scratch(tensor, *tensor.shape)
        self.copy_back(tensor, staged)
        return staged

    def copy_back(self, tensor: Tensor, values: Tensor) -> None:
        self.has_copy_back = True
        self.steps.append(lambda: tensor.copy_(values.view(tensor.shape)))

    def expect(self, what: str, tensor: Tensor, like: Tensor, count: int) -> None:
        if tensor.dtype != like.dtype or tensor.numel() != count:
            raise ArgumentError(
                f"{self.name}: {what} has {tensor.numel()} elements of {tensor.dtype}, "
                f"but must have {count} of {like.dtype}"
            )

    def add(
        self,
        kind: int,
        source: Tensor,
        target: Tensor,
        count: int,
        op: int | bytes = 0,
        root: int = 0,
    ) -> None:
        element = element_of(source.dtype)
        addresses = self._address(source), self._address(target)
        self.calls.append((kind, *addresses, count * element.parts, element.type, op, root))

    def send(self, tensor: Tensor, peer: int) -> None:
        source = self.source(tensor)
        self.add(_calls.SEND, source, source, source.numel(), root=peer)

    def recv(self, tensor: Tensor, peer: int) -> None:
        target = self.target(tensor)
        self.add(_calls.RECV, target, target, target.numel(), root=peer)

    def finish(self) -> None:
        """Runs the steps. Only this mode may write any tensor, whatever thread it is on."""
        if self.steps:
            with torch.inference_mode():
                for step in self.steps:
                    step()

    def _address(self, tensor: Tensor) -> int:
        address: int = tensor.data_ptr()
        if address or not tensor.numel():
            return address
        if hasattr(tensor, "trigger_wait"):  # the pending result of a functional collective
            return self._address(tensor.trigger_wait())
        raise ArgumentError(f"{self.name}: a {type(tensor).__name__} has no memory of its own")
