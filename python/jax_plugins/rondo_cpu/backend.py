"""Makes JAX's CPU backend with Rondo behind it."""

import atexit
import logging
from typing import Any

from jax._src import cache_key, config, distributed, xla_bridge
from jax._src.interpreters.pxla import UnloadedMeshExecutable

from . import groups, library, queues, rewrite

ID_KEY = "rondo/unique_id"

_build_call = UnloadedMeshExecutable.build_unsafe_call
_hash_more = cache_key.custom_hook


def make_client() -> Any:
    job = distributed.global_state
    implementation = config.cpu_collectives_implementation.value
    if job.client is None:
        return xla_bridge.make_cpu_client()
    if implementation != "mpi":
        logging.getLogger(__name__).warning(
            "Rondo is not in use, since the program sets jax_cpu_collectives_implementation to %r",
            implementation,
        )
        return xla_bridge.make_cpu_client()

    _join(job)
    client = xla_bridge.make_cpu_client()
    groups.forget()
    if UnloadedMeshExecutable.build_unsafe_call is _build_call:
        UnloadedMeshExecutable.build_unsafe_call = _prepare_and_build_call
        rewrite.register()
        # The persistent cache must not mix programs that had the passes with those that had not.
        cache_key.custom_hook = lambda: _hash_more() + "rondo"
    atexit.register(_finish_computations)
    return client


def _join(job: Any) -> None:
    """JAX's coordinator carries the id, so any launcher will do, and a rank is a process index."""
    if job.process_id == 0:
        unique_id = library.create_id()
        job.client.key_value_set_bytes(ID_KEY, unique_id)
    else:
        minutes = xla_bridge.cpu_get_global_topology_timeout_minutes.value
        unique_id = job.client.blocking_key_value_get_bytes(ID_KEY, minutes * 60_000)
    library.join(unique_id, job.process_id, job.num_processes)
    if job.process_id == 0:
        job.client.key_value_delete(ID_KEY)


def _prepare_and_build_call(self: Any) -> Any:
    """JAX calls this once for each executable, just before its first run."""
    call = _build_call(self)
    if self.backend.platform != "cpu":
        return call
    devices = list(self.device_list)
    if not groups.prepare(self.backend, self.xla_executable, devices):
        return call
    return queues.keep_in_order(self.backend, devices, call)


def _finish_computations() -> None:
    """Runs before JAX leaves the job. A peer may need a result that this process never awaited."""
    if xla_bridge.backends_are_initialized():
        queues.finish(xla_bridge.get_backend("cpu"))
