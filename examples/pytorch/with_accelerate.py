"""Fits a small model with Accelerate.

rondo run -n 2 examples/pytorch/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
model, optimizer, batches = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(torch.randn(256, 8), 16)
)
losses = []
for batch in batches:
    loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    losses.append(accelerator.reduce(loss, "mean").item())
accelerator.print("losses:", losses)
accelerator.end_training()
