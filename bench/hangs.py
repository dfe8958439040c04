#!/usr/bin/env python3
"""Plants hangs in real PyTorch jobs, and counts those in which `rondo analyze` names the rank.

Each job trains with DistributedDataParallel, and also reduces within pairs of ranks. One rank goes
wrong in one step, and then all dump their Flight Recorders. It exits with 1 unless every culprit is
named, and no other rank.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # DDP imports this, and the ranks need not each do so
import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[1]
FAULTS = ("stalls", "other_call", "skips_backward", "skips_pair", "other_group", "dies", "leaves")
FORK = multiprocessing.get_context("fork")
LIMIT = 120
# The job has hung once the fault has struck and no rank has moved for so long.
QUIET_SECONDS = 1.0


class Plan(NamedTuple):
    fault: str
    backend: str
    size: int
    culprit: int
    step: int
    is_json: bool
    damage: str  # to the dump of an innocent rank


def plan_of(seed: int, backends: list[str]) -> Plan:
    rng = random.Random(seed)
    size = rng.choice([4, 4, 6])
    return Plan(
        fault=FAULTS[seed % len(FAULTS)],
        backend=backends[seed % len(backends)],
        size=size,
        culprit=rng.randrange(size),
        step=rng.randrange(4, 9),
        is_json=rng.random() < 0.3,
        damage=rng.choice(["none", "none", "cut", "missing"]),
    )


def train(rank: int, plan: Plan, moves: Any, has_struck: Any) -> None:
    pairs = [dist.new_group([first, first + 1]) for first in range(0, plan.size, 2)]
    pair = pairs[rank // 2]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
    for step in itertools.count():
        moves[rank] += 1
        fault = plan.fault if (rank, step) == (plan.culprit, plan.step) else None
        if fault:
            has_struck.set()
        if fault == "stalls":
            time.sleep(LIMIT)
        elif fault == "dies":
            os._exit(1)
        elif fault == "leaves":
            dist.barrier()
        elif fault == "other_call":
            dist.broadcast(torch.ones(1), (rank + 1) % plan.size)
        elif fault == "other_group":
            dist.all_reduce(torch.ones(1), group=pair)
        if fault != "skips_backward":
            model(torch.ones(16)).sum().backward()
        if fault != "skips_pair":
            dist.all_reduce(torch.ones(8), group=pair)
        dist.all_reduce(torch.ones(1))


def dump(path: Path, plan: Plan) -> None:
    c10d: Any = torch._C._distributed_c10d
    write = c10d._dump_fr_trace_json if plan.is_json else c10d._dump_fr_trace
    has_own_recorder = plan.backend == "rondo" and torch.__version__ >= "2.15"
    path.write_bytes(write(backend="rondo") if has_own_recorder else write())


def run_rank(rank: int, plan: Plan, folder: Path, moves: Any, has_struck: Any, ask: Any) -> None:
    def dump_when_asked() -> None:
        if ask.acquire(timeout=LIMIT):
            dump(folder / "dumps" / f"trace_{rank}", plan)
        os._exit(0)

    os.environ.update(TORCH_FR_BUFFER_SIZE="2000", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.dup2(os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    torch.set_num_threads(1)
    threading.Thread(target=dump_when_asked).start()
    dist.init_process_group(plan.backend, f"file://{folder}/store", rank=rank, world_size=plan.size)
    # A backend may notice the fault, and raise an error in place of hanging.
    with suppress(RuntimeError):
        train(rank, plan, moves, has_struck)
    time.sleep(LIMIT)


def record(plan: Plan, folder: Path) -> None:
    (folder / "dumps").mkdir()
    moves, has_struck = FORK.Array("i", plan.size, lock=False), FORK.Event()
    asks = [FORK.Semaphore(0) for _ in range(plan.size)]
    ranks = [
        FORK.Process(target=run_rank, args=(rank, plan, folder, moves, has_struck, ask))
        for rank, ask in enumerate(asks)
    ]
    try:
        for rank in ranks:
            rank.start()
        if not has_struck.wait(LIMIT):
            sys.exit(f"the job never reached its fault:\n{(folder / 'log0').read_text()}")
        seen = None
        while seen != (seen := list(moves)):
            time.sleep(QUIET_SECONDS)
        for ask in asks:
            ask.release()
        for rank in ranks:
            rank.join(LIMIT)
    finally:
        for rank in ranks:
            rank.kill()


def damage(plan: Plan, dumps: Path) -> None:
    """Spares the culprit's partner, the only witness in their pair, and a job that lacks a dump."""
    path = dumps / f"trace_{(plan.culprit + 2) % plan.size}"
    if plan.damage == "missing" and plan.fault != "dies":
        path.unlink()
    elif plan.damage == "cut" and plan.fault != "dies":
        os.truncate(path, path.stat().st_size * 2 // 3)


def judge(plan: Plan, folder: Path, rondo: Path) -> bool:
    record(plan, folder)
    damage(plan, folder / "dumps")
    command: list[str | Path] = [rondo, "analyze", "--format", "json", folder / "dumps"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    is_right = [rank for hang in report["hangs"] for rank in hang["ranks"]] == [plan.culprit]
    print("right" if is_right else "WRONG", plan, *report["findings"], sep="\n    ", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rondo", type=Path, default=ROOT / "build" / "bin" / "rondo")
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--backends", nargs="+", default=["gloo", "rondo"])
    parser.add_argument("--keep", type=Path, help="a folder for the dumps")
    arguments = parser.parse_args()
    right = 0
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.jobs):
            folder = (arguments.keep or Path(scratch)).absolute() / str(seed)
            folder.mkdir(parents=True)
            right += judge(plan_of(seed, arguments.backends), folder, arguments.rondo)
    print(f"named the rank in {right} of {arguments.jobs}")
    return 0 if right == arguments.jobs else 1


if __name__ == "__main__":
    sys.exit(main())
