"""Launches a program's ranks under `rondo run`, and tells how each of its scenarios fared.

Starting a framework is slow, so one launch runs many scenarios. After a failure, a new launch takes
up those that are left.
"""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from programs.scenarios import EXIT, SCENARIO_SECONDS, START, START_SECONDS

HERE = Path(__file__).resolve().parent
MOST_LAUNCHES = 4
LOG_LINES_SHOWN = 60


@dataclass
class Job:
    name: str
    framework: str
    size: int
    scenarios: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Launch:
    size: int
    folder: Path
    status: int

    def logs(self, pattern):
        paths = sorted(self.folder.glob(pattern))
        return {path.name: path.read_text(errors="replace") for path in paths}

    def passed(self, stage):
        if stage == EXIT:
            return self.status == 0
        return sum(f"== passed {stage} " in log for log in self.logs("rank*").values()) == self.size

    def served_by_rondo(self):
        """NVIDIA's library is loaded too. Had it been used, its banner would name CUDA."""
        logs = self.logs("nccl*").values()
        return sum("served by Rondo" in log and "+cuda" not in log for log in logs) == self.size

    def report(self, problem):
        lines = [f"{problem} (status {self.status}; the logs are in {self.folder})"]
        for name, log in self.logs("*.log").items():
            lines += [f"---- {name} ----", *log.splitlines()[-LOG_LINES_SHOWN:]]
        return "\n".join(lines)


def launch(rondo, job, scenarios, folder):
    folder.mkdir(parents=True)
    program = HERE / "programs" / f"with_{job.framework}.py"
    command = [rondo, "run", "-n", str(job.size), sys.executable, program, folder, *scenarios]
    environment = {
        **os.environ,
        **job.environment,
        "RONDO_DEVICE": "auto",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": str(folder / "nccl%p.log"),
    }
    with (
        (folder / "launcher.log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            process.wait(2 * START_SECONDS + SCENARIO_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()
    return Launch(job.size, folder, process.returncode)


def run_job(rondo, job, stages, folder):
    """Maps each of `stages` that failed to a report."""
    failures = {}
    left = [*(stage for stage in stages if stage != EXIT), EXIT]
    for number in range(MOST_LAUNCHES):
        result = launch(rondo, job, left[:-1], folder / str(number))
        if not result.passed(START):
            return {**failures, **dict.fromkeys(left, result.report("the ranks did not start"))}
        while left and result.passed(left[0]):
            stage = left.pop(0)
            if not result.served_by_rondo() and stage != EXIT:
                failures[stage] = result.report("some rank did not log Rondo's banner")
        if left:
            stage = left.pop(0)
            failures[stage] = result.report(f"{stage} failed or hung")
        if not left:
            break
    return {**failures, **dict.fromkeys(left, f"not run after {MOST_LAUNCHES} failed launches")}
