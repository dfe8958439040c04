"""What the two libraries export, and where the header compiles."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
NCCL_NAMES = (HERE / "exports.txt").read_text().split()


def output_of(*command, source=None):
    result = subprocess.run(
        command, input=source, capture_output=True, text=True, timeout=60, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def exports(library):
    """A symbol version, if there were one, would be part of the name."""
    lines = output_of("nm", "--dynamic", "--defined-only", library).splitlines()
    return {line.split()[-1] for line in lines}


def test_the_drop_in_exports_nccl_names_their_twins_and_its_wrappers_only(build_dir):
    twins = [f"p{name}" for name in NCCL_NAMES]
    wrappers = ["dlopen", "dlmopen"]
    assert exports(build_dir / "lib/rondo/libnccl.so.2") == {*NCCL_NAMES, *twins, *wrappers}


def test_the_native_library_exports_its_own_names_only(build_dir):
    assert {name.split("_")[0] for name in exports(build_dir / "lib/librondo.so")} == {"rondo"}


def test_the_drop_in_has_nccl_soname_and_needs_no_cuda(build_dir):
    headers = output_of("objdump", "--private-headers", build_dir / "lib/rondo/libnccl.so")
    assert re.findall(r"SONAME +(\S+)", headers) == ["libnccl.so.2"]
    assert not re.search(r"NEEDED +libcuda", headers)


def test_the_manual_lists_every_function_once():
    rows = re.findall(r"^\| (`nccl[^|]*)\|", (ROOT / "docs/reference/nccl.md").read_text(), re.M)
    assert sorted(re.findall(r"`(\w+)`", "".join(rows))) == sorted(NCCL_NAMES)


@pytest.mark.parametrize("cuda", ["absent", "implied", "before", "after"])
@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_the_header_compiles(language, standard, cuda):
    compiler = "cc" if language == "c" else "c++"
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    flags = [f"-std={standard}", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only"]
    if cuda != "absent":
        folder = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").parents[1] / "include"
        if not (folder / "cuda_runtime.h").exists():
            pytest.skip("CUDA's headers are not installed")
        flags += ["-isystem", folder]
    cuda_headers = "#include <cuda.h>\n#include <cuda_runtime.h>"
    source = f"""
        {cuda_headers if cuda == "before" else ""}
        #include <nccl.h>
        {cuda_headers if cuda == "after" else ""}
        #if NCCL_VERSION_CODE != NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH)
        #error the version macros disagree
        #endif
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        ncclCollConfig_t call_config = NCCL_COLLCONFIG_INITIALIZER;
        ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
        ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
        cudaStream_t stream;
    """
    output_of(compiler, *flags, "-I", ROOT / "include/nccl", "-x", language, "-", source=source)
