"""Trains a tiny GPT-2 with Hugging Face's Trainer and torch.compile.

rondo run -n 2 examples/pytorch/with_trainer.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
rows = (torch.randint(64, (64, 1)) + torch.arange(16)) % 64
trainer = Trainer(
    GPT2LMHeadModel(config),
    TrainingArguments(
        use_cpu=True,
        torch_compile=True,
        max_steps=8,
        learning_rate=0.01,
        per_device_train_batch_size=4,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
trainer.train()
if trainer.is_world_process_zero():
    print("losses:", [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
trainer.accelerator.end_training()
