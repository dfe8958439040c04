"""The line that `rondo info` prints. It compiles nothing."""

import torch
import torch.distributed as dist

from rondo.pytorch import build


def _state() -> str:
    if not dist.is_available():
        return "has no torch.distributed"
    if "rondo" not in dist.Backend.backend_list:
        return "does not see the backend: is TORCH_DEVICE_BACKEND_AUTOLOAD=0 set?"
    if build.cached_path().exists():
        return "sees the backend, which is built"
    try:
        build.find_compiler()
    except build.BuildError as error:
        return f"sees the backend, but cannot build it: {error}"
    return "sees the backend; first use builds it, as does `python3 -m rondo.pytorch`"


def describe() -> str:
    return f"{torch.__version__} {_state()}"
