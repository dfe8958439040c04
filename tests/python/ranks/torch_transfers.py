"""Sends and receives of CPU tensors, and monitored barriers, which behave as Gloo's do."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rondo

PATIENCE = timedelta(seconds=120)


def filled(value, count=1):
    return torch.full((count,), float(value))


@pytest.mark.parametrize("count", [1, 1 << 20])
def test_tags_match_in_any_order(group, rank, count):
    tensors = {tag: filled(tag * rank, count) for tag in (0, 1, 2**31 - 1)}
    if rank == 1:
        for work in [dist.isend(tensors[tag], 0, group, tag) for tag in tensors]:
            work.wait()
    elif rank == 0:
        for tag in reversed(tensors):
            dist.recv(tensors[tag], 1, group, tag)
            assert torch.equal(tensors[tag], filled(tag, count))


def test_a_receive_from_any_rank_names_its_sender(group, rank, size):
    if rank > 0:
        dist.send(filled(10 * rank), 0, group, tag=3)
        return
    tensor = filled(0)
    received = {dist.recv(tensor, group=group, tag=3): tensor.item() for _ in range(1, size)}
    assert received == {peer: 10 * peer for peer in range(1, size)}


def test_a_rank_sends_to_itself(group, rank):
    sent, received = torch.arange(8.0)[::2], filled(0, 4)
    transfers = [
        dist.P2POp(dist.isend, sent, rank, group),
        dist.P2POp(dist.irecv, received, rank, group),
    ]
    sending, receiving = dist.batch_isend_irecv(transfers)
    assert sending.wait() and receiving.wait()
    assert received.tolist() == [0, 2, 4, 6]


def test_the_clock_of_a_receive_starts_at_its_wait(group, rank):
    tensor = filled(7 * rank)
    dist.barrier(group)
    if rank == 0:
        group.set_timeout(timedelta(seconds=0.1))
        work = dist.irecv(tensor, 1, group)
        time.sleep(0.5)
        group.set_timeout(PATIENCE)
    dist.barrier(group)
    if rank == 1:
        dist.send(tensor, 0, group)
    elif rank == 0:
        work.wait()
        assert tensor.item() == 7
        group.set_timeout(timedelta(seconds=0.1))
        with pytest.raises(rondo.TimeoutError, match="rank 1"):
            dist.recv(tensor, 1, group)


def test_a_wait_that_runs_out_leaves_the_receive(group, rank):
    tensor = filled(7 * rank)
    if rank == 0:
        work = dist.irecv(tensor, 1, group)
        with pytest.raises(rondo.TimeoutError, match="recv is still under way"):
            work.wait(timedelta(milliseconds=20))
    dist.barrier(group)
    if rank == 1:
        dist.send(tensor, 0, group)
    elif rank == 0:
        work.wait()
        assert tensor.item() == 7


def test_destroy_cancels_a_receive_that_nobody_waits_for(device, rank, size):
    group = dist.new_group()
    work = dist.irecv(filled(0), (rank + 1) % size, group)
    dist.barrier()
    for peer in range(size):
        if peer == rank:
            dist.destroy_process_group(group)
        dist.barrier()
    # The last rank's sender left first, which that rank may have learnt in time.
    with pytest.raises(rondo.Error if rank == size - 1 else rondo.CanceledError):
        work.wait()


def test_a_thread_receives_while_another_reduces(group, rank, size):
    """Rank 1 joins the all-reduce only after the other thread's answer."""
    total, message = filled(1), filled(5 * rank)

    def answer():
        dist.recv(message, 1, group)
        dist.send(2 * message, 1, group)

    server = threading.Thread(target=answer if rank == 0 else None)
    server.start()
    if rank == 1:
        time.sleep(0.05)  # so that rank 0 is in its all-reduce
        dist.send(message, 0, group)
        dist.recv(message, 0, group)
        assert message.item() == 10
    dist.all_reduce(total, group=group)
    server.join()
    assert total.item() == size


def test_a_receive_of_another_size_is_a_mismatch(group, rank):
    if rank == 1:
        dist.isend(filled(1, 3), 0, group)
    elif rank == 0:
        with pytest.raises(rondo.MismatchError, match="3 float32"):
            dist.recv(filled(0, 4), 1, group)


@pytest.mark.parametrize("waits_for_all", [False, True])
def test_a_monitored_barrier_names_the_late_ranks(group, rank, size, waits_for_all):
    group.monitored_barrier(PATIENCE, wait_all_ranks=waits_for_all)
    late = ", ".join(map(str, range(1, size)))
    named = f"Ranks {late}" if waits_for_all else "Rank 1"
    if rank == 0:
        with pytest.raises(RuntimeError, match=f"{named} failed to pass monitoredBarrier in 50 ms"):
            group.monitored_barrier(timedelta(milliseconds=50), wait_all_ranks=waits_for_all)
    dist.barrier()
    if rank > 0:
        with pytest.raises(RuntimeError, match=f"Rank {rank} successfully reached monitored"):
            group.monitored_barrier(PATIENCE, wait_all_ranks=waits_for_all)
    group.monitored_barrier(PATIENCE, wait_all_ranks=waits_for_all)
