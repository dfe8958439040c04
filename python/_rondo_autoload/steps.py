"""Marks a traced job's backward passes and optimizer steps. `rondo analyze` finds steps by them.

Forward passes are not marked, since hooks on all modules would disturb `torch.compile`.
"""

import functools
import itertools
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


def _native() -> Any:
    """A process that never trains, such as torchrun, never loads the library."""
    from rondo import _native

    return _native


class _Iterations:
    """An iteration may step several optimizers. The next has begun when one steps again."""

    def __init__(self) -> None:
        self.number = 0
        self.stepped: set[int] = set()

    def before_step(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if id(optimizer) in self.stepped:
            self.number += 1
            self.stepped.clear()
        _native().range_begin(f"torch.optimizer {self.number}")

    def after_step(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.stepped.add(id(optimizer))
            _native().range_end()


def _mark_backward() -> None:
    backward = torch.autograd.backward
    numbers = itertools.count()

    @functools.wraps(backward)
    def marked(*arguments: Any, **keywords: Any) -> Any:
        # Checkpointing makes backward passes within another.
        if torch._C._current_graph_task_id() >= 0:
            return backward(*arguments, **keywords)
        _native().range_begin(f"torch.backward {next(numbers)}")
        try:
            return backward(*arguments, **keywords)
        finally:
            _native().range_end()

    # Unlike torch.compiler.disable, this does not import the compiler yet.
    torch.autograd.backward = torch._disable_dynamo(marked, recursive=False)


@functools.cache
def mark() -> None:
    iterations = _Iterations()
    register_optimizer_step_pre_hook(iterations.before_step)
    register_optimizer_step_post_hook(iterations.after_step)
    _mark_backward()
