"""Which job a seed stands for."""

import random
from typing import NamedTuple

RANKS = 4
FAULTS = ("none", "one slow", "two slow", "late start", "slow link")
# Rondo's with marks for the steps, and with none; PyTorch's over Rondo's backend, and over Gloo.
PROFILERS = ("rondo", "auto", "torch", "gloo")


class Job(NamedTuple):
    workload: str  # ddp, fsdp, or the schedule of a pipeline: gpipe or 1f1b
    profiler: str  # one of PROFILERS
    has_hosts: bool  # each rank has a network namespace
    fault: str = "none"
    culprits: tuple[int, ...] = ()
    slow_part: str = ""  # the operator Work, or loading
    severity: float = 0

    def without_fault(self) -> "Job":
        return Job(self.workload, self.profiler.replace("auto", "rondo"), self.has_hosts)


def job_of(seed: int) -> Job:
    """Any 15 seeds in a row have each fault in each kind of job."""
    chance = random.Random(seed)
    fault = FAULTS[seed % len(FAULTS)]
    workload = ("ddp", "fsdp", chance.choice(("gpipe", "1f1b")))[seed % 3]
    # Only Rondo's own traces hold the messages on the network.
    has_hosts = fault == "slow link" or (fault == "none" and chance.random() < 0.4)
    profiler = chance.choice(PROFILERS[:2] if has_hosts else PROFILERS)
    count = {"none": 0, "two slow": 2}.get(fault, 1)
    return Job(
        workload,
        profiler,
        has_hosts,
        fault,
        tuple(sorted(chance.sample(range(RANKS), count))),
        chance.choice(("Work", "loading")) if fault.endswith("slow") else "",
        round(chance.uniform(0.5, 1.2), 2),
    )
