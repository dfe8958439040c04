"""Fits a small model with Lightning, which starts the other rank itself.

rondo run examples/pytorch/with_lightning.py
"""

import lightning
import torch
from torch.utils.data import DataLoader

losses: list[float] = []


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()
        losses.append(self.all_gather(loss).mean().item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, barebones=True
)
trainer.fit(Model(), DataLoader(torch.randn(256, 8), 16))
trainer.print("losses:", losses)
