"""Fits a small model with DeepSpeed's ZeRO stage 3.

DS_ACCELERATOR=cpu rondo run -n 2 examples/pytorch/with_deepspeed.py
"""

import deepspeed
import torch
import torch.distributed as dist

torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
engine, _, batches, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.1),
    training_data=torch.utils.data.TensorDataset(torch.randn(256, 8)),
    config={
        "train_micro_batch_size_per_gpu": 16,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 1024},
    },
)
losses = []
for (batch,) in batches:
    loss = (engine(batch) - batch.sum(1, keepdim=True)).square().mean()
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
if dist.get_rank() == 0:
    print("losses:", losses)
dist.destroy_process_group()
