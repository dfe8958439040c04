"""Times Rondo beside Gloo from Python, on CPUs.

    torchrun --standalone --nproc-per-node 2 bench/beside_gloo.py

Both run in the same processes and take turns in short rounds. A figure is the median over the
rounds of the slowest rank's time. The libraries' results are compared before anything is timed.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import rondo

SIZES = [8, 1 << 10, 32 << 10, 1 << 20, 16 << 20, 64 << 20]
WIDTH = 384
HEADS = 6
LAYERS = 6
CONTEXT = 64
BATCH = 2

Calls = dict[str, Callable[[], Any]]


def slowest_seconds(call: Callable[[], Any], repeats: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def median_microseconds(calls: Calls, options: argparse.Namespace) -> dict[str, float]:
    repeats = {}
    for name, call in calls.items():
        slowest_seconds(call, 2)
        repeats[name] = max(1, round(options.seconds / slowest_seconds(call, 2)))
    rounds = [
        {name: slowest_seconds(call, repeats[name]) for name, call in calls.items()}
        for _ in range(options.rounds)
    ]
    return {name: 1e6 * statistics.median(each[name] for each in rounds) for name in calls}


def race(label: str, calls: Calls, options: argparse.Namespace) -> None:
    medians = median_microseconds(calls, options)
    row = f"{label:<24}{medians['gloo']:12.1f}"
    for name in list(calls)[1:]:
        row += f"{medians[name]:12.1f}{medians['gloo'] / medians[name]:8.2f}x"
    if dist.get_rank() == 0:
        print(row, flush=True)


def all_reduce(size: int, groups: dict[str, Any], comm: rondo.Communicator) -> Calls:
    tensor = torch.empty(size // 4)
    calls: Calls = {
        name: partial(dist.all_reduce, tensor, group=group) for name, group in groups.items()
    }
    calls["module"] = partial(comm.all_reduce, tensor.numpy())
    for call in calls.values():
        tensor.fill_(comm.rank + 1)
        call()
        torch.testing.assert_close(tensor.unique().item(), float(sum(range(comm.size + 1))))
    tensor.zero_()  # which stays finite however often it is summed
    return calls


def training_step(group: Any) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
    model = DistributedDataParallel(encoder, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    inputs, targets = torch.randn(2, BATCH, CONTEXT, WIDTH)

    def step() -> Tensor:
        optimizer.zero_grad()
        functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        return encoder.layers[0].linear1.weight

    return step


class ShardedLayer(nn.Module):
    """A decoder layer whose heads and hidden units are dealt to the ranks, as in Megatron-LM."""

    def __init__(self, group: Any) -> None:
        super().__init__()
        self.group = group
        self.heads = HEADS // group.size()
        share = WIDTH // group.size()
        self.project_in = nn.Linear(WIDTH, 3 * share, bias=False)
        self.project_out = nn.Linear(share, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * share, bias=False)
        self.down = nn.Linear(4 * share, WIDTH, bias=False)
        self.cache = torch.randn(2, self.heads, CONTEXT, WIDTH // HEADS)

    def summed(self, part: Tensor) -> Tensor:
        dist.all_reduce(part, group=self.group)
        return part

    def forward(self, token: Tensor) -> Tensor:
        projected = self.project_in(functional.layer_norm(token, [WIDTH])).view(3, self.heads, -1)
        self.cache[:, :, -1] = projected[1:]
        attended = functional.scaled_dot_product_attention(projected[0, :, None], *self.cache)
        token = token + self.summed(self.project_out(attended.view(1, -1)))
        hidden = functional.gelu(self.up(functional.layer_norm(token, [WIDTH])))
        return token + self.summed(self.down(hidden))


def decoding_step(group: Any) -> Callable[[], Tensor]:
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(*(ShardedLayer(group) for _ in range(LAYERS)))
    token = torch.linspace(-1, 1, WIDTH).view(1, WIDTH)
    return partial(torch.no_grad()(model.forward), token)


def on_each(make: Callable[[Any], Callable[[], Tensor]], groups: dict[str, Any]) -> Calls:
    calls: Calls = {name: make(group) for name, group in groups.items()}
    torch.testing.assert_close(calls["rondo"](), calls["gloo"]())
    return calls


def main() -> None:
    parts = ["all_reduce", "ddp", "decode"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.05, help="for a library in a round")
    options = parser.parse_args()
    if options.rounds < 1 or min(options.sizes) < 4:
        parser.error("it takes at least one round, and sizes of at least 4 bytes")

    dist.init_process_group("rondo")
    if HEADS % dist.get_world_size() and "decode" in options.parts:
        parser.error(f"decode needs a rank count that divides its {HEADS} heads")
    os.environ["RONDO_REPLACE_GLOO"] = "0"  # `rondo run` would make this group Rondo's too
    groups = {"gloo": dist.new_group(backend="gloo"), "rondo": dist.group.WORLD}
    with rondo.init() as comm:
        if comm.rank == 0:
            print(f"PyTorch {torch.__version__}, {comm.size} ranks, float32, microseconds")
            print(f"{'':<24}{'Gloo':>12}{'backend rondo':>21}{'module rondo':>21}")
        if "all_reduce" in options.parts:
            for size in options.sizes:
                race(f"all-reduce of {size} B", all_reduce(size, groups, comm), options)
        if "ddp" in options.parts:
            race("DDP step", on_each(training_step, groups), options)
        if "decode" in options.parts:
            race("decoded token", on_each(decoding_step, groups), options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
