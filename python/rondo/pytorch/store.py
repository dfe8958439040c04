"""Makes communicators whose ids pass through a group's Store."""

import math
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed.constants import default_pg_timeout

from rondo import _native, _waiting


def _attempt() -> str:
    """Each of torchrun's agents counts restarts for itself, so only one host can go by that."""
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if is_one_host else "0"


@dataclass
class Rendezvous:
    store: Any
    timeout: timedelta

    def join(self, name: str, rank: int, size: int, device: int) -> _native.Comm:
        # A Store outlives groups and restarts, and their names recur.
        key = f"rondo/{_attempt()}/{name}"
        key += f"/{self.store.add(f'{key}/uses/{rank}', 1)}"
        if rank == 0:
            self.store.set(key, _native.unique_id())
        self.store.wait([key], self.timeout)
        comm = _native.create(self.store.get(key), rank, size, device, None)
        _waiting.ready(comm, self.timeout.total_seconds() or math.inf)
        if self.timeout != default_pg_timeout or "RONDO_TIMEOUT" not in os.environ:
            comm.set_timeout(self.timeout.total_seconds())
        return comm
