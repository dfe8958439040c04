#!/usr/bin/env python3
"""Times JAX on CPUs with Rondo beside Gloo, and how soon a killed process is named.

A process has one kind of collectives for life, so each round starts a job for each library. A
figure is the median over the rounds of the slowest process's time. Every call is awaited, and every
result is checked. The Python that runs this needs JAX.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "examples"))
import jax_mesh  # noqa: E402

SIZES = [1 << power for power in range(10, 25, 2)]
RANKS = {"psum": 2, "model": 4, "kill": 4}
FLAGS = {"Gloo": [], "Rondo": ["--jax-cpu"]}
JOB_SECONDS = 170
BATCHES = 5


def report(name: str, value: float) -> None:
    os.write(sys.stdout.fileno(), f"\nfigure {json.dumps([name, value])}\n".encode())


def microseconds(call: Callable[[], Any], seconds: float) -> float:
    def slowest(repeats: int) -> float:
        call().block_until_ready()  # which lines the processes up
        start = time.perf_counter()
        for _ in range(repeats):
            call().block_until_ready()
        return float(process_allgather((time.perf_counter() - start) / repeats).max())

    slowest(1)
    repeats = max(1, round(seconds / BATCHES / slowest(2)))
    return 1e6 * statistics.median(slowest(repeats) for _ in range(BATCHES))


def time_psum(options: argparse.Namespace) -> None:
    mesh = Mesh(jax.devices(), "x")
    parts = PartitionSpec("x")
    psum = partial(jax.lax.psum, axis_name="x")
    total = jax.jit(jax.shard_map(psum, mesh=mesh, in_specs=parts, out_specs=PartitionSpec()))
    for size in options.sizes:
        mine = np.full(size // 4, jax.process_index() + 1, np.float32)
        array = jax.make_array_from_process_local_data(NamedSharding(mesh, parts), mine)
        np.testing.assert_array_equal(total(array), sum(range(mesh.size + 1)))
        report(f"psum of {size} B", microseconds(partial(total, array), options.seconds))


def time_model(options: argparse.Namespace) -> None:
    train, weights = jax_mesh.set_up(np.reshape(jax.devices(), (2, 2)))
    train_alone, weights_alone = jax_mesh.set_up([jax.local_devices()[:1]])
    np.testing.assert_allclose(train(weights)[1], train_alone(weights_alone)[1], rtol=1e-5)
    report("step of the model", microseconds(lambda: train(weights)[1], 10 * options.seconds))


def time_kill(_: argparse.Namespace) -> None:
    """The monotonic clock is the same in all processes of a host."""
    train, weights = jax_mesh.set_up(np.reshape(jax.devices(), (2, 2)))
    train(weights)[1].block_until_ready()
    if jax.process_index() == 3:
        report("killed", time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        train(weights)[1].block_until_ready()
    except (RuntimeError, ValueError) as error:
        if "(rank 3 of the job) died" in str(error):
            report(f"named on {jax.process_index()}", time.monotonic())
    time.sleep(2)  # so that no other process learns anything from this one's exit
    os._exit(0)


def work(options: argparse.Namespace) -> None:
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    jax.distributed.initialize(address, size, rank, coordinator_bind_address=address)
    {"psum": time_psum, "model": time_model, "kill": time_kill}[options.work](options)


def run_job(part: str, library: str, options: argparse.Namespace) -> dict[str, float]:
    launcher = [options.build / "bin/rondo", "run", "-n", str(RANKS[part]), *FLAGS[library]]
    job = subprocess.run(
        [*launcher, sys.executable, __file__, *sys.argv[1:], "--work", part],
        env={**os.environ, "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=JOB_SECONDS,
        check=False,
    )
    lines = [line for line in job.stdout.splitlines() if line.startswith("figure ")]
    figures = dict(json.loads(line.removeprefix("figure ")) for line in lines)
    has_failed = len(figures) != RANKS[part] if part == "kill" else job.returncode != 0
    if has_failed:
        sys.exit(f"{part} failed with {library}:\n{job.stderr}")
    return figures


def compare(part: str, options: argparse.Namespace) -> None:
    rounds = [
        {library: run_job(part, library, options) for library in FLAGS}
        for _ in range(options.rounds)
    ]
    ratios = []
    for name in rounds[0]["Gloo"]:
        gloo, rondo = (statistics.median(each[key][name] for each in rounds) for key in FLAGS)
        ratios.append(gloo / rondo)
        print(f"{name:<24}{gloo:12.1f}{rondo:12.1f}{gloo / rondo:8.1f}x", flush=True)
    if len(ratios) > 1:
        print(f"{'geometric mean':<48}{statistics.geometric_mean(ratios):8.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--parts", nargs="+", choices=list(RANKS), default=list(RANKS))
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.25, help="for a size in a round")
    parser.add_argument("--work", choices=list(RANKS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1 or min(options.sizes) < 4:
        parser.error("it takes at least one round, and sizes of at least 4 bytes")
    if options.work:
        work(options)
        return

    print(f"{f'JAX {jax.__version__}, microseconds':<28}{'Gloo':>8}{'Rondo':>12}")
    for part in options.parts:
        if part == "kill":
            jobs = [run_job(part, "Rondo", options) for _ in range(options.rounds)]
            slowest = max(max(times.values()) - times["killed"] for times in jobs)
            print(f"{'a kill is named, at worst':<36}{1e6 * slowest:12.1f}")
        else:
            compare(part, options)


if __name__ == "__main__":
    main()
