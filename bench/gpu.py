#!/usr/bin/env python3
"""Times ranks that share GPU 0, beside NCCL, a bare program and a copy.

See docs/internals/benchmarks.md.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpu_report import JSON_VERSION, Result, draw, print_tables, read_results
from side_by_side import CompareError, Library, benchmark, note, run

HERE = Path(__file__).resolve().parent
KIB, MIB = 1 << 10, 1 << 20
SIZES = (KIB, 16 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 256 * MIB)
FLOOR_SIZES = (KIB, MIB, 16 * MIB, 256 * MIB)
BANDWIDTH_SIZE = 256 * MIB
SCHEDULES = ("auto", "each")
PARTS = ("processes", "threads", "mps", "ddp")
MPS_CONTROL = "nvidia-cuda-mps-control"

Settings = dict[str, str]


@dataclass(frozen=True)
class Job:
    sharing: str  # "processes", "threads" or "mps"
    ranks: int
    settings: Settings
    schedule: str = "auto"

    def environment(self) -> Settings:
        settings = {
            **self.settings,
            "RONDO_GPU_SCHEDULE": self.schedule,
            "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        }
        if self.ranks > 2:
            # NCCL hangs unless its blocks are capped. Rondo goes by the first name, and so has no
            # cap; NCCL ignores that 0, and goes by the second.
            settings |= {"NCCL_MAX_CTAS": "0", "NCCL_MAX_NCHANNELS": "16"}
        return settings

    def result(self, test: str, size: int, time: float, beside: str, its_time: float) -> Result:
        return Result(test, self.sharing, self.ranks, self.schedule, size, time, beside, its_time)


@contextmanager
def private_mps() -> Iterator[Settings]:
    """Gives the variables by which processes find the server. No other process can."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        environment = {**os.environ, **settings}
        try:
            subprocess.run([MPS_CONTROL, "-d"], env=environment, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompareError(f"cannot start {MPS_CONTROL}: {error}") from error
        try:
            yield settings
        finally:
            subprocess.run([MPS_CONTROL], env=environment, input=b"quit\n", check=False)


class Session:
    def __init__(self, options: argparse.Namespace) -> None:
        self.rondo = str(options.build / "bin" / "rondo")
        self.peer = str(options.peer.resolve())
        self.floor = str(options.floor and options.floor.resolve())
        self.facts: dict[str, Any] = json.loads(run([sys.executable, str(HERE / "device_copy.py")]))

    def bench(
        self, job: Job, collective: str, sizes: tuple[int, ...], with_peer: bool
    ) -> dict[tuple[str, int], float]:
        """Gives microseconds by library and size. Wrong results make the command fail."""
        processes, threads = (1, job.ranks) if job.sharing == "threads" else (job.ranks, 1)
        flags = [collective, "--device", "cuda", "--placement", "out", "-T", "20"]
        flags += ["--ranks", str(processes), "-t", str(threads)]
        flags += ["--sizes", ",".join(map(str, sizes))]
        flags += ["--passes", "3" if job.sharing == "processes" else "7"]
        flags += ["--peer", self.peer] if with_peer else []
        report = benchmark(Library("Rondo", [self.rondo, "bench"], job.environment()), flags)
        self.facts |= {key: report[key] for key in ("library", "peer") if key in report}
        return {(row["contender"], row["bytes"]): row["time_us"] for row in report["results"]}

    def beside_nccl(self, job: Job, sizes: tuple[int, ...]) -> Iterator[Result]:
        times = self.bench(job, "all_reduce", sizes, with_peer=True)
        for size in sizes:
            yield job.result(
                "all_reduce", size, times["library", size], "NCCL", times["peer", size]
            )

    def beside_floor(self, job: Job) -> Iterator[Result]:
        times = self.bench(job, "all_reduce", FLOOR_SIZES, with_peer=False)
        output = run([self.floor, "procs", str(job.ranks), "leader"], job.settings)
        floors = {int(n) * KIB: float(us) for n, us in re.findall(r"(\d+)K: *([\d.]+)us", output)}
        if "WRONG" in output or tuple(floors) != FLOOR_SIZES:
            raise CompareError(f"{self.floor} did not give a time for each size:\n{output}")
        for size in FLOOR_SIZES:
            yield job.result("all_reduce", size, times["library", size], "floor", floors[size])

    def beside_copy(self, job: Job) -> Iterator[Result]:
        """The copy moves as many bytes as the collective must read and write."""
        for collective, buffers in (
            ("reduce_scatter", job.ranks + 1),
            ("all_gather", job.ranks + 1),
            ("all_to_all", 2 * job.ranks),
        ):
            times = self.bench(job, collective, (BANDWIDTH_SIZE,), with_peer=False)
            copy_time = buffers * BANDWIDTH_SIZE / self.facts["read_and_written_gbps"] / 1e3
            time = times["library", BANDWIDTH_SIZE]
            yield job.result(collective, BANDWIDTH_SIZE, time, "copy", copy_time)

    def ddp_step(self, job: Job, *prefix: str) -> float:
        launcher = [self.rondo, "run", "-n", str(job.ranks), *prefix]
        output = run([*launcher, sys.executable, str(HERE / "ddp_step.py")], job.environment())
        return 1e3 * float(json.loads(output.splitlines()[-1])["step_ms"])

    def ddp(self, settings: Settings) -> Iterator[Result]:
        alone = self.ddp_step(Job("processes", 1, settings))
        for job in (Job("processes", ranks, settings) for ranks in (2, 4)):
            time = self.ddp_step(job)
            yield job.result("ddp", 0, time, "ranks x one rank", job.ranks * alone)
            peer_time = self.ddp_step(job, "env", f"LD_PRELOAD={self.peer}")
            yield job.result("ddp", 0, time, "NCCL", peer_time)

    def time_sliced(self, settings: Settings) -> Iterator[Result]:
        for ranks in (2, 4, 8):
            yield from self.beside_floor(Job("processes", ranks, settings))
        yield from self.beside_nccl(Job("processes", 2, settings), FLOOR_SIZES)

    def at_once(self, sharing: str, settings: Settings, rounds: int) -> Iterator[Result]:
        """Small calls' times vary from one start of the processes to the next, hence the rounds."""
        for job in (Job(sharing, n, settings, schedule) for n in (2, 4) for schedule in SCHEDULES):
            for _ in range(rounds):
                yield from self.beside_nccl(job, SIZES)
            yield from self.beside_copy(job)

    def measure(self, part: str, rounds: int) -> Iterator[Result]:
        note(f"Measuring: {part}")
        settings = {"CUDA_VISIBLE_DEVICES": "0"}
        if part == "ddp":
            yield from self.ddp(settings)
        elif part == "processes":
            yield from self.time_sliced(settings)
        elif part == "threads":
            yield from self.at_once(part, settings, rounds)
        else:
            with private_mps() as mps:
                yield from self.at_once(part, settings | mps, rounds)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a libnccl.so.2 of version 2.30 or later")
    parser.add_argument("--floor", type=Path, help="the bare program for time-sliced processes")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="of threads and MPS beside NCCL (3)")
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--load", type=Path, help="show this JSON file, and measure nothing")
    parser.add_argument("--plots", type=Path, help="draw SVG files in this folder")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    needed = [] if options.load else ["peer", *(["floor"] if "processes" in options.parts else [])]
    for name in needed:
        if not getattr(options, name) or not getattr(options, name).is_file():
            parser.error(f"--{name} must name a file")
    return options


def measure_all(options: argparse.Namespace) -> dict[str, Any]:
    session = Session(options)
    results: list[dict[str, Any]] = []
    report: dict[str, Any] = {}
    for part in options.parts:
        results += map(asdict, session.measure(part, options.rounds))
        report = {"version": JSON_VERSION, **session.facts, "results": results}
        if options.json:  # after each part, so that a failure loses little
            options.json.write_text(json.dumps(report, indent=1) + "\n")
    return report


def main() -> None:
    options = parse_options()
    try:
        report = json.loads(options.load.read_text()) if options.load else measure_all(options)
        results = read_results(report)
        print_tables(report, results)
        if options.plots:
            draw(options.plots, results)
    except (CompareError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"gpu.py: {error}")


if __name__ == "__main__":
    main()
