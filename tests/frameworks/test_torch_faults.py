"""What a user of PyTorch sees of each fault. The program is programs/torch_faults.py."""

import importlib.util
import mmap
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

import pytest
from jobs import HERE
from programs.scenarios import START_SECONDS, gpu_count

HEALTHY_STEPS = 3
LINES_SHOWN = 150

# The watchdog sleeps for four times this before it ends the process: 60 s by default.
DUMP_WAIT = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"

COUNT_DIFFERS = r"mismatch in the count of call \d+: .*rank 1 \("
HAS_DIED = r"rank 1 \(.*\) died"
HAS_ABORTED = r"rank 1 \(.*\) aborted"


@dataclass
class Case:
    name: str
    fault: str
    message: str | None
    # How each rank ends: it "reports" the message, "exits" with 0, "dies", or "idles" until ended.
    fates: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)
    # Rank 1 sent its part of one more all-reduce before it aborted, and that still arrives.
    reporters_get_a_step: bool = False


BOTH_REPORT = ("reports", "reports")
CASES = [
    Case("count", "other_count", COUNT_DIFFERS + ".*but 2 other ranks", ("reports",) * 3),
    Case("type", "other_type", r"mismatch in the type of call \d+: .*rank 1 \(", BOTH_REPORT),
    Case("killed", "killed", HAS_DIED, ("reports", "dies")),
    Case(
        "late", "late", r"rank 1 \(.*has not called", ("reports", "idles"), {"RONDO_TIMEOUT": "4"}
    ),
    Case("abort", "aborted", HAS_ABORTED, ("reports", "exits"), reporters_get_a_step=True),
    Case(
        "abort_with_a_graph",
        "aborted_with_a_graph",
        HAS_ABORTED,
        ("reports", "exits"),
        reporters_get_a_step=True,
    ),
    Case("deadlock", "both_send_first", r"deadlock(?=.*for rank 0)(?=.*for rank 1)", BOTH_REPORT),
    Case(
        "blocking_wait",
        "other_count",
        COUNT_DIFFERS,
        BOTH_REPORT,
        {"TORCH_NCCL_BLOCKING_WAIT": "1"},
    ),
    # The stream must stay held while the watchdog sleeps.
    Case("slow_watchdog", "killed", HAS_DIED, ("reports", "dies"), {DUMP_WAIT: "1500"}),
    Case(
        "shrink",
        "shrunk",
        None,
        ("exits", "exits", "dies"),
        {
            "EAGER_INIT": "1",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
            "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        },
    ),
]


class Rank:
    """Each is launched alone, since a launcher would end the others when one dies."""

    def __init__(self, rondo, case, number, folder):
        self.number = number
        self.fate = case.fates[number]
        self.healthy_steps = HEALTHY_STEPS + (case.reporters_get_a_step and self.fate == "reports")
        self.log_path = folder / f"rank{number}.log"
        self.hung = False
        # The driver pins the pages of a memory file, but not those of a file on disk.
        self.counter = os.memfd_create("steps")
        os.ftruncate(self.counter, mmap.PAGESIZE)
        environment = {
            **os.environ,
            "RANK": str(number),
            "LOCAL_RANK": str(number),
            "WORLD_SIZE": str(len(case.fates)),
            "OMP_NUM_THREADS": "1",
            "RONDO_DEVICE": "auto",
            "NCCL_DEBUG": "VERSION",
            "TORCH_FR_DUMP_TEMP_FILE": str(folder / "dump"),
            DUMP_WAIT: "25",
            **case.environment,
        }
        program = HERE / "programs/torch_faults.py"
        command = [rondo, "run", sys.executable, program, folder, case.fault, str(self.counter)]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, pass_fds=[self.counter]
            )

    def wait(self, deadline):
        try:
            self.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.hung = True

    def end(self):
        """SIGTERM makes it print its stacks."""
        self.process.terminate()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def log(self):
        return self.log_path.read_text(errors="replace")

    def steps(self):
        return int.from_bytes(os.pread(self.counter, 4, 0), sys.byteorder)

    def problems(self, message):
        status = self.process.returncode
        # PyTorch puts this heading before the library's text. Rondo's own line has none.
        reports = re.findall(r"Last error:\n(.*)", self.log())
        if self.hung:
            yield "hung"
        if "the fault comes next" not in self.log():
            yield "did not get as far as the fault"
        if self.steps() != self.healthy_steps:
            yield f"ran {self.steps()} optimizer steps, but {self.healthy_steps} were healthy"
        if self.fate == "reports" and not any(re.search(message, text) for text in reports):
            yield f"has no report from PyTorch that matches {message!r}, only {reports}"
        if "Failed to destroy" in self.log():
            yield "could not destroy the group that it shrank"
        ended_well = {
            "reports": status != 0,
            "exits": status == 0,
            "dies": status == -signal.SIGKILL,
            "idles": status == -signal.SIGTERM,
        }
        if not ended_well[self.fate]:
            yield f"ended with status {status}, which is wrong for a rank that {self.fate}"

    def report(self):
        lines = [line for line in self.log().splitlines() if not line.startswith("frame #")]
        heading = f"---- rank {self.number}: status {self.process.returncode}, {self.log_path} ----"
        return [heading, *(line[:600] for line in lines[-LINES_SHOWN:])]


@pytest.fixture(scope="module")
def finished(request, build_dir, tmp_path_factory):
    """Runs the selected cases side by side, and maps their names to their ranks."""
    if gpu_count() == 0:
        pytest.skip("there is no GPU")
    if not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    items = [item for item in request.session.items if item.module is request.module]
    ranks = {}
    with ExitStack() as descriptors:
        with ExitStack() as processes:
            for case in (item.callspec.params["case"] for item in items):
                folder = tmp_path_factory.mktemp(f"fault_{case.name}", numbered=False)
                for number in range(len(case.fates)):
                    rank = Rank(build_dir / "bin/rondo", case, number, folder)
                    processes.callback(rank.end)
                    descriptors.callback(os.close, rank.counter)
                    ranks.setdefault(case.name, []).append(rank)
            deadline = time.monotonic() + START_SECONDS
            for rank in (rank for job in ranks.values() for rank in job if rank.fate != "idles"):
                rank.wait(deadline)
        yield ranks


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_fault(finished, case):
    ranks = finished[case.name]
    problems = [
        f"rank {rank.number} {each}" for rank in ranks for each in rank.problems(case.message)
    ]
    if problems:
        logs = [line for rank in ranks for line in rank.report()]
        pytest.fail("\n".join(problems + logs), pytrace=False)
