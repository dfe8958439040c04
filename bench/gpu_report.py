"""Tables and plots of what bench/gpu.py has measured."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plot import chart, format_size
from side_by_side import CompareError

JSON_VERSION = 1
MIB = 1 << 20
SHARING = {"processes": "processes", "threads": "threads", "mps": "under MPS"}


def describe_job(sharing: str, ranks: int, schedule: str = "auto", variant: str = "") -> str:
    words = [f"{ranks} {SHARING[sharing]}", "" if schedule == "auto" else schedule, variant]
    return ", ".join(filter(None, words))


@dataclass(frozen=True)
class Result:
    test: str  # a collective, or "ddp"
    sharing: str
    ranks: int
    schedule: str
    bytes: int
    time_us: float
    beside: str
    beside_us: float | None  # None if that one failed
    variant: str = ""

    def job(self) -> str:
        return describe_job(self.sharing, self.ranks, self.schedule, self.variant)


@dataclass(frozen=True)
class Cell:
    """Medians over the rounds. The last two are NaN if only Rondo has a time."""

    time_us: float
    beside_us: float
    speedup: float

    @staticmethod
    def of(rounds: list[Result]) -> Cell:
        pairs = [(each.time_us, each.beside_us) for each in rounds if each.beside_us is not None]
        if not pairs:
            return Cell(statistics.median(each.time_us for each in rounds), math.nan, math.nan)
        return Cell(
            statistics.median(own for own, _ in pairs),
            statistics.median(other for _, other in pairs),
            statistics.median(other / own for own, other in pairs),
        )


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
            tables[test, beside][job][size] = Cell.of(results)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise CompareError(f"these results are damaged: {error!r}") from error
    return tables


def print_memory(rows: list[dict[str, Any]]) -> None:
    print("\nms to make a communicator, and device MiB a rank for the first and for a further one")
    for row in rows:
        print(
            f"  {describe_job(row['sharing'], row['ranks']):<20}{row['median_ms']:8.1f}"
            f"{row['device_bytes'] / MIB:11.1f}{row['further_device_bytes'] / MIB:11.1f}"
        )


def print_report(report: dict[str, Any], tables: Tables) -> None:
    for fact in ("gpu", "library", "peer", "read_and_written_gbps"):
        print(f"# {fact}: {report.get(fact, 'not known')}")
    print("# Each row has Rondo's microseconds, the other's, and the other's over Rondo's.")
    for (test, beside), jobs in tables.items():
        print(f"\n{test} beside {beside}")
        width = max(map(len, jobs))
        for job, cells in jobs.items():
            for size, cell in cells.items():
                row = f"  {job:<{width}}{format_size(size) if size else '':>9}{cell.time_us:11.1f}"
                if math.isnan(cell.speedup):
                    print(f"{row}{'failed':>11}")
                else:
                    print(f"{row}{cell.beside_us:11.1f}{cell.speedup:7.2f}")
    if report.get("memory"):
        print_memory(report["memory"])
    for failure in report.get("failures", []):
        print(f"# failed: {failure['what']}")


def draw(folder: Path, tables: Tables) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, sharing, beside in (
        ("gpu_processes", "processes", "floor"),
        ("gpu_threads", "threads", "NCCL"),
        ("gpu_mps", "mps", "NCCL"),
    ):
        jobs = {
            job: cells
            for job, cells in tables.get(("all_reduce", beside), {}).items()
            if SHARING[sharing] in job and not any(math.isnan(c.speedup) for c in cells.values())
        }
        if jobs:
            sizes = list(next(iter(jobs.values())))
            series = {job: [cells[size].speedup for size in sizes] for job, cells in jobs.items()}
            title = f"All-reduce on one GPU, beside {'the floor' if beside == 'floor' else beside}"
            chart(folder / f"{name}.svg", title, "times as fast", sizes, series)
