"""Gives Rondo to programs that ask for Gloo, as RONDO_REPLACE_GLOO says.

PyTorch 2.11 ignores a creator that is registered as "gloo", and libraries such as torchft make
their groups themselves. All of them call the class ProcessGroupGloo, so that is what is replaced.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_SETTING = "RONDO_REPLACE_GLOO"
# The arguments of the group that torch.distributed is making. It gives Gloo only a few of them.
_new_group: ContextVar[Mapping[str, Any]] = ContextVar("new_group")


@functools.cache
def _say_once(line: str) -> None:
    sys.stderr.write(f"{line}\n")
    sys.stderr.flush()


def _has_custom_backend(config: str) -> bool:
    """A group has room for one backend of each type, and Rondo's type is CUSTOM."""
    names = [part.partition(":")[2] for part in config.split(",")]
    return dist.ProcessGroup.BackendType.CUSTOM in map(dist.Backend.backend_type_map.get, names)


def _is_wanted() -> bool:
    setting = os.environ.get(_SETTING, "").lower() or "0"
    if setting not in ("0", "1", "all"):
        raise ValueError(f"{_SETTING} is '{setting}', but it takes 0, 1 or all")
    asked = _new_group.get({}).get("backend", "")
    if setting == "0" or _has_custom_backend(asked):
        return False
    default = dist.get_backend_config() if dist.is_initialized() else asked
    return setting == "all" or "nccl" not in default


@functools.cache
def _can_load() -> bool:
    try:
        from rondo.pytorch import build

        build.load()
    except (ImportError, RuntimeError) as error:
        _say_once(f"Rondo warning: this program stays on Gloo: {error}")
        return False
    return True


def _can_all_load(options: SimpleNamespace) -> bool:
    """Hosts may differ, and a group with some ranks on Gloo and some on Rondo would never meet."""
    members = options.global_ranks_in_group or range(options.group_size)
    keys = {rank: f"rondo/has_backend/{rank}" for rank in members}
    store = options.store
    store.set(keys[members[options.group_rank]], str(int(_can_load())))
    try:
        store.wait(list(keys.values()), options.timeout)
    except RuntimeError as error:
        missing = [rank for rank, key in keys.items() if not store.check([key])]
        if missing:
            raise type(error)(
                f'ranks {missing} of the job did not join group "{options.group_id}". '
                f"All ranks need Rondo and the same {_SETTING}: {error}"
            ) from None
    answers = store.multi_get(list(keys.values()))
    lacking = [rank for rank, answer in zip(keys, answers, strict=True) if answer != b"1"]
    if lacking and _can_load():
        _say_once(f"Rondo warning: a group stays on Gloo, since rank {lacking[0]} has no backend")
    return not lacking


def _create(
    store: Any,
    rank: int,
    size: int,
    timeout: Any = dist.default_pg_timeout,
    enable_reconfigure: bool = False,
    options: Any = None,
) -> Any:
    """Takes the arguments of ProcessGroupGloo, and gives None if the group stays on Gloo."""
    # Options, which may also come in the timeout's place, choose among Gloo's own devices.
    if options is not None or not isinstance(timeout, timedelta) or not _is_wanted():
        return None
    group = _new_group.get({})
    ranks = group.get("global_ranks_in_group", [])
    request = SimpleNamespace(
        store=store,
        group_rank=rank,
        group_size=size,
        timeout=timeout,
        group_id=group.get("group_name", "ProcessGroupGloo"),
        global_ranks_in_group=ranks,
        enable_reconfigure=enable_reconfigure,
    )
    # The ranks of a group that is reconfigured later do not wait for each other here.
    if not (_can_load() if enable_reconfigure else _can_all_load(request)):
        return None

    from rondo import __version__
    from rondo.pytorch import backend

    if (ranks[rank] if ranks else rank) == 0:
        _say_once(f"Gloo interface, served by Rondo {__version__} ({_SETTING}=0 keeps Gloo)")
    return backend.create(request)


def _replacement_for(gloo: Any) -> Any:
    """A subclass, so that Gloo's static members and the program's own subclasses still work."""

    class Chooser(type(gloo)):  # type: ignore[misc]
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            if cls is not replacement:
                return super().__call__(*arguments, **keywords)
            return _create(*arguments, **keywords) or gloo(*arguments, **keywords)

        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is not replacement:
                return bool(super().__instancecheck__(instance))
            module = sys.modules.get("rondo.pytorch._backend")
            return isinstance(instance, (gloo, module.Backend) if module else gloo)

    replacement = Chooser(gloo.__name__, (gloo,), {"__module__": gloo.__module__})
    return replacement


def _noting_arguments(make_group: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make_group)
    def note_and_make(*arguments: Any, **keywords: Any) -> Any:
        token = _new_group.set(inspect.signature(make_group).bind(*arguments, **keywords).arguments)
        try:
            return make_group(*arguments, **keywords)
        finally:
            _new_group.reset(token)

    return note_and_make


@functools.cache
def replace() -> None:
    if dist.is_gloo_available():
        dist.ProcessGroupGloo = c10d.ProcessGroupGloo = _replacement_for(c10d.ProcessGroupGloo)
        c10d._new_process_group_helper = _noting_arguments(c10d._new_process_group_helper)
