"""Registers the backend "rondo" with PyTorch, through its entry points.

Every `import torch` runs this. So it stands outside the package `rondo`, and loads nothing of that
until a group is made.
"""

import os
from typing import Any


def _create(options: Any, backend_options: Any) -> Any:
    from rondo.pytorch import backend

    return backend.create(options, backend_options)


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    if "rondo" not in dist.Backend.backend_list:
        dist.Backend.register_backend("rondo", _create, extended_api=True, devices=["cpu", "cuda"])
    if os.environ.get("RONDO_REPLACE_GLOO", "") not in ("", "0"):
        from _rondo_autoload import gloo

        gloo.replace()
    if os.environ.get("RONDO_TRACE"):
        from _rondo_autoload import steps

        steps.mark()
