"""How groups are made, split, shrunk and reconfigured."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import rondo
from rondo.pytorch import backend

PATIENCE = timedelta(seconds=120)
kept_until_exit = []


def total_of(group, rank, device="cpu"):
    """Each member's rank in the job is a bit of the result."""
    tensor = torch.tensor([1 << rank], device=device)
    group.allreduce([tensor]).wait()
    return tensor.item()


def options_for(name, members, rank, timeout=PATIENCE):
    options = c10d._DistributedBackendOptions()
    options.store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())
    options.group_id, options.global_ranks_in_group = name, members
    options.group_rank, options.group_size = members.index(rank), len(members)
    options.timeout = timeout
    return options


def test_a_restarted_group_meets_through_the_same_store(device, rank, size):
    """Each rank in turn leaves its keys in the store, from an attempt that nobody else makes."""
    everyone = list(range(size))
    for early in everyone:
        if rank == early:
            with pytest.raises(rondo.TimeoutError, match='did not join group "restarted"'):
                backend.create(options_for("restarted", everyone, rank, timedelta(seconds=0.1)))
        dist.barrier()
        made = backend.create(options_for("restarted", everyone, rank))
        assert total_of(made, rank) == (1 << size) - 1
        made.shutdown()


def test_a_wrapper_s_backend_gives_a_work_for_a_blocking_call(device, rank, size):
    made = backend.create(options_for("wrapped", list(range(size)), rank))
    options = c10d.AllreduceOptions()
    options.asyncOp = False
    assert made.allreduce([torch.ones(1)], options).result()[0].item() == size
    made.shutdown()


def test_groups_of_one_name_with_other_members_never_meet(device, rank, size):
    """This is what comes of calling new_group only for one's own groups."""
    if size < 3:
        pytest.skip("it takes three ranks")
    if rank < 2:
        members = [0, 2] if rank == 0 else [2, 1]
        with pytest.raises(rondo.TimeoutError, match="rank 2 of the job did not join"):
            backend.create(options_for("mistaken", members, rank, timedelta(seconds=0.5)))
    dist.barrier()


def test_nccl_comm_id_does_not_join_groups(device, rank, size, monkeypatch):
    monkeypatch.setenv("NCCL_COMM_ID", "127.0.0.1:23999")
    for first in range(size):
        members = sorted({first, (first + 1) % size})
        group = dist.new_group(members)
        if rank in members:
            assert total_of(group, rank) == sum(1 << member for member in members)
            dist.destroy_process_group(group)


def test_an_error_gives_the_group_s_name_and_the_job_s_ranks(device, rank, size):
    last = size - 1
    group = dist.new_group([last - 1, last])
    if rank == last - 1:
        group.set_timeout(timedelta(seconds=0.1))
        with pytest.raises(rondo.TimeoutError) as raised:
            dist.barrier(group)
        assert f'"{group.group_name}"' in str(raised.value)
        assert size == 2 or f"rank {last} of the job" in str(raised.value)
    dist.barrier()
    if rank >= last - 1:
        dist.destroy_process_group(group)


def test_a_split(group, device, rank, size):
    part = group.split_group([0, size - 1], group_name="ends")
    if rank in (0, size - 1):
        assert (part.rank(), part.size()) == (int(rank > 0), 2)
        assert total_of(part, rank, device) == 1 + (1 << size - 1)
        part.shutdown()
    else:
        assert part is None
    assert total_of(group, rank, device) == (1 << size) - 1


@pytest.mark.parametrize("has_failed", [False, True])
def test_shrink_group(device, rank, size, has_failed):
    group = dist.new_group()
    world = dist.distributed_c10d._world
    count = world.group_count
    dist.barrier()
    if rank == 0:
        dist.distributed_c10d._abort_process_group(group)
    else:
        if has_failed:
            with pytest.raises(rondo.PeerError):
                total_of(group, rank)
        smaller = dist.shrink_group([0], group, shrink_flags=int(has_failed))
        assert (smaller.rank(), smaller.size()) == (rank - 1, size - 1)
        assert total_of(smaller, rank) == (1 << size) - 2
        dist.destroy_process_group(smaller)
    world.group_count = count + 1  # which names later groups, and has missed one on rank 0
    dist.barrier()


@pytest.mark.skipif(not hasattr(c10d, "ReconfigureOptions"), reason="this PyTorch lacks it")
def test_reconfigure(device, rank, size):
    options = options_for("changing", [rank], rank)
    options.enable_reconfigure = True
    changing = backend.create(options)
    with pytest.raises(rondo.UsageError, match="until a reconfigure"):
        total_of(changing, rank)

    everyone = list(range(size))
    for number, members in enumerate([everyone, everyone[1:], everyone[::-1]]):
        handles = [None] * size
        dist.all_gather_object(handles, changing.get_reconfigure_handle())
        if rank not in members:
            changing.abort()
            continue
        request = c10d.ReconfigureOptions()
        request.uuid, request.timeout = number, PATIENCE
        request.handles = [handles[member] for member in members]
        changing.reconfigure(request).wait()
        assert (changing.rank(), changing.size()) == (members.index(rank), len(members))
        assert total_of(changing, rank, device) == sum(1 << member for member in members)
    changing.shutdown()


def test_rondo_serves_one_device_type_beside_another_backend(device, rank, size):
    has_nccl = (
        device.type == "cuda" and dist.is_nccl_available() and torch.cuda.device_count() >= size
    )
    other = "nccl" if has_nccl else "gloo"
    group = dist.new_group(backend=f"cpu:rondo,cuda:{other}")
    assert group._get_backend(torch.device("cpu")).name() == "rondo"
    assert group._get_backend(torch.device("cuda")).name() == other
    for where in ("cpu", device) if has_nccl else ("cpu",):
        assert total_of(group, rank, where) == (1 << size) - 1
    dist.barrier()
    dist.destroy_process_group(group)


def test_a_process_may_exit_with_work_under_way(device, rank, size):
    """The job fails if a rank then hangs or crashes."""
    abandoned = backend.create(options_for("abandoned", list(range(size)), rank))
    work = abandoned.recv([torch.zeros(4)[::2]], (rank + 1) % size, 0)
    work.get_future().then(lambda _: None)
    kept_until_exit.append(abandoned)
    assert not work.is_completed()
    dist.barrier()


def test_destroyed_groups_leave_no_descriptors(device, rank):
    def descriptors_after_a_group():
        group = dist.new_group()
        total_of(group, rank)
        dist.destroy_process_group(group)
        dist.barrier()
        return len(os.listdir("/proc/self/fd"))

    first = descriptors_after_a_group()
    for _ in range(10):
        descriptors_after_a_group()
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while len(os.listdir("/proc/self/fd")) > first:
        assert time.monotonic() < deadline
        time.sleep(0.01)
