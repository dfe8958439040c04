#!/usr/bin/env python3
"""Times Rondo beside Intel MPI, MPICH, Open MPI and UCC on this machine's host memory.

The contenders take turns in many short rounds, since the latency between cores can change from one
second to the next. All run the same timing loop on the same CPUs, and check their results.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
JSON_VERSION = 1
RONDO = "Rondo"
# Larger sizes take most of the time and vary least, so they sit out most rounds.
LARGEST_QUICK_SIZE = 4 << 20
ROUNDS_PER_LARGE_ROUND = 3
UCC_PROBE_CALLS = 200
TCP_PROBE_CALLS = 5000

# Each is a conda-forge package, installed in a folder of its name.
PACKAGES = {
    "impi_rt": ["impi_rt"],
    "mpich": ["mpich>=5"],
    "openmpi": ["openmpi>=5", "ucc"],
}


@dataclass(frozen=True)
class Peer:
    """An MPI library with its best settings for shared memory."""

    name: str
    package: str
    header_package: str
    launch_flags: tuple[str, ...]
    settings: dict[str, str]
    # Added when ranks outnumber cores.
    crowded_settings: dict[str, str] = field(default_factory=dict)
    # Added to keep it off shared memory, and on TCP over loopback.
    tcp_settings: dict[str, str] = field(default_factory=dict)


HYDRA_FLAGS = ("-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1")
OPEN_MPI_FLAGS = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
UCX_SETTINGS = {"UCX_TLS": "self,sm"}
OPEN_MPI_SETTINGS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_osc": "sm",
    "OMPI_MCA_mpi_yield_when_idle": "0",
}
OPEN_MPI_CROWDED = {"OMPI_MCA_mpi_yield_when_idle": "1"}
UCX_TCP = {"UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "lo"}
MPICH_TCP = {**UCX_TCP, "MPIR_CVAR_NOLOCAL": "1"}
OPEN_MPI_TCP = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
INTEL_TCP = {
    "I_MPI_FABRICS": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "I_MPI_COLL_INTRANODE": "pt2pt",
}
RONDO_TCP = {"NCCL_SHM_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo", "RONDO_NETWORK": "1"}
UCC_SETTINGS = {"OMPI_MCA_coll_ucc_enable": "1", "OMPI_MCA_coll_ucc_priority": "100"}

PEERS = {
    # Intel's package has no header, and shares MPICH's ABI.
    "intel": Peer(
        "Intel MPI",
        "impi_rt",
        "mpich",
        HYDRA_FLAGS,
        {"I_MPI_FABRICS": "shm"},
        {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1", "I_MPI_PIN": "0"},
        INTEL_TCP,
    ),
    "mpich": Peer("MPICH", "mpich", "mpich", HYDRA_FLAGS, UCX_SETTINGS, {}, MPICH_TCP),
    # MPICH's shared-memory collectives win on small sizes, and its plain messages on large ones.
    "mpich-p2p": Peer(
        "MPICH p2p",
        "mpich",
        "mpich",
        HYDRA_FLAGS,
        {**UCX_SETTINGS, "MPIR_CVAR_DEVICE_COLLECTIVES": "none"},
        {},
        MPICH_TCP,
    ),
    "openmpi": Peer(
        "Open MPI",
        "openmpi",
        "openmpi",
        OPEN_MPI_FLAGS,
        OPEN_MPI_SETTINGS,
        OPEN_MPI_CROWDED,
        OPEN_MPI_TCP,
    ),
    "ucc": Peer(
        "UCC",
        "openmpi",
        "openmpi",
        OPEN_MPI_FLAGS,
        {**OPEN_MPI_SETTINGS, **UCX_SETTINGS, **UCC_SETTINGS},
        OPEN_MPI_CROWDED,
        {**OPEN_MPI_TCP, **UCX_TCP, "UCC_TLS": "ucp,self"},
    ),
}


class CompareError(Exception):
    """A failure that the user can act on."""


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]  # takes the flags of `rondo bench`
    settings: dict[str, str]


@dataclass(frozen=True)
class Row:
    size: int
    medians: dict[str, float]

    @property
    def fastest_peer(self) -> str:
        peers = (name for name in self.medians if name != RONDO)
        return min(peers, key=self.medians.__getitem__)

    @property
    def speedup(self) -> float:
        return self.medians[self.fastest_peer] / self.medians[RONDO]


# Microseconds, by size and contender: one for each round that ran the size.
Samples = dict[int, dict[str, list[float]]]


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run(command: list[str], settings: dict[str, str] | None = None) -> str:
    """Gives the output. The benchmarks have a time limit of their own."""
    try:
        result = subprocess.run(
            command,
            env={**os.environ, **(settings or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
    except OSError as error:
        raise CompareError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode != 0:
        output = result.stdout + result.stderr
        raise CompareError(f"{command[0]} ended with status {result.returncode}:\n{output}")
    return result.stdout


def install(package: str, folder: Path) -> Path:
    prefix = folder / package
    if (prefix / "bin" / "mpiexec").exists():
        return prefix
    if not shutil.which("micromamba"):
        raise CompareError(f"{prefix} is missing, and there is no micromamba to install it with")
    specs = PACKAGES[package]
    note(f"Installing {' and '.join(specs)} from conda-forge into {prefix}")
    channel = ["--override-channels", "--channel", "conda-forge"]
    run(["micromamba", "create", "--yes", "--prefix", str(prefix), *channel, *specs])
    return prefix


def build_twin(prefix: Path, header_prefix: Path, twin: Path) -> None:
    sources = [
        ROOT / "bench/mpi_twin.c",
        ROOT / "src/cli/arguments.c",
        ROOT / "src/base/escape.c",
        ROOT / "src/base/types.c",
        *sorted(ROOT.glob("src/cli/bench/*.c")),
    ]
    includes = [f"-I{path}" for path in (ROOT / "include", ROOT / "src", header_prefix / "include")]
    library = prefix / "lib"
    linking = [f"-L{library}", "-Xlinker", f"-rpath={library}", "-lmpi", "-lm"]
    compiler = [os.environ.get("CC", "cc"), "-std=c11", "-O2", "-D_GNU_SOURCE"]
    twin.parent.mkdir(parents=True, exist_ok=True)
    run([*compiler, *includes, *map(str, sources), *linking, "-o", str(twin)])


def prepare_peers(options: argparse.Namespace, cpus: list[int]) -> list[Contender]:
    """`cpus` is where Rondo's ranks ran: empty if they outnumber the cores."""
    contenders = []
    built = set()
    for peer in (PEERS[key] for key in options.only):
        prefix = install(peer.package, options.peers)
        twin = options.build / "bench" / f"twin-{peer.package}"
        if twin not in built:
            build_twin(prefix, install(peer.header_package, options.peers), twin)
            built.add(twin)
        launcher = [str(prefix / "bin/mpiexec"), *peer.launch_flags, "-n", str(options.ranks)]
        pinning = ["--cpus", ",".join(map(str, cpus))] if cpus else []
        settings = {
            "I_MPI_ROOT": str(prefix),
            "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}",
            **peer.settings,
            **({} if cpus else peer.crowded_settings),
            **(peer.tcp_settings if options.tcp else {}),
        }
        contenders.append(Contender(peer.name, [*launcher, str(twin), *pinning], settings))
    return contenders


