"""Fixtures for the tests of the command."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TIME_LIMIT = 120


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


@pytest.fixture(scope="session")
def compile_library():
    """Builds a shared library with the drop-in's SONAME from C files and flags."""

    def build(path, *arguments):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2"]
        subprocess.run(
            [*command, f"-I{ROOT / 'include'}", "-o", path, *arguments],
            timeout=TIME_LIMIT,
            check=True,
        )
        return path

    return build
