#!/usr/bin/env python3
"""Times Rondo beside Intel MPI, MPICH, Open MPI and UCC on this machine's host memory.

All run the same timing loop on the same CPUs, take turns, and check their results.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peers import PEERS, ROOT, prepare_peers, require_tcp_in_use, require_ucc_in_use
from plot import format_size
from side_by_side import CompareError, Library, Samples, benchmark, note, ratio, run_rounds

JSON_VERSION = 1
RONDO = "Rondo"
RONDO_TCP = {"NCCL_SHM_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo", "RONDO_NETWORK": "1"}


@dataclass(frozen=True)
class Row:
    size: int
    medians: dict[str, float]
    speedups: dict[str, float]  # over each peer

    @property
    def fastest_peer(self) -> str:
        return min(self.speedups, key=self.speedups.__getitem__)

    @property
    def speedup(self) -> float:
        return self.speedups[self.fastest_peer]


def summarize(samples: Samples) -> list[Row]:
    rows = []
    for size, by_name in samples.items():
        medians = {name: statistics.median(times) for name, times in by_name.items()}
        speedups = {name: ratio(by_name[name], by_name[RONDO]) for name in by_name if name != RONDO}
        rows.append(Row(size, medians, speedups))
    return rows


def mean_speedup(rows: list[Row]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows)


def format_time(microseconds: float) -> str:
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:#.3g}"


def format_table(rows: list[Row]) -> str:
    lines = [["size", *rows[0].medians, "fastest peer", "speedup"]]
    for row in rows:
        times = map(format_time, row.medians.values())
        lines.append([format_size(row.size), *times, row.fastest_peer, f"{row.speedup:.2f}"])
    table = ["".join(f"{cell:>13}" for cell in line) for line in lines]
    footer = f"Speedup over the fastest peer, geometric mean: {mean_speedup(rows):.2f}"
    return "\n".join([*table, footer])


def write_json(path: Path, heading: dict[str, Any], samples: Samples) -> None:
    rows = summarize(samples)
    results = [
        {
            "bytes": row.size,
            "median_us": row.medians,
            "rounds_us": samples[row.size],
            "fastest_peer": row.fastest_peer,
            "speedup": row.speedup,
        }
        for row in rows
    ]
    document = {"version": JSON_VERSION, **heading, "results": results}
    path.write_text(json.dumps({**document, "speedup": mean_speedup(rows)}, indent=1) + "\n")


def peer_list(text: str) -> list[str]:
    keys = list(dict.fromkeys(text.split(",")))
    if not set(keys) <= PEERS.keys():
        raise argparse.ArgumentTypeError(f"choose among {', '.join(PEERS)}")
    return keys


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def folder_path(text: str) -> Path:
    return Path(text).resolve()


def parse_options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("collective", nargs="?", default="all_reduce", help="as in rondo bench (all_reduce)")
    add("--ranks", type=positive, default=2, help="processes (2)")
    add("--sizes", default="8,1K,32K,1M,16M,128M", help="in bytes (%(default)s)")
    add("--type", default="float32", help="an integer type, float32 or float64 (float32)")
    add("--op", default="sum", help="sum, prod, max or min (sum)")
    add("--in-place", action="store_true", help="use one buffer for input and output")
    add("--tcp", action="store_true", help="use TCP over loopback, not shared memory")
    add("--mem-alloc", action="store_true", help="take Rondo's buffers from ncclMemAlloc")
    add("--rounds", type=positive, default=3, help="times to start the libraries anew (3)")
    add("--only", type=peer_list, default=list(PEERS), help=f"some of {','.join(PEERS)}")
    add("--build", type=folder_path, default=ROOT / "build", help="Rondo's build folder")
    add("--peers", type=folder_path, help="where the peers are, or go (peers in the build folder)")
    add("--json", type=Path, help="also write every round's times to this file")
    options = parser.parse_args(arguments)
    if options.collective == "setup":
        parser.error("setup is not a collective")
    if options.json and not options.json.resolve().parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    if options.collective == "sendrecv" and options.only != ["ucc"]:
        options.only = [key for key in options.only if key != "ucc"]  # it has only collectives
    options.peers = options.peers or options.build / "peers"
    return options


def rondo_for(options: argparse.Namespace) -> Library:
    command = options.build / "bin/rondo"
    if not command.exists():
        raise CompareError(f"{command} is missing: run make first")
    return Library(
        RONDO,
        [str(command), "bench", "--device", "host", "--ranks", str(options.ranks)],
        RONDO_TCP if options.tcp else {},
        ["-R", "1"] if options.mem_alloc else [],
    )


def compare(options: argparse.Namespace) -> list[Row]:
    flags = [options.collective, "-d", options.type, "-o", options.op]
    flags += ["--placement", "in" if options.in_place else "out"]
    rondo = rondo_for(options)
    # A trial run checks the flags, chooses the CPUs and turns the sizes into numbers.
    trial = benchmark(rondo, [*flags, "--sizes", options.sizes, "--passes", "1"])
    cpus = trial["cpus"]
    sizes = sorted({result["bytes"] for result in trial["results"]})
    peers = prepare_peers(options, cpus)
    for peer in peers:
        if peer.name == PEERS["ucc"].name:
            require_ucc_in_use(peer, flags)
    for library in [rondo, *peers] if options.tcp else []:
        require_tcp_in_use(library, flags)

    samples, versions = run_rounds([rondo, *peers], flags, sizes, options.ranks, options.rounds)
    place = f"on CPUs {','.join(map(str, cpus))}" if cpus else "not pinned"
    place += ", over TCP" if options.tcp else ""
    print(f"{' '.join(flags)}: {options.ranks} ranks, {place}; median times in microseconds")
    for name, version in versions.items():
        print(f"  {name}: {version}")
    print(format_table(summarize(samples)))
    if options.json:
        heading = {"flags": flags, "ranks": options.ranks, "cpus": cpus, "libraries": versions}
        heading["tcp"] = options.tcp
        write_json(options.json, heading, samples)
    return summarize(samples)


def exit_status_of(work: Callable[[], object]) -> int:
    try:
        work()
    except (CompareError, OSError) as error:
        note(f"{Path(sys.argv[0]).name}: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(exit_status_of(lambda: compare(parse_options(sys.argv[1:]))))