def benchmark(contender: Contender, flags: list[str], folder: Path) -> dict[str, Any]:
    # Through a file, since libraries write messages of their own to stdout.
    path = folder / f"round-{os.getpid()}.json"
    try:
        run([*contender.command, *flags, "-J", str(path)], contender.settings)
        report: dict[str, Any] = json.loads(path.read_text())
    finally:
        path.unlink(missing_ok=True)
    return report


def require_ucc_in_use(contender: Contender, flags: list[str]) -> None:
    """Open MPI falls back to its own collectives without a word, so ask UCC for a trace."""
    probe = ["--sizes", "1K", "-n", str(UCC_PROBE_CALLS)]
    settings = {**contender.settings, "UCC_COLL_TRACE": "info"}
    trace = run([*contender.command, *flags, *probe], settings)
    if trace.count("coll_init:") < UCC_PROBE_CALLS:
        raise CompareError("UCC did not run the calls: leave it out with --only")


def loopback_packets() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_packets").read_text())


def require_tcp_in_use(contender: Contender, flags: list[str]) -> None:
    """Libraries keep shortcuts through shared memory for tiny messages."""
    before = loopback_packets()
    probe = ["--sizes", "16", "-n", str(TCP_PROBE_CALLS), "--passes", "1"]
    run([*contender.command, *flags, *probe], contender.settings)
    if loopback_packets() - before < TCP_PROBE_CALLS:
        raise CompareError(f"{contender.name} did not use TCP: leave it out with --only")


