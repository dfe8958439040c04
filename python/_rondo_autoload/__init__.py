"""Registers the backend "rondo" with PyTorch, through its entry points.

Every `import torch` runs this. So it stands outside the package `rondo`, and loads nothing of that
until a group is made.
"""

from typing import Any


def _create(options: Any, backend_options: Any) -> Any:
    from rondo.pytorch import backend

    return backend.create(options, backend_options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "rondo" not in dist.Backend.backend_list:
        dist.Backend.register_backend("rondo", _create, extended_api=True, devices=["cpu", "cuda"])
