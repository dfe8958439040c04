"""Asynchrony, refusals, timeouts and aborts. A case that breaks a group makes its own."""

import signal
import subprocess
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel

import rondo

PATIENCE = 120


def ones(device, count=4):
    return torch.ones(count, device=device)


def test_work_runs_and_completes_behind_the_caller(group, rank, size):
    tensor = ones("cpu", 1 << 21)
    if rank == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        called_back = threading.Event()
        work.get_future().then(lambda _: called_back.set())
        assert not work.is_completed()
        with pytest.raises(TimeoutError):
            work.wait(timedelta(milliseconds=20))
        dist.barrier()
        assert called_back.wait(PATIENCE)
    else:
        dist.barrier()
        dist.all_reduce(tensor, group=group)
    assert torch.equal(tensor, size * ones("cpu", 1 << 21))


def test_ddp_reduces_during_the_backward_pass(group, rank):
    """Rank 0 stops in mid-pass until rank 1 has the result of an earlier bucket."""
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    parallel = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.01)
    reduced = threading.Event()

    def hook(_, bucket):
        future = dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()
        return future.then(lambda done: reduced.set() or done.value()[0])

    parallel.register_comm_hook(None, hook)
    parallel(ones("cpu", 64)).sum().backward()  # after which DDP forms its buckets
    reduced.clear()
    seen = []
    model[0].weight.register_hook(lambda _: seen.append(reduced.wait(PATIENCE)))
    parallel(ones("cpu", 64)).sum().backward()
    assert seen == [True]


def sum_when_rank_0_says(groups, rank):
    """Rank 0 gets futures that are not complete, and then calls dist.barrier()."""
    if rank > 0:
        dist.barrier()
    works = [dist.all_reduce(ones("cpu"), group=each, async_op=True) for each in groups]
    return [work.get_future() for work in works]


def assert_completes(future):
    is_done = threading.Event()
    future.add_done_callback(lambda _: is_done.set())
    assert is_done.wait(PATIENCE)
    return future.value()


def test_callbacks_may_wait_for_later_futures(group, rank, size):
    futures = sum_when_rank_0_says([group] * 6, rank)
    waiters = [each.then(lambda _: futures[-1].wait()[0][0].item()) for each in futures[:-1]]
    if rank == 0:
        dist.barrier()
    assert [assert_completes(waiter) for waiter in waiters] == [size] * 5


def test_callbacks_may_wait_for_other_groups(group, rank, size):
    """The ranks' callbacks come to two groups in different orders."""
    others = [dist.new_group(), dist.new_group()]

    def summer(other):
        def callback(_):
            tensor = ones("cpu")
            dist.all_reduce(tensor, group=other)
            return tensor[0].item()

        return callback

    futures = sum_when_rank_0_says([group] * 2, rank)
    if rank == 0:
        waiters = [each.then(summer(other)) for each, other in zip(futures, others, strict=True)]
        dist.barrier()
        assert [assert_completes(waiter) for waiter in waiters] == [size] * 2
    else:
        assert [summer(other)(None) for other in reversed(others)] == [size] * 2
    for other in others:
        dist.destroy_process_group(other)


def test_a_callback_s_own_calls_are_asynchronous(group, rank):
    answer = torch.zeros(1)

    def ask(_):
        answered = dist.irecv(answer, 1, group).get_future()
        dist.send(ones("cpu", 1), 1, group)
        return answered.wait()[0].item()

    (future,) = sum_when_rank_0_says([group], rank)
    if rank == 0:
        asker = future.then(ask)
        dist.barrier()
        assert assert_completes(asker) == 2
    elif rank == 1:
        dist.recv(answer, 0, group)
        dist.send(2 * answer, 0, group)


def thread_names():
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            names.append(path.read_text().strip())
    return names


def test_a_burst_of_futures_leaves_few_threads(group, rank):
    futures = sum_when_rank_0_says([group] * 200, rank)
    if rank == 0:
        dist.barrier()
    assert_completes(torch.futures.collect_all(futures))
    assert rank > 0 or "rondo-completer" in thread_names()
    deadline = time.monotonic() + PATIENCE
    while thread_names().count("rondo-completer") > 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_another_error_that_ends_a_wait_is_not_taken_for_the_result(group, rank, size):
    """A signal handler raises one here."""

    def handler(*_):
        raise rondo.PeerError("of another group")

    tensor = ones("cpu")
    if rank > 0:
        dist.barrier()
    work = dist.all_reduce(tensor, group=group, async_op=True)
    if rank == 0:
        previous = signal.signal(signal.SIGALRM, handler)
        with pytest.raises(rondo.PeerError, match="of another group"):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            work.wait()
        signal.signal(signal.SIGALRM, previous)
        assert not work.is_completed()
        dist.barrier()
    assert work.wait()
    assert tensor[0] == size


