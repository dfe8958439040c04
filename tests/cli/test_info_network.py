"""The choice of a network plugin, and the topology, as `rondo info` reports them."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MACHINE = ROOT / "tests/data/two_packages.xml"

# Eight GPUs, of which the seventh has less memory. Weak stubs supply the other calls.
EIGHT_GPUS = """
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuDeviceGetCount(int *count) { *count = 8; return 0; }
int cuDeviceGetName(char *name, int bytes, int device) { strcpy(name, "Mock"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 9; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = device == 6 ? 0 : 1 << 20; return 0; }
"""
STUBS = """
#include "gpu/driver.h"
#define STUB(member, symbol, parameters) __attribute__((weak)) int symbol parameters { return 801; }
FOR_EACH_CUDA_FUNCTION(STUB)
"""
SWITCHED = " ".join(f"{bus}=s,s" for bus in range(11, 19))


@pytest.fixture
def info(rondo, build_dir):
    def run(*arguments, **variables):
        mocks = {"LD_LIBRARY_PATH": str(build_dir / "tests/mocks"), "NCCL_SOCKET_IFNAME": "=lo"}
        return rondo("info", *arguments, env={"NCCL_IB_DISABLE": "1", **mocks, **variables})

    return run


@pytest.fixture
def ucx_info(info, build_dir):
    if not (build_dir / "lib/rondo/libnccl-net-ucx.so").exists():
        pytest.skip("built without UCX")
    return lambda **variables: info(NCCL_IB_DISABLE="0", **variables)


def network(result):
    return re.search(r"^Network: (.*)", result.stdout, re.MULTILINE)[1]


def check_refused(result, *parts):
    assert result.returncode == 1
    for part in parts:
        assert part in network(result)


@pytest.mark.parametrize("name", ["strict", "libnccl-net-strict.so", "path", "absent,strict"])
def test_a_plugin_is_found_as_nccl_finds_it(info, build_dir, name):
    path = build_dir / "tests/mocks/libnccl-net-strict.so"
    result = info(NCCL_NET_PLUGIN=str(path) if name == "path" else name)
    assert network(result) == f"Strict, from {path} through ABI v12"
    assert (result.returncode, result.stderr) == (0, "")


def test_the_default_library_is_used_unless_told_not_to(info, build_dir, tmp_path):
    (tmp_path / "libnccl-net.so").symlink_to(build_dir / "tests/mocks/libnccl-net-strict.so")
    folder = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert network(info(**folder)).startswith("Strict")
    assert network(info(**folder, NCCL_NET="strict")).startswith("Strict")
    assert network(info(**folder, NCCL_NET="Socket")).startswith("TCP")
    assert network(info(**folder, NCCL_NET_PLUGIN="none")).startswith("TCP")
    idle = info(**folder, STRICT_NET_FAIL="init")
    assert network(idle).startswith("TCP")
    assert idle.stderr == ""


@pytest.mark.parametrize(("version", "group"), [("4", 1), ("5", 4), ("9", 4), ("12", 4)])
def test_the_version_can_be_forced(info, version, group):
    result = info(NCCL_NET_PLUGIN="strict", RONDO_NET_PLUGIN_VERSION=version)
    assert network(result).endswith(f"ABI v{version}")
    assert f"strict0: 25000 Mbit/s, host memory, receives in groups of {group}\n" in result.stdout


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"STRICT_NET_FAIL": "init"}, "its init gave ncclSystemError (told to fail in init)"),
        ({"STRICT_NET_FAIL": "getProperties"}, "its getProperties gave ncclInternalError"),
        ({"STRICT_NET_DEVICES": "0"}, "it found no device"),
    ],
)
def test_a_plugin_that_does_not_start_gives_way_unless_required(info, variables, cause):
    result = info(NCCL_NET_PLUGIN="strict", **variables)
    assert result.returncode == 0
    assert network(result).startswith("TCP")
    assert cause in result.stderr
    check_refused(info(NCCL_NET_PLUGIN="strict", NCCL_NET="Strict", **variables), cause)


def test_a_missing_plugin_gives_way_with_a_warning(info):
    result = info(NCCL_NET_PLUGIN="absent")
    assert result.returncode == 0
    assert network(result).startswith("TCP")
    assert "libnccl-net-absent.so" in result.stderr


def test_a_missing_plugin_gives_way_to_the_network_that_is_demanded(ucx_info):
    result = ucx_info(UCX_TLS="tcp", NCCL_NET="IB", NCCL_NET_PLUGIN="absent")
    assert result.returncode == 0
    assert network(result).startswith("UCX")
    assert "libnccl-net-absent.so" in result.stderr


def test_what_cannot_be_had_is_an_error_with_its_cause(info):
    check_refused(info(NCCL_NET_PLUGIN="absent", NCCL_NET="OFI"), "OFI", "libnccl-net-absent.so")
    check_refused(info(NCCL_NET_PLUGIN="strict", NCCL_NET="OFI"), "OFI", "is called Strict")
    check_refused(info(NCCL_NET_PLUGIN="none", RONDO_NET_PLUGIN_VERSION="5"), "VERSION is 5")
    check_refused(info(NCCL_NET="IB"), "NCCL_IB_DISABLE")


def test_a_plugin_that_is_too_new_says_what_it_has(info, compile_library, tmp_path):
    source = tmp_path / "new.c"
    source.write_text("void *ncclNetPlugin_v13[32], *ncclNetPlugin_v15[32];")
    library = compile_library(tmp_path / "new.so", source)
    result = info(NCCL_NET_PLUGIN=str(library))
    assert result.returncode == 0
    assert re.search("none of .* but has v13 v15", result.stderr)


@pytest.mark.parametrize("name", [{"NCCL_NET": "IB"}, {"NCCL_NET_PLUGIN": "ucx"}])
def test_the_ucx_plugin_is_found_beside_the_library(ucx_info, name):
    result = ucx_info(UCX_TLS="tcp", **name)
    assert re.fullmatch(r"UCX, from .*/rondo/libnccl-net-ucx.so through ABI v6", network(result))
    assert "\n  lo: " in result.stdout


def test_the_ucx_plugin_says_why_it_cannot_serve(ucx_info):
    check_refused(ucx_info(NCCL_NET="IB", NCCL_IB_HCA="=absent"), "allowed by NCCL_IB_HCA")
    check_refused(ucx_info(NCCL_NET="IB", NCCL_SOCKET_IFNAME="absent"), "NCCL_SOCKET_IFNAME")
    check_refused(ucx_info(NCCL_NET="IB", RONDO_NET_PLUGIN_VERSION="4"), "lacks", "but has v6")


def test_a_plugin_sees_the_settings_in_files(ucx_info, tmp_path):
    (tmp_path / "conf").write_text("NCCL_IB_SL=16\n")
    result = ucx_info(UCX_TLS="tcp", NCCL_NET="IB", NCCL_CONF_FILE=str(tmp_path / "conf"))
    assert network(result).startswith("UCX")
    assert 'ignoring NCCL_IB_SL: it is "16", but it takes 0 to 15' in result.stderr


def test_it_shows_the_nvlinks(info):
    assert "NVLink: unknown: NVML did not start" in info().stdout
    rows = ["12:00.0:    -  NV2 DOWN", "15:00.0:  NV2    -  PCI", "92:00.0: DOWN  PCI    -"]
    table = "".join(f"  GPU 0000:{row}\n" for row in rows)
    assert table in info(MOCK_NVML="12=15,15,!92 15=12,12 92=!12").stdout


def test_the_matrix_is_shown_on_request_or_when_a_link_is_down(info):
    output = info(MOCK_NVML=SWITCHED).stdout
    assert "NVLink: joins 28 of 28 pairs" in output
    assert "SW2" not in output
    assert info("--topology", MOCK_NVML=SWITCHED).stdout.count(" SW2") == 56
    assert info(MOCK_NVML=SWITCHED.replace("s,s", "s,!s", 1)).stdout.count(" SW1") == 14


def test_eight_gpus_fit_a_screen(info, build_dir, compile_library, tmp_path):
    (tmp_path / "eight.c").write_text(EIGHT_GPUS)
    stubs = tmp_path / "stubs.c"
    stubs.write_text(STUBS)
    compile_library(tmp_path / "libcuda.so.1", tmp_path / "eight.c", stubs, f"-I{ROOT / 'src'}")
    host = {
        "LD_LIBRARY_PATH": f"{tmp_path}:{build_dir / 'tests/mocks'}",
        "HWLOC_XMLFILE": str(MACHINE),
        "MOCK_NVML": SWITCHED,
        "NCCL_NET_PLUGIN": "strict",
        "STRICT_NET_DEVICES": "4",
    }
    output = info(**host).stdout
    assert [line for line in output.splitlines() if re.match(r"GPU \d", line)] == [
        "GPU 0: Mock, sm_99, 9 SMs, 1 MiB (the same up to GPU 5)",
        "GPU 6: Mock, sm_99, 9 SMs, 0 MiB",
        "GPU 7: Mock, sm_99, 9 SMs, 1 MiB",
    ]
    assert "\n  strict0  strict1  strict2  strict3: 25000 Mbit/s" in output
    assert len(output.splitlines()) <= 24
    if "built without hwloc" not in output:
        assert "GPU 0000:12:00.0: strict0 " in info("--topology", **host).stdout


def test_it_shows_the_nearest_nics(info):
    machine = {"HWLOC_XMLFILE": str(MACHINE), "MOCK_NVML": "12 92"}
    output = info(**machine).stdout
    if "built without hwloc" in output:
        pytest.skip("built without hwloc")
    assert "GPU 0000:12:00.0: mlx5_0 (same PCI switch)\n" in output
    assert "GPU 0000:92:00.0: mlx5_1 mlx5_2 (same PCI switch)\n" in output
    if 0 in os.sched_getaffinity(0):
        assert "these CPUs: mlx5_0 eth0 " in output
    output = info(**machine, NCCL_NET_PLUGIN="strict", STRICT_NET_DEVICES="3").stdout
    assert "GPU 0000:92:00.0: strict1 (same PCI switch)\n" in output
