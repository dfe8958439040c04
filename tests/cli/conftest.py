"""Fixtures for the tests of the command."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TIME_LIMIT = 120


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
