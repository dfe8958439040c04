"""The module `rondo` on arrays."""

import sys

import pytest


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("file", ["array_calls", "array_failures"])
def test_on_the_host(need, run, rondo_run, cases, file, size):
    need("numpy")
    run([*rondo_run(size), *cases(file)])


def test_on_a_gpu(gpu, need, run, rondo_run, cases):
    need("cupy", "torch")
    run([*rondo_run(3), *cases("array_calls")], TEST_DEVICE="cuda")


def test_without_a_launcher_it_is_one_rank_and_needs_no_other_package(run):
    program = """if True:
        import array, sys, rondo
        comm = rondo.init()
        assert (comm.rank, comm.size) == (0, 1)
        assert comm.all_reduce(array.array("i", [7]), key="k", async_op=True).wait()[0] == 7
        assert not {"numpy", "torch"} & set(sys.modules)
    """
    run([sys.executable, "-c", program])


def test_a_key_encrypts_beside_pythons_own_openssl(run, rondo_run):
    program = """if True:
        import array, hashlib, rondo
        try:
            rondo.set_encryption("short")
        except rondo.ArgumentError:
            rondo.set_encryption(hashlib.sha256(b"a key").hexdigest())
        assert rondo.init().all_reduce(array.array("i", [7]))[0] == 14
    """
    apart = {"NCCL_SHM_DISABLE": "1", "NCCL_NET": "Socket", "RONDO_NETWORK": "1"}
    output = run([*rondo_run(2), "-c", program], RONDO_LOG="info", **apart)
    assert output.count("over TCP, with TLS") == 2


def test_the_settings_can_be_read(run):
    program = """if True:
        import rondo
        found = rondo.settings()
        assert (found["RONDO_TIMEOUT"], found["RONDO_TRACE_MEMORY"]) == ("2.5", "16")
        assert found["RONDO_SECRET"] == "(hidden)"
    """
    run([sys.executable, "-c", program], RONDO_TIMEOUT="2.5", RONDO_SECRET="swordfish")
