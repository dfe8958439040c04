"""Waits end when they should, with the library's text. Each case breaks its own communicator."""

import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import rondo


@pytest.fixture(scope="session")
def world():
    with rondo.init() as made:
        yield made


@pytest.fixture
def fresh_id(world):
    return bytes(world.broadcast(bytearray(rondo.unique_id())))


@pytest.fixture
def comm(world, fresh_id):
    made = rondo.join(fresh_id, world.rank, world.size)
    world.barrier()
    yield made
    world.barrier()
    made.abort()


@contextmanager
def soon(action):
    """The timer's thread can run only if the waiting call has let go of the GIL."""
    timer = threading.Timer(0.2, action)
    timer.start()
    try:
        yield
    finally:
        timer.join()


def become_the_only_thread():
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()


@pytest.fixture(params=["alone", "among threads"])
def threads(request):
    """A blocking collective takes another path when there are other threads."""
    if request.param == "alone":
        become_the_only_thread()
        yield
        return
    has_ended = threading.Event()
    bystander = threading.Thread(target=has_ended.wait)
    bystander.start()
    yield
    has_ended.set()
    bystander.join()


@contextmanager
def handling_ctrl_c(handler):
    """An alarm stands in for it, since that needs no thread."""
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def interrupted(wait, *arguments):
    with pytest.raises(KeyboardInterrupt), handling_ctrl_c(signal.default_int_handler):
        wait(*arguments)


@pytest.mark.parametrize("is_behind_a_request", [False, True])
def test_ctrl_c_ends_a_blocking_call_and_tells_the_others(
    world, comm, threads, is_behind_a_request
):
    if comm.rank == 0:
        if is_behind_a_request:
            pending = comm.recv(np.ones(1), 1, async_op=True)
            time.sleep(0.05)  # so that the proxy's thread takes it on
            assert not pending.done()
        interrupted(comm.all_reduce, np.ones(4))
        with pytest.raises(rondo.AbortedError, match="interrupted"):
            comm.barrier()
    world.barrier()
    if comm.rank > 0:
        with pytest.raises(rondo.PeerError, match="rank 0"):
            comm.all_reduce(np.ones(4))
            comm.barrier()


def test_ctrl_c_and_a_time_limit_leave_asynchronous_work_running(world, comm):
    if comm.rank > 0:
        world.barrier()
    work = comm.all_reduce(np.ones(4), async_op=True)
    if comm.rank == 0:
        interrupted(work.wait)
        with pytest.raises(TimeoutError):
            work.wait(0.01)
        assert not work.done()
        world.barrier()
    assert work.wait()[0] == comm.size


def test_ctrl_c_ends_a_join_and_a_close(comm):
    if comm.rank == 0:
        interrupted(rondo.join, rondo.unique_id(), 0, 2)
        comm.recv(np.ones(1), 1, async_op=True)
        interrupted(comm.close)


@pytest.mark.parametrize("ending", ["abort", "close"])
def test_a_signal_handler_may_end_the_communicator(comm, ending, threads):
    if comm.rank == 0:
        with pytest.raises(rondo.AbortedError), handling_ctrl_c(lambda *_: getattr(comm, ending)()):
            comm.barrier()


def test_a_handler_that_returns_lets_the_call_go_on(world, comm, threads):
    if comm.rank == 0:
        with handling_ctrl_c(lambda *_: world.barrier()):
            assert comm.all_reduce(np.ones(1))[0] == comm.size
    else:
        world.barrier()
        comm.all_reduce(np.ones(1))


def test_an_abort_ends_another_thread_s_wait(comm):
    if comm.rank == 0:
        with pytest.raises(rondo.AbortedError), soon(comm.abort):
            comm.barrier()


def test_a_blocking_collective_lets_other_threads_send_and_receive(comm):
    """Rank 1 joins the collective only after an exchange that rank 0 begins once it is inside."""
    message = np.zeros(1)

    def exchange():
        comm.send(np.ones(1), 1)
        comm.recv(message, 1)

    if comm.rank == 1:
        comm.send(2 * comm.recv(message, 0), 0)
    with soon(exchange if comm.rank == 0 else lambda: None):
        assert comm.all_reduce(np.ones(1))[0] == comm.size
    assert comm.rank > 0 or message[0] == 2


def test_ranks_with_one_thread_are_told_of_a_deadlock(comm):
    become_the_only_thread()
    with pytest.raises(rondo.MismatchError, match="deadlock"):
        comm.recv(np.ones(1), 0) if comm.rank == 1 else comm.barrier()


def test_a_mismatch_names_the_rank(comm, threads):
    with pytest.raises(rondo.MismatchError, match=r"rank 1 \(host .*5 float64"):
        comm.all_reduce(np.ones(4 + (comm.rank == 1)))


def test_a_timeout_names_the_rank(world, fresh_id, threads):
    comm = rondo.join(fresh_id, world.rank, world.size, timeout=0.2)
    world.barrier()
    if comm.rank != 1:
        with pytest.raises(rondo.TimeoutError, match=r"rank 1 .*has not called"):
            comm.barrier()
    world.barrier()


def test_one_call_may_have_its_own_timeout(world, comm):
    if comm.rank == 0:
        work = comm.barrier(async_op=True)
        work.set_timeout(0.05)
        with pytest.raises(rondo.TimeoutError, match=r"rank \d .*has not called"):
            work.wait()


def test_a_tagged_receive_times_out_only_once_it_is_waited_for(world, fresh_id, threads):
    comm = rondo.join(fresh_id, world.rank, world.size, timeout=0.05)
    if comm.rank == 0:
        work = comm.recv(np.ones(1), 1, tag=5, async_op=True)
        time.sleep(0.2)
        assert not work.done()
        with pytest.raises(rondo.TimeoutError, match=r"recv with tag 5 .* for rank 1"):
            work.wait()
    world.barrier()


def test_a_tagged_receive_can_be_canceled(comm):
    unwanted, forgotten = (comm.recv_any(np.ones(1), tag=tag, async_op=True) for tag in (1, 2))
    unwanted.cancel()
    with pytest.raises(rondo.CanceledError, match="tag 1"):
        unwanted.wait()
    comm.barrier()
    if comm.rank == 0:
        comm.close()
        with pytest.raises(rondo.CanceledError, match="tag 2"):
            forgotten.wait()


def test_survivors_shrink_after_a_death(world, fresh_id):
    size = world.size
    program = f"import os, rondo; c = rondo.join({fresh_id!r}, {size}, {size + 1}); c.barrier()"
    child = None
    if world.rank == 0:
        child = subprocess.Popen([sys.executable, "-c", f"{program}; os._exit(0)"])
    comm = rondo.join(fresh_id, world.rank, size + 1)
    with pytest.raises(rondo.PeerError, match=f"rank {size}"):
        comm.barrier()
        comm.barrier()
    assert comm.lost_ranks() == [size]
    with comm.shrink([size]) as survivors:
        assert survivors.all_reduce(np.ones(1))[0] == size
    assert child is None or child.wait(60) == 0
