#!/usr/bin/env python3
"""Times `rondo analyze` on a gzipped PyTorch trace, beside `gzip -dc`.

It also times ten times the events, ten times the ranks of a made-up job, and one rank for each
core. It exits with 1 if a target is missed. Peak memory needs GNU time.
"""

import argparse
import gzip
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COPIES = 10
RANKS = 32
Command = list[str | Path]


class Cost(NamedTuple):
    cpu: float
    wall: float


def run(command: Command) -> Cost:
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    after, end = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    return Cost(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, end - start)


def peak_mebibytes(command: Command) -> float:
    # A child of this process would report our own peak, which it inherits.
    result = subprocess.run(["time", "-f", "%M", *command], capture_output=True, check=True)
    return int(result.stderr.split()[-1]) / 1024


def shifted(event: dict[str, Any], microseconds: float, ids: int) -> dict[str, Any]:
    copy = {**event, "ts": event["ts"] + microseconds} if "ts" in event else dict(event)
    if "correlation" in event.get("args", {}):
        copy["args"] = {**event["args"], "correlation": event["args"]["correlation"] + ids}
    return copy


def write_copies(path: Path, events: list[dict[str, Any]], copies: int) -> None:
    """The job as if it had run `copies` times as long."""
    spans = [event for event in events if event.get("ph") == "X"]
    period = max(e["ts"] + e["dur"] for e in spans) - min(e["ts"] for e in spans) + 1
    with gzip.open(path, "wt", compresslevel=1) as file:
        for copy in range(copies):
            text = json.dumps([shifted(event, copy * period, copy << 32) for event in events])
            file.write(("," if copy else "[") + text[1:-1])
        file.write("]")


def made_up_rank(rank: int, size: int) -> dict[str, Any]:
    """20 steps of 10 layers, each with an all-reduce. Rank 1 computes for longer."""
    events = []

    def add(cat: str, name: str, start: int, length: int, **args: Any) -> None:
        where = {"pid": 0, "tid": 1, "ts": 1000 + start, "dur": length}
        events.append({"ph": "X", "cat": cat, "name": name, **where, "args": args})

    for layer in range(200):
        start, work = 1000 * layer, 800 if rank == 1 else 400
        if layer % 10 == 0:
            add("user_annotation", f"ProfilerStep#{layer // 10}", start, 10_000)
        kernels = [(f"gemm{n}", start + 20 + n * work // 4, work // 4) for n in range(4)]
        for name, begin, length in [*kernels, ("ncclAllReduce", start + 20 + work, 950 - work)]:
            link = len(events)
            add("cuda_runtime", "cudaLaunchKernel", begin - 10, 2, correlation=link)
            add("kernel", name, begin, length, correlation=link)
    return {"distributedInfo": {"rank": rank, "world_size": size}, "traceEvents": events}


def write_job(folder: Path, size: int) -> None:
    folder.mkdir()
    for rank in range(size):
        text = json.dumps(made_up_rank(rank, size)).encode()
        (folder / f"{rank}.gz").write_bytes(gzip.compress(text, compresslevel=1))


def prepare(trace: Path, folder: Path, cores: int) -> None:
    with gzip.open(trace) as file:
        events = json.load(file)["traceEvents"]
    write_copies(folder / "once.gz", events, 1)
    write_copies(folder / "longer.gz", events, COPIES)
    write_job(folder / "few", RANKS)
    write_job(folder / "many", COPIES * RANKS)
    (folder / "ranks").mkdir()
    for rank in range(cores):
        shutil.copy(folder / "once.gz", folder / "ranks" / f"{rank}.gz")


def measure(rondo: Path, trace: Path, folder: Path, rounds: int) -> bool:
    commands: dict[str, Command] = {
        "gzip -dc": ["gzip", "-dc", trace],
        "rondo analyze": [rondo, "analyze", trace],
        "the events once": [rondo, "analyze", folder / "once.gz"],
        f"the events {COPIES} times": [rondo, "analyze", folder / "longer.gz"],
        f"{RANKS} ranks": [rondo, "analyze", folder / "few"],
        f"{COPIES * RANKS} ranks": [rondo, "analyze", folder / "many"],
        "a file for each core": [rondo, "analyze", folder / "ranks"],
    }
    # They take turns, so that a change in the machine's speed falls on all.
    samples = zip(*([run(c) for c in commands.values()] for _ in range(rounds)), strict=True)
    costs = [Cost(*map(statistics.median, zip(*sample, strict=True))) for sample in samples]
    print(f"{'medians of ' + str(rounds):24}{'CPU s':>8}{'wall s':>8}")
    for name, cost in zip(commands, costs, strict=True):
        print(f"{name:24}{cost.cpu:8.3f}{cost.wall:8.3f}")

    unpack, analyze, once, longer, few, many, parallel = costs
    targets = [
        ("CPU time over gzip's", analyze.cpu / unpack.cpu, 1.5),
        (f"{COPIES} times over once", longer.cpu / once.cpu, 1.2 * COPIES),
        (f"{COPIES} times the ranks", many.cpu / few.cpu, 1.2 * COPIES),
        (
            f"peak MiB, {COPIES * RANKS} ranks",
            peak_mebibytes(commands[f"{COPIES * RANKS} ranks"]),
            32,
        ),
        ("peak MiB", peak_mebibytes(commands["rondo analyze"]), 32),
    ]
    print(f"\n{'cores kept busy':24}{parallel.cpu / parallel.wall:8.2f}")
    for name, value, limit in targets:
        print(f"{name:24}{value:8.2f}  {'within' if value <= limit else 'MISSES'} {limit:g}")
    return all(value <= limit for _, value, limit in targets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--rondo", type=Path, default=ROOT / "build" / "bin" / "rondo")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not shutil.which("time"):
        parser.error("GNU time is not installed")
    with tempfile.TemporaryDirectory() as folder:
        prepare(arguments.trace, Path(folder), len(os.sched_getaffinity(0)))
        return 0 if measure(arguments.rondo, arguments.trace, Path(folder), arguments.rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
