"""The backend "rondo" under torchrun."""

import sys

import pytest

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
FILES = ("torch_calls", "torch_models", "torch_failures")


@pytest.fixture(autouse=True)
def _need_torch(need):
    need("torch")


def on_one_host(size):
    return [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"]


@pytest.mark.parametrize("size", [2, 3])
def test_on_cpus(run, cases, size):
    run([*on_one_host(size), *cases(*FILES)])


@pytest.mark.parametrize("size", [2, 3])
def test_with_cuda_tensors(gpu, run, cases, size):
    run([*on_one_host(size), *cases(*FILES)], TEST_DEVICE="cuda")


def test_importing_torch_registers_the_backend_and_loads_no_more(run):
    program = """if True:
        import sys
        import torch.distributed as dist
        assert "rondo" in dist.Backend.backend_list
        assert "rondo" not in sys.modules
    """
    run([sys.executable, "-c", program])
