"""Fixtures for every folder. RONDO_BUILD_DIR names the build folder."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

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


@pytest.fixture
def two_hosts():
    """Network namespaces with a cable between them. Each lasts while a `cat` awaits its input."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("namespaces need unshare, nsenter and ip")
    with ExitStack() as stack:
        hosts = []
        for number in (1, 2):
            command = ["unshare", "--net", "sh", "-c", "echo made; exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            if not stack.enter_context(holder).stdout.readline():
                pytest.skip("this process may not make network namespaces")
            enter = ["nsenter", "--net", f"--target={holder.pid}"]
            hosts.append(SimpleNamespace(pid=holder.pid, enter=enter, address=f"10.77.0.{number}"))

        def ip(host, line):
            subprocess.run([*host.enter, "ip", *line.split()], check=True, timeout=60)

        ip(hosts[0], f"link add eth0 type veth peer name eth0 netns {hosts[1].pid}")
        for host in hosts:
            ip(host, f"address add {host.address}/24 dev eth0")
            ip(host, "link set lo up")
            ip(host, "link set eth0 up")
        yield hosts
