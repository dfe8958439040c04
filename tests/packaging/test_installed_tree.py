"""A tree that was installed and then moved serves C programs and the command."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/all_reduce.c"
EXAMPLE_OUTPUT = "rank 1 has 2 1 10.5\nrank 0 has 2 1 10.5\n"
NCCL_PROGRAM = """
    #include <nccl.h>
    #include <stdio.h>
    int main(void) {
        int version;
        return ncclGetVersion(&version) || printf("%d", version) < 0;
    }
"""


@pytest.fixture(scope="module")
def cache(build_dir):
    text = (build_dir / "CMakeCache.txt").read_text()
    values = dict(re.findall(r"^(\w+):\w+=(.*)$", text, re.M))
    if values["RONDO_SANITIZE"]:
        pytest.skip("a program needs the sanitizer's flags to link this build")
    return values


@pytest.fixture(scope="module")
def prefix(build_dir, cache, tmp_path_factory):
    first = tmp_path_factory.mktemp("tree") / "first"
    command = [cache["CMAKE_COMMAND"], "--install", build_dir, "--prefix", first]
    subprocess.run(command, check=True, timeout=120)
    return first.rename(first.with_name("moved"))


def need(program):
    if not shutil.which(program):
        pytest.skip(f"there is no {program}")


def test_the_example_builds_with_pkg_config(prefix, output_of, tmp_path):
    need("pkg-config")
    search = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = output_of("pkg-config", "--cflags", "--libs", "rondo", **search).split()
    output_of("cc", EXAMPLE, *flags, "-o", "example")
    assert output_of(tmp_path / "example", LD_LIBRARY_PATH=str(prefix / "lib")) == EXAMPLE_OUTPUT
    assert re.search(r"NEEDED +librondo\.so\.0\n", output_of("objdump", "-p", "example"))


def test_programs_build_with_find_package(prefix, cache, output_of, tmp_path):
    (tmp_path / "with_nccl.c").write_text(NCCL_PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.20)
        project(user C)
        find_package(rondo {cache["CMAKE_PROJECT_VERSION"]} REQUIRED)
        add_executable(example "{EXAMPLE}")
        target_link_libraries(example rondo::rondo)
        add_executable(with_nccl with_nccl.c)
        target_link_libraries(with_nccl rondo::nccl)
    """)
    output_of(cache["CMAKE_COMMAND"], "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of(cache["CMAKE_COMMAND"], "--build", "out")
    assert output_of(tmp_path / "out/example") == EXAMPLE_OUTPUT
    assert output_of(tmp_path / "out/with_nccl") == "23203"


def test_the_command_finds_the_drop_in(prefix, check_command):
    check_command(prefix / "bin/rondo", prefix)


def test_nothing_of_nccl_is_on_a_default_path(prefix):
    assert [*prefix.glob("lib/*nccl*"), *prefix.glob("include/*nccl*")] == []


def test_the_man_page_has_every_command(prefix, output_of):
    page = (prefix / "share/man/man1/rondo.1").read_text()
    commands = re.findall(r"^  (\w+)  ", output_of(prefix / "bin/rondo", "help"), re.M)
    assert len(commands) > 5
    assert set(commands) <= set(re.findall(r"^\.TP\n\.BR? (\w+)", page, re.M))
