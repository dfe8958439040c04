import os
import subprocess
import sys

import pytest

# None of these may help a program to find the checkout or its build.
SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
OPEN_NCCL = """if True:
    import ctypes
    version = ctypes.c_int()
    ctypes.CDLL("elsewhere/libnccl.so").ncclGetVersion(ctypes.byref(version))
    print(version.value)
"""
OPEN_JAX_PLUGIN = "from jax_plugins.rondo_cpu import library; print(library.__file__)"


@pytest.fixture
def output_of(tmp_path):
    """Runs a command outside the checkout, and requires it to succeed."""
    environment = {name: value for name, value in os.environ.items() if name not in SEARCH_PATHS}

    def run(*command, **variables):
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env={**environment, **variables},
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture
def check_command(output_of):
    """`rondo run` preloads the drop-in from under `home`, and the library for JAX on request."""

    def check(command, home):
        maps = output_of(command, "run", "cat", "/proc/self/maps")
        assert f"{home.resolve()}/lib/rondo/libnccl.so.2" in maps
        assert f"{home.resolve()}/lib/librondo.so.0" in maps
        assert output_of(command, "run", sys.executable, "-c", OPEN_NCCL) == "23203\n"
        found = output_of(command, "run", "--jax-cpu", sys.executable, "-c", OPEN_JAX_PLUGIN)
        assert found == f"{home.resolve()}/lib/rondo/jax/jax_plugins/rondo_cpu/library.py\n"

    return check
