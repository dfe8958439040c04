"""The MPI libraries that Rondo is timed beside: how each is installed, set up and checked."""

from __future__ import annotations

import argparse
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from side_by_side import CompareError, Library, note, run

ROOT = Path(__file__).resolve().parents[1]
UCC_PROBE_CALLS = 200
TCP_PROBE_CALLS = 5000
TWIN_FILES = "collective host library options report worker workload"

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
    # Added when ranks outnumber cores. None if nothing stops it spinning, and it then sits out.
    crowded_settings: dict[str, str] | None
    # Added to keep it off shared memory, and on TCP over loopback.
    tcp_settings: dict[str, str]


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
MPICH_CROWDED = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "MPIR_CVAR_POLLS_BEFORE_YIELD": "1"}
UCX_TCP = {"UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "lo"}
MPICH_TCP = {**UCX_TCP, "MPIR_CVAR_NOLOCAL": "1"}
OPEN_MPI_TCP = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
INTEL_TCP = {
    "I_MPI_FABRICS": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "I_MPI_COLL_INTRANODE": "pt2pt",
}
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
    "mpich": Peer("MPICH", "mpich", "mpich", HYDRA_FLAGS, UCX_SETTINGS, None, MPICH_TCP),
    # MPICH's shared-memory collectives win on small sizes, and its plain messages on large ones.
    "mpich-p2p": Peer(
        "MPICH p2p",
        "mpich",
        "mpich",
        HYDRA_FLAGS,
        {**UCX_SETTINGS, "MPIR_CVAR_DEVICE_COLLECTIVES": "none"},
        MPICH_CROWDED,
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
        ROOT / "tools/rondo/arguments.c",
        ROOT / "bench/mpi_twin.c",
        ROOT / "src/util/text.c",
        ROOT / "src/util/types.c",
        *(ROOT / f"tools/rondo/bench/{name}.c" for name in TWIN_FILES.split()),
    ]
    folders = (ROOT / "include", ROOT / "src", ROOT / "tools", header_prefix / "include")
    includes = [f"-I{path}" for path in folders]
    library = prefix / "lib"
    linking = [f"-L{library}", "-Xlinker", f"-rpath={library}", "-lmpi", "-lm"]
    compiler = [os.environ.get("CC", "cc"), "-std=c11", "-O2", "-D_GNU_SOURCE"]
    twin.parent.mkdir(parents=True, exist_ok=True)
    run([*compiler, *includes, *map(str, sources), *linking, "-o", str(twin)])


def prepare_peers(options: argparse.Namespace, cpus: list[int]) -> list[Library]:
    """`cpus` is where Rondo's ranks ran: empty if they outnumber the cores."""
    libraries = []
    built = set()
    for peer in (PEERS[key] for key in options.only):
        crowded_settings = {} if cpus else peer.crowded_settings
        if crowded_settings is None:
            note(f"{peer.name} sits out: it spins through its time slices")
            continue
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
            **crowded_settings,
            **(peer.tcp_settings if options.tcp else {}),
        }
        libraries.append(Library(peer.name, [*launcher, str(twin), *pinning], settings))
    if not libraries:
        raise CompareError("no peer is left to compare with: give another with --only")
    return libraries


def require_ucc_in_use(library: Library, flags: list[str]) -> None:
    """Open MPI falls back to its own collectives without a word, so ask UCC for a trace."""
    probe = ["--sizes", "1K", "-n", str(UCC_PROBE_CALLS)]
    settings = {**library.settings, "UCC_COLL_TRACE": "info"}
    trace = run([*library.command, *flags, *probe], settings)
    if trace.count("coll_init:") < UCC_PROBE_CALLS:
        raise CompareError("UCC did not run the calls: leave it out with --only")


def loopback_packets() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_packets").read_text())


def require_tcp_in_use(library: Library, flags: list[str]) -> None:
    """Libraries keep shortcuts through shared memory for tiny messages."""
    before = loopback_packets()
    probe = ["--sizes", "16", "-n", str(TCP_PROBE_CALLS), "--passes", "1"]
    run([*library.command, *flags, *probe], library.settings)
    if loopback_packets() - before < TCP_PROBE_CALLS:
        raise CompareError(f"{library.name} did not use TCP: leave it out with --only")
