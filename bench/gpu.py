#!/usr/bin/env python3
"""Times ranks that share GPU 0, beside NCCL, two bare programs and a copy.

See docs/internals/benchmarks.md.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from gpu_report import JSON_VERSION, Result, describe_job, draw, print_report, read_results
from mps import MpsDaemon
from side_by_side import CompareError, Library, benchmark, note, run

HERE = Path(__file__).resolve().parent
KIB, MIB = 1 << 10, 1 << 20
SIZES = tuple(KIB * 4**power for power in range(10))
FLOOR_SIZES = (KIB, MIB, 16 * MIB, 256 * MIB)
STAGED_FLOOR_SIZES = (16 * MIB, 256 * MIB)
BANDWIDTH_SIZE = 256 * MIB
PASS_SECONDS = 10
COMMAND_SECONDS = 60
MEM_ALLOC = "ncclMemAlloc"
NO_PEER_ACCESS = "NCCL_P2P_DISABLE=1"

# The options that name the files which each part needs.
PARTS = {
    "mps": ("peer", "staged_floor"),
    "threads": ("peer",),
    "mem_alloc": ("floor",),
    "processes": ("peer", "floor"),
    "memory": (),
    "ddp": ("peer",),
}

Times = dict[int, float]  # microseconds, by size


@dataclass(frozen=True)
class Job:
    sharing: str  # "processes", "threads" or "mps"
    ranks: int
    schedule: str = "auto"
    variant: str = ""  # MEM_ALLOC, or a NAME=VALUE that both libraries get

    def settings(self) -> dict[str, str]:
        settings = {"RONDO_GPU_SCHEDULE": self.schedule, "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
        if self.ranks > 2:
            # NCCL hangs unless its blocks are capped. Rondo goes by the first name, and so has no
            # cap; NCCL ignores that 0, and goes by the second.
            settings |= {"NCCL_MAX_CTAS": "0", "NCCL_MAX_NCHANNELS": "16"}
        name, _, value = self.variant.partition("=")
        return settings | ({name: value} if value else {})

    def flags(self) -> list[str]:
        processes, threads = (1, self.ranks) if self.sharing == "threads" else (self.ranks, 1)
        flags = ["--device", "cuda", "--ranks", str(processes), "-t", str(threads)]
        is_slow = self.sharing == "processes" or self.variant == NO_PEER_ACCESS
        flags += ["--passes", "3" if is_slow else "7", "-T", str(PASS_SECONDS)]
        # Peers map such memory some time after its first use, so only a second table counts.
        return flags + (["-R", "1", "-N", "2"] if self.variant == MEM_ALLOC else [])


class Session:
    """Each method that measures records a failure, and goes on."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.rondo = str(options.build / "bin" / "rondo")
        self.daemon = MpsDaemon()
        self.report: dict[str, Any] = {
            "version": JSON_VERSION,
            "results": [],
            "memory": [],
            "failures": [],
        }

    @contextmanager
    def attempt(self, what: str, job: Job | None = None) -> Iterator[None]:
        try:
            yield
        except CompareError as error:
            what += f", {describe_job(**asdict(job))}" if job else ""
            note(f"Failed: {what}: {error}")
            self.report["failures"].append({"what": what, "error": str(error)})
            # A client that ended in the middle of a kernel can keep the next one from starting.
            self.daemon.stop()

    def environment(self, job: Job) -> dict[str, str]:
        mps = self.daemon.start() if job.sharing == "mps" else {}
        return {**job.settings(), **mps}

    def record(self, job: Job, test: str, times: Times, beside: str, its_times: Times) -> None:
        for size, own in times.items():
            result = Result(
                test=test,
                bytes=size,
                time_us=own,
                beside=beside,
                beside_us=its_times.get(size),
                **asdict(job),
            )
            self.report["results"].append(asdict(result))
        self.save()

    def save(self) -> None:
        if self.options.json:
            self.options.json.write_text(json.dumps(self.report, indent=1) + "\n")

    # ---- The contenders ----

    def bench(self, job: Job, *flags: str) -> list[dict[str, Any]]:
        """Wrong results make the command fail."""
        library = Library("Rondo", [self.rondo, "bench"], self.environment(job))
        report = benchmark(library, [*job.flags(), *flags], COMMAND_SECONDS)
        self.report |= {key: report[key] for key in ("library", "peer") if key in report}
        rows: list[dict[str, Any]] = report["results"]
        return rows

    def time_collective(self, job: Job, sizes: Sequence[int], *flags: str) -> tuple[Times, Times]:
        """Gives Rondo's times and the peer's, or none if the command fails."""
        times: dict[str, Times] = {"library": {}, "peer": {}}
        table = ["--placement", "out", "--sizes", ",".join(map(str, sizes))]
        with self.attempt(" ".join(["rondo bench", *flags]), job):
            for row in self.bench(job, *table, *flags):
                times[row["contender"]][row["bytes"]] = row["time_us"]
        return times["library"], times["peer"]

    def time_floor(self, job: Job) -> Times:
        with self.attempt("the floor", job):
            command = [str(self.options.floor), "procs", str(job.ranks), "leader"]
            output = run(command, self.environment(job), COMMAND_SECONDS)
            times = {int(n) * KIB: float(us) for n, us in re.findall(r"(\d+)K: *(\S+)us", output)}
            if "WRONG" in output or tuple(times) != FLOOR_SIZES:
                raise CompareError(f"it did not give a right result for each size:\n{output}")
            return times
        return {}

    def time_staged_floor(self) -> dict[int, Times]:
        """Gives the least time of its variants, by rank count."""
        with self.attempt("the staged floor"):
            output = run([str(self.options.staged_floor)], seconds=COMMAND_SECONDS)
            best: dict[int, Times] = {}
            for ranks, line in re.findall(r"^(\d+) ranks,(.*)", output, re.MULTILINE):
                times = best.setdefault(int(ranks), {})
                for n, us in re.findall(r"(\d+) MiB +(\S+) us", line):
                    times[int(n) * MIB] = min(float(us), times.get(int(n) * MIB, float("inf")))
            if "WRONG" in output or not best:
                raise CompareError(f"it did not give right results:\n{output}")
            return best
        return {}

    def time_ddp(self, job: Job, library: str) -> Times:
        """The one time is under the size 0."""
        preload = ["env", f"LD_PRELOAD={self.options.peer}"] if library == "NCCL" else []
        launcher = [self.rondo, "run", "-n", str(job.ranks), *preload]
        with self.attempt(f"DDP on {library}", job):
            command = [*launcher, sys.executable, str(HERE / "ddp_step.py")]
            output = run(command, self.environment(job), COMMAND_SECONDS)
            if not (found := re.search(r'"step_ms": ([\d.]+)', output)):
                raise CompareError(f"it gave no time:\n{output}")
            return {0: 1e3 * float(found[1])}
        return {}

    def describe_gpu(self) -> None:
        with self.attempt("the copy"):
            command = [sys.executable, str(HERE / "device_copy.py")]
            self.report |= json.loads(run(command, seconds=COMMAND_SECONDS))

    # ---- The comparisons ----

    def beside_nccl(self, job: Job, sizes: Sequence[int] = SIZES, rounds: int = 1) -> None:
        """Small calls' times vary from one start of the processes to the next, hence the rounds."""
        for _ in range(rounds):
            own, peer = self.time_collective(job, sizes, "--peer", str(self.options.peer))
            if not own:
                # The two shared their processes, so either may be at fault.
                own, _ = self.time_collective(job, sizes)
            self.record(job, "all_reduce", own, "NCCL", peer)
            if not peer:
                break

    def beside_floor(self, job: Job) -> None:
        own, _ = self.time_collective(job, FLOOR_SIZES)
        self.record(job, "all_reduce", own, "floor", self.time_floor(job))

    def beside_copy(self, job: Job) -> None:
        """The copy moves as many bytes as the collective must read and write."""
        rate = self.report.get("read_and_written_gbps")
        for collective, buffers in (
            ("reduce_scatter", job.ranks + 1),
            ("all_gather", job.ranks + 1),
            ("all_to_all", 2 * job.ranks),
        ):
            own, _ = self.time_collective(job, [BANDWIDTH_SIZE], collective)
            copy = {BANDWIDTH_SIZE: buffers * BANDWIDTH_SIZE / rate / 1e3} if rate else {}
            self.record(job, collective, own, "copy", copy)

    # ---- The parts ----

    def mps(self) -> None:
        floors = self.time_staged_floor()
        for job in (Job("mps", 2), Job("mps", 4)):
            own, _ = self.time_collective(job, STAGED_FLOOR_SIZES, "--between", "nothing")
            self.record(job, "all_reduce", own, "staged floor", floors.get(job.ranks, {}))
            self.beside_nccl(job, rounds=self.options.rounds)
            self.beside_nccl(replace(job, variant="NCCL_MAX_CTAS=16"))
            self.beside_nccl(replace(job, variant=NO_PEER_ACCESS))
            self.beside_copy(job)
        self.beside_nccl(Job("mps", 4, schedule="each"))

    def threads(self) -> None:
        for job in (Job("threads", 2), Job("threads", 4)):
            self.beside_nccl(job, rounds=self.options.rounds)
            self.beside_copy(job)

    def mem_alloc(self) -> None:
        for sharing in ("processes", "mps"):
            for ranks in (2, 4):
                self.beside_floor(Job(sharing, ranks, variant=MEM_ALLOC))

    def processes(self) -> None:
        for ranks in (2, 4, 8):
            self.beside_floor(Job("processes", ranks))
        self.beside_nccl(Job("processes", 2), FLOOR_SIZES)

    def memory(self) -> None:
        for job in (Job("processes", 2), Job("processes", 8), Job("mps", 2), Job("mps", 4)):
            with self.attempt("rondo bench setup", job):
                (row,) = self.bench(job, "setup", "-n", "3")
                wanted = ("median_ms", "device_bytes", "further_device_bytes")
                fields = {"sharing": job.sharing, "ranks": job.ranks}
                self.report["memory"].append(fields | {key: row[key] for key in wanted})

    def ddp(self) -> None:
        alone = self.time_ddp(Job("processes", 1), "Rondo")
        for job in (Job("processes", 2), Job("processes", 4)):
            own = self.time_ddp(job, "Rondo")
            bound = {size: job.ranks * step for size, step in alone.items()}
            self.record(job, "ddp", own, "ranks x one rank", bound)
            self.record(job, "ddp", own, "NCCL", self.time_ddp(job, "NCCL"))


