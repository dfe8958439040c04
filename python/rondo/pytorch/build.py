"""Compiles the backend against the installed PyTorch, keeps it in a cache, and loads it."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch

import rondo

_MODULE = "rondo.pytorch._backend"
_PACKAGE = Path(rondo.__file__).absolute().parent
_SOURCES = _PACKAGE / "pytorch" / "csrc"
_HEADER = _PACKAGE / "include" / "rondo.h"
_COMPILE_FLAGS = ["-std=c++20", "-O1", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden"]
# These are all loaded before the backend is, so it needs no path to them and can be moved.
_LIBRARIES = ["-l:librondo.so.0", "-ltorch_python", "-ltorch_cpu", "-lc10"]


class BuildError(RuntimeError):
    """The backend is not in the cache, and could not be compiled."""


def _flags() -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
    return [*_COMPILE_FLAGS, abi, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def _digest() -> str:
    """Hashes all that the binary depends on, but for the compiler, which an image may lack."""
    facts = [
        torch.__version__,
        torch.version.git_version,
        torch.version.cuda,
        sysconfig.get_config_var("EXT_SUFFIX"),
        platform.libc_ver(),
        _flags(),
        _LIBRARIES,
    ]
    files = [_HEADER, *sorted(_SOURCES.glob("*.[ch]pp"))]
    facts += [(file.name, file.read_bytes()) for file in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def cached_path() -> Path:
    """Where the backend for this PyTorch is, or will be."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(os.environ.get("RONDO_CACHE_DIR") or Path(caches, "rondo"))
    return cache.absolute() / f"torch-{torch.__version__}-{_digest()}" / "_backend.so"


def find_compiler() -> list[str]:
    """Gives the compiler's command, or names what is missing."""
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise BuildError(
            f"the C++ compiler '{command[0]}' was not found: install g++, or name one in CXX"
        )
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        raise BuildError(f"{header} was not found: install Python's headers, as in python3-dev")
    return command


def _run(command: list[str], scratch: str) -> None:
    result = subprocess.run(
        command,
        env={**os.environ, "TMPDIR": scratch},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode:
        raise BuildError(
            f"the compiler ended with status {result.returncode}:\n"
            f"{shlex.join(command)}\n{result.stdout[:4000]}"
        )


def _compile(target: Path) -> None:
    # This imports setuptools, which is too slow for every start.
    from torch.utils.cpp_extension import include_paths, library_paths

    compiler = [*find_compiler(), *_flags()]
    sys.stderr.write(
        f"Rondo: compiling the backend for PyTorch {torch.__version__}, once, "
        f"into {target.parent}\n"
    )
    sys.stderr.flush()
    # Rondo's folders come first, since a conda prefix may hold another Rondo.
    includes = [f"-I{_HEADER.parent}"]
    includes += [f"-isystem{path}" for path in (*include_paths(), sysconfig.get_path("include"))]
    libraries = [f"-L{path}" for path in (_PACKAGE / "lib", *library_paths())] + _LIBRARIES

    with tempfile.TemporaryDirectory(prefix="build-", dir=target.parent) as scratch:
        # PyTorch's headers are most of the cost, and one translation unit reads them once.
        unit = Path(scratch, "backend.cpp")
        unit.write_text("".join(f'#include "{file}"\n' for file in sorted(_SOURCES.glob("*.cpp"))))
        linked = Path(scratch, target.name)
        _run([*compiler, *includes, str(unit), *libraries, "-o", str(linked)], scratch)
        # The name is the only record of success, so the bytes must reach the disk before it.
        with linked.open("rb") as file:
            os.fsync(file.fileno())
        linked.replace(target)


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Gives whether another process was waited for. The kernel unlocks for a killed one."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            has_waited = False
        except BlockingIOError:
            fcntl.flock(file, fcntl.LOCK_EX)
            has_waited = True
        try:
            yield has_waited
        finally:
            # A child that was forked meanwhile would keep the lock past the close.
            fcntl.flock(file, fcntl.LOCK_UN)


def _compile_once(target: Path) -> None:
    folder = target.parent
    folder.mkdir(parents=True, exist_ok=True)
    failure = folder / "failure.txt"
    with _locked(folder / "lock") as has_waited:
        # Unlike a stat, a listing gets past what an NFS client remembers of a missing file.
        names = os.listdir(folder)
        if target.name in names:
            return
        # Those who waited for a failed build do not each repeat it. A later start does.
        if has_waited and failure.name in names:
            raise BuildError(failure.read_text())
        failure.unlink(missing_ok=True)
        for left_by_killed_build in folder.glob("build-*"):
            shutil.rmtree(left_by_killed_build, ignore_errors=True)
        try:
            _compile(target)
        except BuildError as error:
            failure.write_text(str(error))
            raise


def ensure_built() -> Path:
    """Compiles the backend unless the cache has it, and gives its path."""
    target = cached_path()
    try:
        if not target.exists():
            _compile_once(target)
    except BuildError as error:
        raise BuildError(f"cannot build Rondo's backend for PyTorch: {error}") from None
    except OSError as error:
        raise BuildError(
            f"cannot build Rondo's backend for PyTorch in {target.parent}: {error}. "
            "RONDO_CACHE_DIR chooses another folder"
        ) from None
    return target


@functools.cache
def load() -> ModuleType:
    """Gives the backend's module."""
    spec = importlib.util.spec_from_file_location(_MODULE, ensure_built())
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[_MODULE] = module
    return module
