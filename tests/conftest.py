"""Fixtures for every folder. RONDO_BUILD_DIR names the build folder."""

import os
import subprocess
from pathlib import Path

import pytest

# A unique id opens a port, which tests keep on loopback.
os.environ["NCCL_SOCKET_IFNAME"] = "lo"

BUILD_DIR = (
    Path(__file__).resolve().parents[1] / os.environ.get("RONDO_BUILD_DIR", "build")
).resolve()
# All tests share one compilation of the PyTorch backend.
os.environ.setdefault("RONDO_CACHE_DIR", str(BUILD_DIR / "cache"))

TIME_LIMIT = 120


@pytest.fixture(scope="session")
def build_dir():
    return BUILD_DIR


@pytest.fixture(scope="session")
def rondo_path(build_dir):
    path = build_dir / "bin" / "rondo"
    assert path.exists(), f"{path} is missing: run make first"
    return path


@pytest.fixture(scope="session")
def rondo(rondo_path):
    """Runs the command to its end and returns the CompletedProcess. `env` adds variables."""

    def run(*arguments, env=None, **options):
        return subprocess.run(
            [rondo_path, *map(str, arguments)],
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT,
            check=False,
            **options,
        )

    return run
