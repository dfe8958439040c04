"""Times Rondo's all-reduce from Python beside two floors, on CPUs.

    torchrun --standalone --nproc-per-node 2 bench/call_cost.py

`dist.all_reduce` runs beside PyTorch's backend "fake", which does nothing. The operator
`torch.ops.rondo.all_reduce_` runs beside DeepSpeed's shared-memory kernel, if that is installed.
The timing is that of beside_gloo.py.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from beside_gloo import Calls, median_microseconds
from torch import Tensor

SIZES = [1 << shift for shift in range(10, 25)]
LARGEST_BESIDE_FAKE = 8 << 10
# The value of DeepSpeed's vector_kernel_level that each type needs: AVX2, and AVX-512.
KERNEL_LEVELS = {torch.float32: 1, torch.bfloat16: 2}


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def start_deepspeed() -> int:
    """Compiles its kernel at the first run, and gives the level that this CPU supports."""
    if importlib.util.find_spec("deepspeed") is None:
        return 0
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(dist.get_world_size()))
    builders = importlib.import_module("deepspeed.ops.op_builder.cpu")
    kernel = builders.ShareMemCommBuilder().load(verbose=False)
    kernel.initialize(dist.get_world_size(), dist.get_rank())
    dist.barrier()
    # DeepSpeed would leave its shared memory behind.
    meeting = f"{os.getuid()}_{os.environ['MASTER_ADDR']}_{os.environ['MASTER_PORT']}"
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{meeting}_{dist.get_rank()}").unlink()
    return int(kernel.vector_kernel_level())


def check_sums(tensor: Tensor, calls: Calls) -> None:
    for name, call in calls.items():
        tensor.fill_(dist.get_rank() + 1)
        call()
        if (tensor != sum(range(dist.get_world_size() + 1))).any():
            raise SystemExit(f"{name} gave a wrong sum")
    tensor.zero_()  # which stays finite however often it is summed


def beside_fake(options: argparse.Namespace) -> None:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    groups = {name: dist.new_group(backend=name) for name in ("fake", "rondo")}
    say(f"{'dist.all_reduce':<24}{'fake':>12}{'rondo':>12}{'more':>12}")
    for size in [8, *(size for size in options.sizes if size <= LARGEST_BESIDE_FAKE)]:
        tensor = torch.empty(size // 4)
        calls: Calls = {
            name: partial(dist.all_reduce, tensor, group=group) for name, group in groups.items()
        }
        check_sums(tensor, {"rondo": calls["rondo"]})
        fake, rondo = median_microseconds(calls, options).values()
        say(f"{f'{size} B of float32':<24}{fake:12.2f}{rondo:12.2f}{rondo - fake:12.2f}")


def beside_deepspeed(options: argparse.Namespace) -> None:
    level = 0 if options.without_deepspeed else start_deepspeed()
    say(f"{'operator':<24}{'rondo':>12}{'DeepSpeed':>12}{'speedup':>12}")
    for dtype, needed_level in KERNEL_LEVELS.items():
        for size in options.sizes:
            tensor = torch.empty(size // dtype.itemsize, dtype=dtype)
            calls: Calls = {"rondo": partial(torch.ops.rondo.all_reduce_, tensor)}
            if level >= needed_level:
                calls["DeepSpeed"] = partial(torch.ops.deepspeed.inference_all_reduce_, tensor)
            check_sums(tensor, calls)
            rondo, *others = median_microseconds(calls, options).values()
            label = f"{size} B of {str(dtype).removeprefix('torch.')}"
            beside = "".join(f"{other:12.2f}{other / rondo:11.2f}x" for other in others)
            say(f"{label:<24}{rondo:12.2f}{beside}")
        if level < needed_level:
            say(f"DeepSpeed is not in use, or has no kernel for {dtype} on this CPU.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.02, help="for a library in a round")
    parser.add_argument("--without-deepspeed", action="store_true", help="skip its compilation")
    options = parser.parse_args()
    if options.rounds < 1 or min(options.sizes) < 4:
        parser.error("it takes at least one round, and sizes of at least 4 bytes")

    dist.init_process_group("rondo")
    say(f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks, microseconds")
    beside_fake(options)
    beside_deepspeed(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
