"""Tables and plots of what bench/gpu.py has measured."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plot import chart, format_size
from side_by_side import CompareError

JSON_VERSION = 1
SHARING = {"processes": "processes", "threads": "threads", "mps": "under MPS"}


@dataclass(frozen=True)
class Result:
    test: str  # a collective, or "ddp"
    sharing: str
    ranks: int
    schedule: str
    bytes: int
    time_us: float
    beside: str
    beside_us: float

    def job(self) -> str:
        schedule = "" if self.schedule == "auto" else f", {self.schedule}"
        return f"{self.ranks} {SHARING[self.sharing]}{schedule}"


@dataclass(frozen=True)
class Cell:
    """Medians over the rounds."""

    time_us: float
    beside_us: float
    speedup: float


# By test and what it ran beside, then by job, then by size.
Tables = dict[tuple[str, str], dict[str, dict[int, Cell]]]


def read_results(report: Any) -> Tables:
    if not isinstance(report, dict) or report.get("version") != JSON_VERSION:
        raise CompareError(f"these are not results of version {JSON_VERSION}")
    rounds = defaultdict(list)
    tables: Tables = defaultdict(lambda: defaultdict(dict))
    try:
        for result in (Result(**fields) for fields in report["results"]):
            rounds[result.test, result.beside, result.job(), result.bytes].append(result)
        for (test, beside, job, size), results in rounds.items():
            tables[test, beside][job][size] = Cell(
                statistics.median(result.time_us for result in results),
                statistics.median(result.beside_us for result in results),
                statistics.median(result.beside_us / result.time_us for result in results),
            )
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise CompareError(f"these results are damaged: {error!r}") from error
    return tables


def print_tables(report: dict[str, Any], tables: Tables) -> None:
    for fact in ("gpu", "library", "peer", "read_and_written_gbps"):
        print(f"# {fact}: {report.get(fact, 'not known')}")
    print("# Each row has Rondo's microseconds, the other's, and the other's over Rondo's.")
    for (test, beside), jobs in tables.items():
        print(f"\n{test} beside {beside}")
        for job, cells in jobs.items():
            for size, cell in cells.items():
                print(
                    f"  {job:<20}{format_size(size) if size else '':>8}"
                    f"{cell.time_us:11.1f}{cell.beside_us:11.1f}{cell.speedup:7.2f}"
                )


def draw(folder: Path, tables: Tables) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, sharing, beside in (
        ("gpu_processes", "processes", "floor"),
        ("gpu_threads", "threads", "NCCL"),
        ("gpu_mps", "mps", "NCCL"),
    ):
        table = tables.get(("all_reduce", beside), {})
        jobs = {job: cells for job, cells in table.items() if SHARING[sharing] in job}
        if jobs:
            sizes = list(next(iter(jobs.values())))
            series = {job: [cells[size].speedup for size in sizes] for job, cells in jobs.items()}
            title = f"All-reduce on one GPU, beside {'the floor' if beside == 'floor' else beside}"
            chart(folder / f"{name}.svg", title, "times as fast", sizes, series)
