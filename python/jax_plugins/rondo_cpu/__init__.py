"""Rondo's plugin for JAX on CPUs. `rondo run --jax-cpu` puts it where JAX looks for plugins.

XLA sends its collectives to the library in src/xla, but tells it too little. The plugin adds who
the job's processes are, and which devices form each group.
"""

from typing import Any


def _make_client() -> Any:
    try:
        from . import backend

        return backend.make_client()
    except (ImportError, AttributeError) as error:
        from jax import __version__

        raise RuntimeError(
            f"Rondo does not know the internals of JAX {__version__} ({error}). It has been tested "
            "with 0.10.2 to 0.12.2: use one of those, or run without --jax-cpu"
        ) from error


def initialize() -> None:
    """JAX calls this before it makes its backends. It only logs errors here, so the work waits."""
    from jax.extend.backend import register_backend_factory

    register_backend_factory("cpu", _make_client, priority=0, fail_quietly=False)
