"""`make run`, on the command that is already built. A script stands in for CMake."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CMAKE = """#!/bin/sh
echo "cmake was given: $*"
case "$*" in $FAILING) echo "a.c:1: error: it does not compile"; exit 1;; esac
"""


@pytest.fixture
def make_run(rondo_path, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/rondo").symlink_to(rondo_path)
    (tmp_path / "cmake").write_text(CMAKE)
    (tmp_path / "cmake").chmod(0o755)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}

    def run(failing):
        return subprocess.run(
            ["make", "run", f"BUILD={tmp_path}"],
            cwd=ROOT,
            env={**inherited, **variables, "FAILING": failing},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )

    return run


def test_it_builds_only_the_command_and_prints_little_but_the_table(make_run, tmp_path):
    result = make_run(failing="nothing")
    assert result.returncode == 0, result.stderr
    assert "# Out of bounds values : 0 OK" in result.stdout
    assert "cmake" not in result.stdout + result.stderr
    assert len((result.stdout + result.stderr).splitlines()) <= 24
    [build] = [
        line for line in (tmp_path / "run.log").read_text().splitlines() if "--build" in line
    ]
    assert build.endswith("--target rondo_command")


@pytest.mark.parametrize("failing", ["-S*", "--build*"])
def test_an_error_of_the_build_is_shown(make_run, failing):
    result = make_run(failing)
    assert result.returncode != 0
    assert "a.c:1: error: it does not compile" in result.stderr
    assert "all_reduce" not in result.stdout
