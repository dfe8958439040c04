"""Keeps Rondo's backends from being filed under Gloo's type.

PyTorch files them so where they replace Gloo, and after `shrink_group`. DDP's logger then casts the
backend to ProcessGroupGloo unchecked, and crashes.
"""

from typing import Any

from torch.distributed import ProcessGroup

_GLOO = ProcessGroup.BackendType.GLOO
_CUSTOM = ProcessGroup.BackendType.CUSTOM


def keep_custom(backend_class: type) -> None:
    register, set_default = ProcessGroup._register_backend, ProcessGroup._set_default_backend

    def is_ours(backend: Any) -> bool:
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
        return isinstance(getattr(backend, "wrapped_pg", backend), backend_class)

    def register_as_custom(group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        if backend_type == _GLOO and is_ours(backend):
            backend_type = _CUSTOM
            if group.name() in ("gloo", "undefined"):
                set_default(group, _CUSTOM)
        register(group, device, backend_type, backend)

    def set_custom_default(group: Any, backend_type: Any) -> None:
        backends = map(group._get_backend, group._device_types)
        is_misfiled = backend_type == _GLOO and any(map(is_ours, backends))
        set_default(group, _CUSTOM if is_misfiled else backend_type)

    ProcessGroup._register_backend = register_as_custom
    ProcessGroup._set_default_backend = set_custom_default
