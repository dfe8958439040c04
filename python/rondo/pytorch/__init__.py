"""The torch.distributed backend "rondo"."""
