"""pip installs the repository into clean environments. Each case compiles the library anew."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not os.environ.get("RONDO_TEST_PIP"), reason="it is slow and needs PyPI: set RONDO_TEST_PIP=1"
)

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip"]
# With the build folder at one place in the sources, ccache lets both cases share their objects.
SETTINGS = ["-Ccmake.define.RONDO_CUDA=OFF", "-Cbuild-dir=build-wheel"]
# Optimising the arithmetic would take most of the time, and has no bearing on packaging.
SETTINGS.append("-Ccmake.define.CMAKE_C_FLAGS_RELEASE=-Og -DREDUCE_UNSPECIALIZED")
if shutil.which("ccache"):
    SETTINGS.append("-Ccmake.define.CMAKE_C_COMPILER_LAUNCHER=ccache")

ALL_REDUCE = """if True:
    import array, rondo
    with rondo.init() as comm:
        total = comm.all_reduce(array.array("d", [comm.rank + 0.25]))
        if comm.rank == 0:
            print(total[0])
"""
WITH_TORCH = """if True:
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "rondo"
    import rondo
    print(rondo.__file__)
"""


@pytest.fixture
def install(output_of, check_command, tmp_path):
    """Installs into a new environment, runs an all-reduce there, and gives its site-packages."""

    def install_and_check(*arguments):
        output_of(sys.executable, "-m", "venv", "--without-pip", "env")
        python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/rondo"
        output_of(*PIP, "--python", python, "install", *arguments, CCACHE_BASEDIR="/")
        (site,) = {path.resolve() for path in tmp_path.glob("env/lib/python*/site-packages")}
        assert output_of(command, "run", "-n", "2", python, "-c", ALL_REDUCE) == "1.5\n"
        check_command(command, site / "rondo")
        assert (site / "rondo/py.typed").exists()
        for needed_at_first_use in ("include/rondo.h", "pytorch/csrc/module.cpp"):
            assert (site / "rondo" / needed_at_first_use).exists()
        return site

    return install_and_check


def test_a_wheel(install, output_of, tmp_path):
    output_of(*PIP, "wheel", *SETTINGS, "-w", "wheels", ROOT, CCACHE_BASEDIR="/")
    (wheel,) = tmp_path.glob("wheels/*")
    assert wheel.name.startswith("rondo_ccl-")
    assert "-cp311-abi3-" in wheel.name or sys.version_info < (3, 11)
    site = install("--no-index", wheel)
    if importlib.util.find_spec("torch"):
        command = [tmp_path / "env/bin/rondo", "run", "-n", "1", sys.executable, "-c", WITH_TORCH]
        found = output_of(*command, PYTHONPATH=str(site))
        assert found == f"{site}/rondo/__init__.py\n"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_the_git_url(install):
    install(*SETTINGS, f"git+{ROOT.as_uri()}")