def test_ctrl_c_ends_a_blocking_call(group, rank):
    if rank == 0:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        command = ["sh", "-c", "read _; sleep 0.2; kill -INT $PPID"]
        presser = subprocess.Popen(command, stdin=subprocess.PIPE)
        with pytest.raises(KeyboardInterrupt):
            presser.stdin.close()
            dist.all_reduce(ones("cpu"), group=group)
        presser.wait()
        signal.signal(signal.SIGINT, previous)


def test_refusals_leave_the_group_usable(device, size):
    tensor, sparse = ones(device), ones("cpu").to_sparse()
    for message, call in {
        "sparse tensor takes only SUM": lambda: dist.all_reduce(sparse, ReduceOp.MAX),
        "op is and, which float32": lambda: dist.all_reduce(tensor, ReduceOp.BAND),
        "op is avg, which bool": lambda: dist.all_reduce(tensor.bool(), ReduceOp.AVG),
        "must have": lambda: dist.all_gather_into_tensor(ones(device, 5), tensor),
        "do not split": lambda: dist.all_to_all_single(ones(device, 7), ones(device, 7)),
        "a list has 1": lambda: dist.all_gather([tensor], tensor),
        "no rank 9": lambda: dist.isend(tensor, group_dst=9),
    }.items():
        with pytest.raises(rondo.Error, match=message):
            call()
    dist.all_reduce(tensor)
    assert tensor[0] == size


def test_a_mismatch_fails_the_work_and_its_future(group, rank):
    work = dist.all_reduce(ones("cpu", 4 + (rank == 1)), group=group, async_op=True)
    with pytest.raises(RuntimeError, match=r"rank 1.*5 float32"):
        work.get_future().wait()
    with pytest.raises(rondo.MismatchError):
        work.wait()
    assert not work.is_success()


def test_ddp_raises_the_error_of_a_bucket(group, rank):
    parallel = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
    loss = parallel(ones("cpu")).sum()
    if rank == 1:
        group.abort()
    else:
        with pytest.raises(RuntimeError, match=r"rank 1.*aborted"):
            loss.backward()


def test_a_timeout_names_the_late_rank(group, device, rank):
    """On a GPU the call has returned by then, and the next wait on the host raises the error."""
    tensor = ones(device)
    dist.all_reduce(tensor, group=group)
    tensor.tolist()
    group.set_timeout(timedelta(seconds=0.3))
    if rank != 1:
        with pytest.raises(rondo.TimeoutError, match=r"rank 1.*has not called"):
            dist.all_reduce(tensor, group=group)
            dist.barrier(group)
            pytest.fail("the result was used")
        group.abort()  # which lets the stream go on


def test_a_group_has_the_timeout_that_it_was_made_with(device, rank):
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=4))
    if rank == 0:
        with pytest.raises(rondo.TimeoutError, match=r"waited [4-9]\.\d s"):
            dist.barrier(group)
    dist.barrier()
    dist.destroy_process_group(group)


def barrier(group, seconds, is_async=False):
    options = dist.distributed_c10d.BarrierOptions()
    options.timeout = timedelta(seconds=seconds)
    options.asyncOp = is_async
    return group.barrier(options)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_barrier_has_a_timeout_of_its_own(group, rank, is_async):
    if rank != 1:
        with pytest.raises(rondo.TimeoutError, match=r"rank 1.*has not called"):
            barrier(group, 0.3, is_async).wait(timedelta(seconds=PATIENCE))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_barrier_may_outlast_rondo_timeout_and_leaves_it(device, rank, monkeypatch, is_async):
    monkeypatch.setenv("RONDO_TIMEOUT", "0.2")
    group = dist.new_group()
    time.sleep(0.5 if rank == 1 else 0)
    assert barrier(group, PATIENCE, is_async).wait()
    dist.barrier()
    if rank == 0:
        work = dist.all_reduce(ones("cpu"), group=group, async_op=True)
        with pytest.raises(rondo.TimeoutError, match="RONDO_TIMEOUT"):
            work.wait(timedelta(seconds=PATIENCE))
    dist.barrier()
    dist.destroy_process_group(group)


def test_an_abort_ends_a_wait_on_another_thread(group, device, rank):
    tensor = ones(device)
    dist.all_reduce(tensor, group=group)
    tensor.tolist()
    if rank == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        aborter = threading.Thread(target=lambda: time.sleep(0.1) or group.abort())
        aborter.start()
        with pytest.raises(rondo.AbortedError):
            work.wait(timedelta(seconds=PATIENCE))
        aborter.join()
        with pytest.raises(rondo.AbortedError):
            dist.all_reduce(tensor, group=group)


def test_the_default_group_can_be_made_again(device, size):
    for end in (dist.destroy_process_group, dist.distributed_c10d._abort_process_group):
        dist.barrier()
        end()
        dist.init_process_group("rondo", device_id=device if device.type == "cuda" else None)
        tensor = ones(device)
        dist.all_reduce(tensor)
        assert tensor[0] == size
