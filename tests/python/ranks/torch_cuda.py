"""What only CUDA tensors need: streams, the allocator, and the group's second communicator."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rondo

COUNT = 1 << 14


def filled(value, device, count=COUNT):
    return torch.full((count,), float(value), device=device)


def test_an_input_may_be_freed_while_its_work_is_pending(device, rank, size):
    whole = filled(0, device, size * COUNT)
    dist.all_reduce(whole)
    time.sleep(0.2 * (rank == 0))  # so that the others' second call waits behind their first
    dist.all_reduce(filled(0, device), async_op=True)
    work = dist.all_gather_into_tensor(whole, filled(rank, device), async_op=True)
    filled(-1, device)  # which would get the input's memory
    work.wait()
    assert torch.equal(whole.cpu(), torch.arange(float(size)).repeat_interleave(COUNT))


def test_a_callback_s_stream_waits_for_the_result(device, rank, size):
    tensor = filled(1, device)
    time.sleep(0.2 * (rank == 0))  # so that the others' work is pending
    future = dist.all_reduce(tensor, async_op=True).get_future()
    assert (future.then(lambda done: done.value()[0].clone()).wait().cpu() == size).all()


def test_a_group_may_begin_with_sends_both_ways(group, device, rank, size):
    peers = [peer for peer in range(size) if peer != rank]
    received = [filled(-1, device, 1 << 20) for _ in peers]
    transfers = [dist.P2POp(dist.isend, filled(rank, device, 1 << 20), to, group) for to in peers]
    for tensor, peer in zip(received, peers, strict=True):
        transfers.append(dist.P2POp(dist.irecv, tensor, peer, group))
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    assert [tensor.cpu().unique().item() for tensor in received] == peers


def test_the_first_operation_needs_every_rank(group, device, rank):
    if rank == 1:
        group.set_timeout(timedelta(seconds=0.2))
        with pytest.raises(rondo.TimeoutError, match="first CUDA operation connects all"):
            dist.send(filled(1, device), 0, group)


def test_a_receive_from_any_rank_takes_a_pair(device, rank, size):
    tensor = filled(rank, device)
    if size > 2:
        with pytest.raises(rondo.UsageError, match="give src"):
            dist.recv(tensor)
    elif rank == 1:
        dist.send(tensor, 0)
    else:
        assert dist.recv(tensor) == 1
        assert (tensor.cpu() == 1).all()