def runs_in_round(index: int, sizes: list[int]) -> list[list[str]]:
    """The flags of each run that every contender makes in this round."""
    quick = ",".join(str(size) for size in sizes if size <= LARGEST_QUICK_SIZE)
    large = ",".join(str(size) for size in sizes if size > LARGEST_QUICK_SIZE)
    runs = [["--sizes", quick]] if quick else []
    if large and (not quick or index % ROUNDS_PER_LARGE_ROUND == 0):
        runs.append(["--sizes", large, "--passes", "1"])
    return runs


def run_rounds(
    contenders: list[Contender], flags: list[str], sizes: list[int], options: argparse.Namespace
) -> tuple[Samples, dict[str, str]]:
    """Also gives each contender's own account of its version."""
    samples: Samples = {size: {contender.name: [] for contender in contenders} for size in sizes}
    versions = {}
    deadline = time.monotonic() + options.seconds
    done = 0
    while done == 0 or (done < options.rounds if options.rounds else time.monotonic() < deadline):
        first = done % len(contenders)
        for run_flags in runs_in_round(done, sizes):
            for contender in contenders[first:] + contenders[:first]:
                report = benchmark(contender, [*flags, *run_flags], options.build / "bench")
                versions[contender.name] = report["library"]
                for result in report["results"]:
                    samples[result["bytes"]][contender.name].append(result["time_us"])
        done += 1
        note(f"Round {done} done")
    return samples, versions


def summarize(samples: Samples) -> list[Row]:
    return [
        Row(size, {name: statistics.median(times) for name, times in by_name.items()})
        for size, by_name in samples.items()
    ]


def mean_speedup(rows: list[Row]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows)


def format_size(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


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


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("collective", nargs="?", default="all_reduce", help="as in rondo bench (all_reduce)")
    add("--ranks", type=positive, default=2, help="processes (2)")
    add("--sizes", default="8,1K,32K,1M,16M,128M", help="in bytes (%(default)s)")
    add("--type", default="float32", help="an integer type, float32 or float64 (float32)")
    add("--op", default="sum", help="sum, prod, max or min (sum)")
    add("--in-place", action="store_true", help="use one buffer for input and output")
    add("--tcp", action="store_true", help="use TCP over loopback, not shared memory")
    add("--seconds", type=positive, default=120, help="start rounds for this long (120)")
    add("--rounds", type=positive, help="or run this many")
    add("--only", type=peer_list, default=list(PEERS), help=f"some of {','.join(PEERS)}")
    add("--build", type=folder_path, default=ROOT / "build", help="Rondo's build folder")
    add("--peers", type=folder_path, help="where the peers are, or go (peers in the build folder)")
    add("--json", type=Path, help="also write every round's times to this file")
    options = parser.parse_args()
    if options.collective == "setup":
        parser.error("setup is not a collective")
    if options.json and not options.json.resolve().parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    if options.collective == "sendrecv" and options.only != ["ucc"]:
        options.only = [key for key in options.only if key != "ucc"]  # it has only collectives
    options.peers = options.peers or options.build / "peers"
    return options


def compare(options: argparse.Namespace) -> None:
    command = options.build / "bin/rondo"
    if not command.exists():
        raise CompareError(f"{command} is missing: run make first")
    folder = options.build / "bench"
    folder.mkdir(exist_ok=True)
    flags = [options.collective, "-d", options.type, "-o", options.op]
    flags += ["--placement", "in" if options.in_place else "out"]

    host_bench = [str(command), "bench", "--device", "host", "--ranks", str(options.ranks)]
    rondo = Contender(RONDO, host_bench, RONDO_TCP if options.tcp else {})
    # A trial run checks the flags, chooses the CPUs and turns the sizes into numbers.
    trial = benchmark(rondo, [*flags, "--sizes", options.sizes, "--passes", "1"], folder)
    cpus = trial["cpus"]
    sizes = sorted({result["bytes"] for result in trial["results"]})
    peers = prepare_peers(options, cpus)
    for peer in peers:
        if peer.name == PEERS["ucc"].name:
            require_ucc_in_use(peer, flags)
    for contender in [rondo, *peers] if options.tcp else []:
        require_tcp_in_use(contender, flags)

    samples, versions = run_rounds([rondo, *peers], flags, sizes, options)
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


def main() -> int:
    try:
        compare(parse_options())
    except (CompareError, OSError) as error:
        note(f"compare.py: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
