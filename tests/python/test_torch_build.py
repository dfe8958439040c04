"""The backend is compiled once and cached. A tiny module stands in for its slow sources."""

import os
import shutil
from pathlib import Path

import pytest
from forked import wait_until

SOURCE = """
#include <Python.h>
#include <rondo.h>
#include <torch/version.h>
#include "answer.hpp"

extern "C" __attribute__((visibility("default"))) PyObject *PyInit__backend() {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_backend"};
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddStringConstant(module, "version", rondo_version());
    PyModule_AddIntConstant(module, "answer", ANSWER);
    return module;
}
"""
# It notes each call, and goes on only while there is no file named `hold`.
COMPILER = """#!/bin/sh
echo $$ >> {folder}/calls
while [ -e {folder}/hold ]; do sleep 0.05; done
exec c++ "$@"
"""


class Package:
    def __init__(self, folder, build_dir, fork):
        self.folder, self.fork = folder, fork
        self.cache = folder / "a cache"
        self.sources = folder / "site/rondo/pytorch/csrc"
        shutil.copytree(
            build_dir / "python",
            folder / "site",
            ignore=shutil.ignore_patterns("bin", "lib", "csrc", "__pycache__"),
        )
        (folder / "lib").symlink_to(build_dir / "lib")
        (folder / "site/rondo/lib").symlink_to(build_dir / "lib")
        self.sources.mkdir()
        (self.sources / "module.cpp").write_text(SOURCE)
        self.define_answer(1)
        (folder / "compiler").write_text(COMPILER.format(folder=folder))
        (folder / "compiler").chmod(0o755)
        (folder / "calls").touch()
        self.hold = folder / "hold"

    def define_answer(self, text):
        (self.sources / "answer.hpp").write_text(f"#define ANSWER {text}\n")

    def start(self, function, *arguments, **variables):
        defaults = {
            "PYTHONPATH": self.folder / "site",
            "RONDO_CACHE_DIR": self.cache,
            "CXX": self.folder / "compiler",
        }
        return self.fork(function, *arguments, **{**defaults, **variables})

    def compilations(self):
        return len((self.folder / "calls").read_text().split())

    def cached_names(self):
        return sorted(path.name for path in self.cache.glob("*/*"))


@pytest.fixture
def package(tmp_path, build_dir, fork):
    return Package(tmp_path, build_dir, fork)


def expect_answer(answer):
    import rondo
    from rondo.pytorch import build

    assert (build.load().answer, build.load().version) == (answer, rondo.__version__)


def expect_error(pattern):
    from rondo.pytorch import build

    with pytest.raises(build.BuildError, match=pattern):
        build.load()


def count_blocked(children):
    lines = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    blocked = {int(words[5]) for words in lines if words[1] == "->"}
    return len(blocked & {child.process.pid for child in children})


def start_together(package, count, *call):
    """All but one wait for the lock before the compiler goes on."""
    package.hold.touch()
    children = [package.start(*call) for _ in range(count)]
    wait_until(lambda: count_blocked(children) == count - 1)
    package.hold.unlink()
    return children


def test_many_ranks_compile_once_and_one_line_says_so(package):
    children = start_together(package, 4, expect_answer, 1)
    (line,) = "".join(child.output() for child in children).splitlines()
    assert "compiling the backend for PyTorch" in line
    assert str(package.cache) in line
    assert package.start(expect_answer, 1).output() == ""
    assert package.compilations() == 1


def test_new_sources_or_flags_or_another_pytorch_get_a_new_build(package):
    def with_another_pytorch():
        import torch

        torch.version.git_version = "another"
        expect_answer(2)

    package.start(expect_answer, 1).output()
    package.define_answer("2 * FACTOR")
    package.start(expect_answer, 6, CXXFLAGS="-DFACTOR=3").output()
    package.start(expect_answer, 2, CXXFLAGS="-DFACTOR=1").output()
    package.start(with_another_pytorch, CXXFLAGS="-DFACTOR=1").output()
    assert package.compilations() == 4


def test_a_waiting_rank_takes_over_from_a_killed_one(package):
    package.hold.touch()
    first = package.start(expect_answer, 1)
    wait_until(package.compilations)
    second = package.start(expect_answer, 1)
    wait_until(lambda: count_blocked([second]))
    first.process.kill()  # its compiler lives on
    wait_until(lambda: package.compilations() == 2)
    package.hold.unlink()
    second.output()
    assert package.cached_names() == ["_backend.so", "lock"]


def test_waiting_ranks_share_a_failure_and_a_later_start_tries_again(package):
    compiler = package.folder / "compiler"
    working = compiler.read_text()
    compiler.write_text(working.replace('exec c++ "$@"', "echo out of memory; exit 4"))
    for child in start_together(package, 3, expect_error, "(?s)status 4.*out of memory"):
        child.output()
    assert package.compilations() == 1
    compiler.write_text(working)
    package.start(expect_answer, 1).output()
    assert package.cached_names() == ["_backend.so", "lock"]


def test_what_is_missing_is_named(package):
    def without_python_headers():
        import sysconfig

        sysconfig.get_path = lambda _: str(package.folder)
        expect_error("Python.h was not found")

    package.start(expect_error, "compiler 'absent[+][+]' was not found", CXX="absent++").output()
    package.start(expect_error, "compiler 'c[+][+]' was not found", CXX="", PATH="/none").output()
    package.start(without_python_headers).output()
    cache = package.folder / "calls/below"
    package.start(expect_error, f"{cache}.*RONDO_CACHE_DIR", RONDO_CACHE_DIR=cache).output()


def test_a_cache_that_was_built_ahead_needs_no_compiler_and_no_writing(package):
    def run_the_command():
        import runpy
        import sys

        del sys.argv[1:]
        runpy.run_module("rondo.pytorch", run_name="__main__")

    home = package.folder / "home"
    command = package.start(run_the_command, RONDO_CACHE_DIR="", XDG_CACHE_HOME="", HOME=home)
    built = Path(command.output().splitlines()[-1])
    assert built.parents[1] == home / ".cache/rondo"
    built.with_name("lock").unlink()
    os.rename(built.parents[1], package.cache)
    package.start(expect_answer, 1, CXX="absent++").output()
    assert package.cached_names() == ["_backend.so"]
