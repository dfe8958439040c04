"""Runs the tests that PyTorch ships for Gloo on CPUs, with Rondo in Gloo's place.

    RONDO_REPLACE_GLOO=1 python tests/python/pytorch_suite.py [REGEX]

PyTorch is imported once, and each test forks its ranks.
"""

import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import traceback
import unittest
import warnings
from datetime import timedelta
from pathlib import Path

SIZE = 3
SECONDS = 240
TESTS_AT_ONCE = 2
SKIPPED = 77
NOT_FOR_RONDO = {
    "test_ddp_logging_data_cpu": "PyTorch calls every backend but its own 'custom'",
}

os.environ.update(BACKEND="gloo", WORLD_SIZE=str(SIZE), CUDA_VISIBLE_DEVICES="")
# Otherwise LLVM's OpenMP leaves a file in /dev/shm for each rank.
os.environ["KMP_INIT_AT_FORK"] = "FALSE"
warnings.simplefilter("ignore")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed, common_utils  # noqa: E402

from rondo.pytorch import backend  # noqa: E402

common_distributed.skip_if_no_gpu = unittest.skip("it needs a GPU")
common_distributed.skip_if_lt_x_gpu = lambda _, allow_cpu=False: unittest.skipUnless(
    allow_cpu, "it needs a GPU"
)
# PyTorch asks for eight ranks, but the tests of subgroups are right on three.
common_distributed.skip_if_small_worldsize = lambda test: test

from torch.testing._internal.distributed import distributed_test  # noqa: E402

# These checks look for spans named "gloo:".
distributed_test.PROFILING_SUPPORTED_BACKENDS.clear()
distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()


class Case(common_utils.TestCase, distributed_test.DistributedTest._DistTestBase):
    world_size = SIZE


def be_rank(name, rank, folder):
    os.environ["TEMP_DIR"] = folder
    case = Case(name)
    case.rank, case.file_name, case.init_method = rank, f"{folder}/store", f"file://{folder}/store"
    distributed_test.INIT_METHOD = f"file://{folder}/init"
    timeout = timedelta(seconds=distributed_test.CUSTOM_PG_TIMEOUT.get(name, SECONDS))
    try:
        common_utils.set_rng_seed(0)
        dist.init_process_group("gloo", case.init_method, timeout, SIZE, rank)
        assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "rondo"
        case._barrier(timeout=SECONDS)
        getattr(case, name)()
        case._barrier(timeout=SECONDS)
        if dist.is_initialized():
            dist.destroy_process_group()
    except (unittest.SkipTest, SystemExit):
        os._exit(SKIPPED)
    except BaseException:
        print(f"{name}, rank {rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


class Job:
    def __init__(self, name):
        self.name = name
        self.folder = tempfile.TemporaryDirectory()
        for part in ("barrier", "test_dir"):
            Path(self.folder.name, part).mkdir()
        self.ranks = [
            multiprocessing.get_context("fork").Process(
                target=be_rank, args=(name, rank, self.folder.name)
            )
            for rank in range(SIZE)
        ]
        for process in self.ranks:
            process.start()

    def finish(self):
        """Gives the verdict. The first rank that does not pass ends the others."""
        running = {process.sentinel: process for process in self.ranks}
        code = 0
        while running and code == 0:
            ended = multiprocessing.connection.wait(running, SECONDS)
            if not ended:
                code = 1
                break
            process = running.pop(ended[0])
            process.join()
            code = process.exitcode
        for process in running.values():
            process.kill()
            process.join()
        self.folder.cleanup()
        return {0: "passed", SKIPPED: "skipped"}.get(code, "FAILED")


def main():
    pattern = (sys.argv[1:] or [""])[0]
    waiting = [
        name
        for name in unittest.defaultTestLoader.getTestCaseNames(Case)
        if re.search(pattern, name) and name not in NOT_FOR_RONDO
        if not getattr(getattr(Case, name), "__unittest_skip__", False)
    ]
    # What every rank would otherwise load.
    backend.register_operators()
    torch.optim.SGD([torch.zeros(1)])

    jobs, verdicts = [], []
    while waiting or jobs:
        while waiting and len(jobs) < TESTS_AT_ONCE:
            jobs.append(Job(waiting.pop(0)))
        job = jobs.pop(0)
        verdicts.append(job.finish())
        print(verdicts[-1], job.name, flush=True)
    print(f"{verdicts.count('passed')} passed, {verdicts.count('FAILED')} failed")
    sys.exit("FAILED" in verdicts)


if __name__ == "__main__":
    main()
