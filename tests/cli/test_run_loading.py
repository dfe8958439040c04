"""Under `rondo run`, every way to load NCCL gives Rondo, and other libraries load as before."""

import os
import subprocess

import pytest

RONDO = "23203"
OTHER = "1"
OTHER_SOURCE = "int ncclGetVersion(int *version) { *version = 1; return 0; }"
# Prints what ncclGetVersion gives in the library that is named, or else the loader's error.
OPENER_SOURCE = """
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <stdio.h>
    #include <string.h>
    int report(const char *how, const char *name) {
        void *library = strcmp(how, "dlmopen") ? dlopen(name, RTLD_NOW)
                                               : dlmopen(LM_ID_NEWLM, name, RTLD_NOW);
        int (*get_version)(int *) = library ? dlsym(library, "ncclGetVersion") : NULL;
        int version = 0;
        return get_version ? get_version(&version) || printf("%d", version) < 0
                           : fputs(dlerror(), stdout) < 0;
    }
"""
MAIN_SOURCE = """
    int report(const char *how, const char *name);
    int main(int argc, char **argv) { return report(argv[1], argv[2]); }
"""
LINKED_SOURCE = """
    #include <stdio.h>
    int ncclGetVersion(int *version);
    int main(void) {
        int version;
        return ncclGetVersion(&version) || printf("%d", version) < 0;
    }
"""
NCCL_NAMES = ["libnccl.so", "libnccl.so.2", "libnccl.so.2.28.9", "libnccl-5f3a09bc.so.2.27.5"]
OTHER_NAMES = ["libnccl-net.so", "libnccl-net-ofi.so", "libnccl_ep.so", "libnccl.so.1", "libx.so"]


def compile_to(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [os.environ.get("CC", "cc"), "-xc", "-", "-xnone", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, timeout=120, check=True)
    return path


def compile_shared(path, source, *flags):
    return compile_to(path, source, "-shared", "-fPIC", f"-Wl,-soname,{path.name}", *flags)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A folder of libraries, which only the RUNPATH of the library that calls dlopen names."""
    folder = tmp_path_factory.mktemp("program") / "lib/private"
    for name in NCCL_NAMES + OTHER_NAMES:
        compile_shared(folder / name, OTHER_SOURCE)
    (folder / "alias.so").symlink_to("libnccl.so.2.28.9")
    return folder


@pytest.fixture(scope="module")
def program(private):
    runpath = ["-Wl,--enable-new-dtags,-rpath,$ORIGIN/private", "-ldl"]
    opener = compile_shared(private.parent / "libopener.so", OPENER_SOURCE, *runpath)
    flags = [opener, "-Wl,--enable-new-dtags,-rpath,$ORIGIN/lib"]
    return compile_to(private.parents[1] / "program", MAIN_SOURCE, *flags)


@pytest.fixture
def alone_and_under_rondo(rondo):
    def run(*command, **variables):
        alone = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
        result = rondo("run", *command, env=variables)
        assert (result.returncode, result.stderr) == (0, "")
        return alone.stdout, result.stdout

    return run


@pytest.mark.parametrize("how", ["dlopen", "dlmopen"])
@pytest.mark.parametrize("name", NCCL_NAMES)
def test_nccl_is_rondo_by_name_and_by_path(alone_and_under_rondo, program, private, how, name):
    for spelling in (name, f"$ORIGIN/private/{name}", private / name):
        assert alone_and_under_rondo(program, how, spelling) == (OTHER, RONDO)


def test_a_link_to_nccl_is_rondo(alone_and_under_rondo, program, private):
    assert alone_and_under_rondo(program, "dlopen", private / "alias.so") == (OTHER, RONDO)


@pytest.mark.parametrize("name", NCCL_NAMES)
@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_a_linked_nccl_is_rondo(alone_and_under_rondo, private, tmp_path, name, tags):
    flags = [private / name, f"-Wl,{tags},-rpath,{private}"]
    linked = compile_to(tmp_path / "linked", LINKED_SOURCE, *flags)
    assert alone_and_under_rondo(linked) == (OTHER, RONDO)


@pytest.mark.parametrize("how", ["dlopen", "dlmopen"])
@pytest.mark.parametrize("name", OTHER_NAMES)
def test_other_libraries_are_found_from_their_caller(alone_and_under_rondo, program, how, name):
    for spelling in (name, f"$ORIGIN/private/{name}"):
        assert alone_and_under_rondo(program, how, spelling) == (OTHER, OTHER)


def test_the_loaders_error_is_kept(alone_and_under_rondo, program):
    alone, under_rondo = alone_and_under_rondo(program, "dlopen", "libabsent.so")
    assert "libabsent.so" in alone
    assert under_rondo == alone


def test_a_library_with_much_static_tls_can_be_preloaded(alone_and_under_rondo, program, tmp_path):
    source = "__thread char state[1 << 16]; char *get_state(void) { return state; }"
    allocator = compile_shared(tmp_path / "liballocator.so", source, "-ftls-model=initial-exec")
    said = alone_and_under_rondo(program, "dlopen", "libnccl.so", LD_PRELOAD=str(allocator))
    assert said == (OTHER, RONDO)
