"""Small PyTorch jobs on CPUs, each with a fault that its seed decides.

Sleeps stand in for computation, so the ranks may outnumber the cores. They are forked from this
process, which saves each of them the import of PyTorch.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # The first optimizer would import it in every rank.
import torch.distributed as dist
from plans import RANKS, Job
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

import rondo
from _rondo_autoload import steps as automatic_steps
from rondo.pytorch import build

WIDTH = 256
LAYERS = 4
MICROBATCHES = 4
WARMUP_STEPS = 2
STEPS = 5
FORWARD_SECONDS = 0.03  # of a step; the backward pass takes twice that
LOADING_SECONDS = 0.005
TIME_LIMIT = 60
CLONE_NEWNET = 0x40000000
Step = Callable[[], None]


class Work(torch.autograd.Function):
    """An operator, so PyTorch's profiler sees its time."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, seconds: float) -> torch.Tensor:
        ctx.seconds = seconds
        time.sleep(seconds)
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        time.sleep(2 * ctx.seconds)
        return gradients[0], None


class Layer(torch.nn.Module):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(WIDTH, WIDTH))
        self.seconds = seconds

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = Work.apply(tensor * self.weight, self.seconds)
        return result


def data_parallel(job: Job, slowness: float) -> tuple[torch.nn.Module, Step]:
    layers = [Layer(slowness * FORWARD_SECONDS / LAYERS) for _ in range(LAYERS)]
    model: torch.nn.Module = torch.nn.Sequential(*layers)
    if job.workload == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.25)
    else:
        mesh = init_device_mesh("cpu", (RANKS,))
        for module in [*layers, model]:
            fully_shard(module, mesh=mesh)
    return model, lambda: model(torch.ones(WIDTH, WIDTH)).sum().backward()


def pipeline(job: Job, slowness: float) -> tuple[torch.nn.Module, Step]:
    rank = dist.get_rank()
    layer = Layer(slowness * FORWARD_SECONDS / MICROBATCHES)
    stage = PipelineStage(layer, rank, RANKS, torch.device("cpu"))
    kind = ScheduleGPipe if job.workload == "gpipe" else Schedule1F1B
    schedule = kind(stage, MICROBATCHES, loss_fn=lambda output, _: output.sum())
    batch = torch.ones(MICROBATCHES, WIDTH, WIDTH)

    def step() -> None:
        inputs = [batch] if rank == 0 else []
        schedule.step(*inputs, target=batch if rank == RANKS - 1 else None)

    return layer, step


@contextlib.contextmanager
def marking(job: Job, path: Path) -> Iterator[Callable[[int], Any]]:
    """Gives what marks a step for the job's profiler."""
    if job.profiler == "rondo":
        yield rondo.trace.step
        return
    if job.profiler == "auto":
        yield contextlib.nullcontext
        return
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield lambda number: torch.profiler.record_function(f"ProfilerStep#{number}")
    profiler.export_chrome_trace(str(path))


def train(job: Job, rank: int, folder: Path) -> list[float]:
    """Returns the length of each step, by the rank's own clock."""
    is_culprit = rank in job.culprits
    is_slow = is_culprit and job.fault in ("one slow", "two slow")
    slowness = 1 + job.severity if is_slow and job.slow_part == "Work" else 1
    loading = LOADING_SECONDS
    if is_slow and job.slow_part == "loading":
        loading += 3 * FORWARD_SECONDS * job.severity
    lateness = job.severity / 2 if is_culprit and job.fault == "late start" else 0
    # With no marks, the steps that warm up are steps too.
    time.sleep(lateness if job.profiler == "auto" else 0)
    make = data_parallel if job.workload in ("ddp", "fsdp") else pipeline
    model, forward_and_backward = make(job, slowness)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def step() -> None:
        with torch.profiler.record_function("loading"):
            time.sleep(loading)
        forward_and_backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(WARMUP_STEPS):
        step()
    lengths = []
    with marking(job, folder / "traces" / f"rank{rank}.json") as mark:
        dist.barrier()
        time.sleep(0 if job.profiler == "auto" else lateness)
        for number in range(STEPS):
            began = time.perf_counter()
            with mark(number):
                step()
            lengths.append(time.perf_counter() - began)
    return lengths


def run_rank(job: Job, rank: int, folder: Path) -> None:
    os.environ["NCCL_SOCKET_IFNAME"] = "e0" if job.has_hosts else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if job.has_hosts:
        with open(f"/run/netns/host{rank}") as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) != 0:
                raise OSError(f"cannot enter the namespace of rank {rank}")
    torch.set_num_threads(1)
    if job.profiler == "auto":
        automatic_steps.mark()  # `import torch` does this under `rondo run --trace`.
    if job.profiler in ("rondo", "auto"):
        rondo.trace.start(folder / "traces")
    backend = "gloo" if job.profiler == "gloo" else "rondo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=RANKS)
    lengths = train(job, rank, folder)
    dist.barrier()
    rondo.trace.stop()
    dist.destroy_process_group()
    (folder / f"steps{rank}.json").write_text(json.dumps(lengths))


def shell(commands: str) -> None:
    subprocess.run(["sh", "-ec", commands], check=True)


def make_hosts() -> None:
    """A host for each rank, on one switch. This process must have namespaces of its own."""
    shell("""mkdir -p /run/netns; mount -t tmpfs none /run/netns; ip link set lo up
             ip link add name switch type bridge; ip link set switch up""")
    for rank in range(RANKS):
        host = f"host{rank}"
        shell(f"""ip netns add {host}; ip link add port{rank} type veth peer name e0 netns {host}
                  ip link set port{rank} master switch up; ip -n {host} link set lo up
                  ip -n {host} address add 10.77.0.{rank + 1}/24 dev e0
                  ip -n {host} link set e0 up""")


@contextlib.contextmanager
def throttled(job: Job) -> Iterator[None]:
    if job.fault != "slow link":
        yield
        return
    control = f"tc -n host{job.culprits[0]} qdisc"
    shell(f"{control} add dev e0 root tbf rate {70 / job.severity:.0f}mbit burst 32k latency 1s")
    try:
        yield
    finally:
        shell(f"{control} del dev e0 root")


def record(job: Job, folder: Path) -> None:
    build.ensure_built()
    (folder / "traces").mkdir(parents=True)
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(job, rank, folder)) for rank in range(RANKS)]
    deadline = time.monotonic() + TIME_LIMIT
    with throttled(job):
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
            rank.kill()
    if any(rank.exitcode != 0 for rank in ranks):
        raise SystemExit(f"the job failed: {job}")
