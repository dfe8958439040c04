"""The torch.distributed backend "rondo". It is written in Python, so it links no libtorch."""