def measure(options: argparse.Namespace) -> dict[str, Any]:
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    session = Session(options)
    session.describe_gpu()
    for part in options.parts:
        began = time.monotonic()
        try:
            getattr(session, part)()
        finally:
            session.daemon.stop()
            session.save()
        note(f"Measured {part} in {time.monotonic() - began:.0f} s")
    return session.report


def full_path(text: str) -> Path:
    return Path(text).resolve()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=full_path, help="a libnccl.so.2 of version 2.30 or later")
    parser.add_argument("--floor", type=full_path, help="the bare program that sums in place")
    parser.add_argument("--staged-floor", type=full_path, help="the bare program that stages")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="of threads and MPS beside NCCL (3)")
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--load", type=Path, help="show this JSON file, and measure nothing")
    parser.add_argument("--plots", type=Path, help="draw SVG files in this folder")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for part in [] if options.load else options.parts:
        for name in PARTS[part]:
            path = getattr(options, name)
            if not path or not path.is_file():
                parser.error(f"--{name.replace('_', '-')} must name a file, for the part {part}")
    return options


def main() -> None:
    options = parse_options()
    try:
        report = json.loads(options.load.read_text()) if options.load else measure(options)
        results = read_results(report)
        print_report(report, results)
        if options.plots:
            draw(options.plots, results)
    except (CompareError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"gpu.py: {error}")
    if report.get("failures") and not options.load:
        sys.exit("gpu.py: some measurements failed")


if __name__ == "__main__":
    main()
