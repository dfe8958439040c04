"""One rank of the DDP benchmark, which bench/gpu.py starts. Rank 0 prints the result as JSON.

The model is eight 2048 x 2048 linear layers, at batch 2048. With one rank it trains without DDP.
"""

import json
import os
import statistics
import time

import torch
import torch.distributed as dist

WIDTH = 2048
LAYERS = 8
WARMUP_STEPS = 5
PASSES = 5
STEPS_IN_A_PASS = 5


def time_steps(model: torch.nn.Module, batch: torch.Tensor, steps: int) -> float:
    """In milliseconds a step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps * 1e3


def check_replicas_agree(model: torch.nn.Module) -> None:
    """Each rank has its own batch, so their weights stay equal only if gradients are shared."""
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    of_rank_zero = weights.clone()
    dist.broadcast(of_rank_zero, 0)
    if not torch.equal(weights, of_rank_zero):
        raise SystemExit("the ranks' weights differ")


def main() -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(rank)
    layers = (torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS))
    model: torch.nn.Module = torch.nn.Sequential(*layers)
    batch = torch.randn(WIDTH, WIDTH, device="cuda")
    if size > 1:
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(model)
    time_steps(model, batch, WARMUP_STEPS)
    times = [time_steps(model, batch, STEPS_IN_A_PASS) for _ in range(PASSES)]
    if size > 1:
        check_replicas_agree(model)
        dist.destroy_process_group()
    if rank == 0:
        print(json.dumps({"step_ms": statistics.median(times)}))


if __name__ == "__main__":
    main()
