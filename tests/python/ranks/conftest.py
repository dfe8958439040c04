"""Every rank of a job runs the same cases, in the same order."""

import os

import pytest


@pytest.fixture(scope="session")
def rank():
    return int(os.environ["RANK"])


@pytest.fixture(scope="session")
def size():
    return int(os.environ["WORLD_SIZE"])


@pytest.fixture(scope="session")
def device():
    """Where the tensors are, in a default group that lasts for the job."""
    import torch
    import torch.distributed as dist

    chosen = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
    if simulator := os.environ.get("TEST_SIMULATED_CUDA"):
        import simulated_cuda

        simulated_cuda.install(simulator, int(os.environ["WORLD_SIZE"]))
    if chosen.type == "cuda":
        chosen = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(chosen)
    dist.init_process_group("rondo")
    yield chosen
    dist.destroy_process_group()


@pytest.fixture
def group(device):
    """A group of all ranks, which a case may break."""
    import torch.distributed as dist

    made = dist.new_group()
    yield made
    dist.barrier()  # an abort would change the error that the others see
    dist.distributed_c10d._abort_process_group(made)
