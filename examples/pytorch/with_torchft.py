"""One replica of a job that goes on while replicas die and come back. It needs PyTorch 2.14.

torchft_lighthouse --min_replicas 1 --bind 127.0.0.1:29510 &
export TORCHFT_LIGHTHOUSE=http://127.0.0.1:29510
rondo run -n 1 examples/pytorch/with_torchft.py    # once for each replica
"""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft


def train(steps: int) -> None:
    dist.init_process_group("rondo", enable_reconfigure=True)
    model = torch.nn.Linear(8, 1)
    sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        sgd.load_state_dict(state["sgd"])

    manager = torchft.Manager(
        dist.group.WORLD,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "sgd": sgd.state_dict()},
        min_replica_size=1,
        timeout=timedelta(seconds=10),
    )
    replica = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, sgd)
    torch.manual_seed(os.getpid())
    while manager.current_step() < steps:
        batch = torch.randn(16, 8)
        targets = batch.sum(1, keepdim=True) + 0.1 * torch.randn(16, 1)
        optimizer.zero_grad()  # finds the living replicas, and regroups if they have changed
        loss = (replica(batch) - targets).square().mean()
        loss.backward()
        optimizer.step()  # does nothing if the all-reduce failed
        print(f"step {manager.current_step()} of {manager.num_participants()} replicas: {loss:.3g}")
    manager.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(steps=1000)
