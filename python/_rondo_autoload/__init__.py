"""Registers the backend "rondo" with PyTorch, through its entry points.

Every `import torch` runs this. So it stands outside the package `rondo`, and loads nothing of that
until a group is made.
"""

from datetime import timedelta
from typing import Any


def _create_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    from rondo.pytorch.group import ProcessGroupRondo

    return ProcessGroupRondo(store, rank, size, timeout)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "rondo" not in dist.Backend.backend_list:
        dist.Backend.register_backend("rondo", _create_group, devices=["cpu", "cuda"])
