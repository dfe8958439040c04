#!/usr/bin/env python3
"""Makes the comparisons on host memory that docs/reference/performance.md gives, and draws them."""

from __future__ import annotations

import argparse
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import compare
from plot import Series, chart, format_size
from side_by_side import ratio, run_rounds

SIZES = [8, 1 << 10, 32 << 10, 1 << 20, 16 << 20, 128 << 20]

# The arguments of compare.py for each line of a plot.
ALL_REDUCE = {
    "2 ranks": [],
    "2 ranks, ncclMemAlloc": ["--mem-alloc"],
    "8 ranks": ["--ranks", "8"],
    "2 ranks, TCP": ["--tcp", "--sizes", "8,1K,32K,1M,16M"],
}
OTHERS = {
    name.replace("_", "-"): [name]
    for name in ("all_gather", "reduce_scatter", "broadcast", "all_to_all")
}
PLOTS = ("all-reduce", "collectives", "types")


def speedups(lines: dict[str, list[str]], shared: list[str]) -> Series:
    sizes = ["--sizes", ",".join(map(str, SIZES))]
    series = {}
    for name, arguments in lines.items():
        rows = compare.compare(compare.parse_options([*shared, *sizes, *arguments]))
        series[name] = [row.speedup for row in rows]
    return series


def narrow_rates(shared: list[str]) -> Series:
    options = compare.parse_options(shared)
    wide, *narrow = ("float32", "bfloat16", "float16")
    rondo = compare.rondo_for(options)
    libraries = [replace(rondo, name=name, flags=["-d", name]) for name in (wide, *narrow)]
    samples, _ = run_rounds(libraries, ["--placement", "out"], SIZES, 2, options.rounds)
    return {
        name: [ratio(samples[size][wide], samples[size][name]) for size in SIZES] for name in narrow
    }


def show(path: Path, title: str, unit: str, series: Series) -> None:
    chart(path, title, unit, SIZES, series)
    print(f"\n{title}: {unit}\n{'':24}", *(f"{format_size(size):>8}" for size in SIZES), "    mean")
    for name, values in series.items():
        cells = [f"{value:8.2f}" for value in values] + [" " * 8] * (len(SIZES) - len(values))
        print(f"{name:24}", *cells, f"{statistics.geometric_mean(values):8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="--build, --peers, --only and --rounds go on to compare.py."
    )
    parser.add_argument("--plots", type=Path, default=Path("build/plots"), help="(%(default)s)")
    parser.add_argument("--just", choices=PLOTS, help="make only this plot")
    options, shared = parser.parse_known_args()
    options.plots.mkdir(parents=True, exist_ok=True)
    unit = "speedup over the fastest peer"
    for name in [options.just] if options.just else PLOTS:
        path = options.plots / f"host-{name}.svg"
        if name == "all-reduce":
            show(path, "All-reduce on 2 cores", unit, speedups(ALL_REDUCE, shared))
        elif name == "collectives":
            show(path, "Other collectives on 2 ranks", unit, speedups(OTHERS, shared))
        else:
            show(path, "Sums of narrow types", "rate, as a part of float32's", narrow_rates(shared))


if __name__ == "__main__":
    sys.exit(compare.exit_status_of(main))
