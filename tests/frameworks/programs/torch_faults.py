"""DDP training that meets one fault: `PROGRAM FOLDER FAULT COUNTER_DESCRIPTOR`.

Nothing here catches an error, so the process ends as a user's would. After each optimizer step the
GPU writes the number of steps to a file, which outlives the process.
"""

import copy
import faulthandler
import mmap
import os
import resource
import signal
import sys
import threading
import time

import scenarios
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d
from torch.testing import assert_close
from with_torch import DEVICE, RANK, SIZE, make_model, train, values

HEALTHY_STEPS = 3
CULPRIT = 1
BEGAN = time.monotonic()


def say(text):
    print(f"== {time.monotonic() - BEGAN:.2f} s: {text}", flush=True)


def meet(name):
    """A barrier that does not use the library."""
    STORE.set(f"{name}{RANK}", "")
    STORE.wait([f"{name}{rank}" for rank in range(SIZE)])


class StepCounter:
    def __init__(self):
        self.on_device = torch.zeros(1, dtype=torch.int32, device=DEVICE)
        page = mmap.mmap(int(sys.argv[3]), mmap.PAGESIZE)
        self.in_file = torch.frombuffer(page, dtype=torch.int32, count=1)
        torch.cuda.check_error(
            torch.cuda.cudart().cudaHostRegister(self.in_file.data_ptr(), mmap.PAGESIZE, 0)
        )

    def enqueue_count(self):
        self.on_device += 1
        self.in_file.copy_(self.on_device, non_blocking=True)


class Training:
    def __init__(self, with_hook=False):
        self.model = nn.parallel.DistributedDataParallel(make_model())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, foreach=False)
        self.counter = StepCounter()
        self.inputs = values(RANK, 4, 16) / 8
        self.distort = lambda gradients: gradients
        if with_hook:
            self.model.register_comm_hook(None, self.reduce)
        for _ in range(HEALTHY_STEPS):
            self.backward()
            self.step()
        meet("healthy")
        say("the fault comes next")

    def reduce(self, state, bucket):
        gradients = bucket.buffer().div_(SIZE)
        dist.all_reduce(self.distort(gradients), async_op=True).wait()
        future = torch.futures.Future()
        future.set_result(gradients)
        return future

    def backward(self):
        self.optimizer.zero_grad()
        self.loss = self.model(self.inputs).square().mean()
        self.loss.backward()

    def step(self):
        self.optimizer.step()
        self.counter.enqueue_count()
        say("a step is enqueued")
        loss = self.loss.item()
        say(f"step {self.counter.in_file.item()} has run, with loss {loss:.4f}")

    def carry_on(self):
        for _ in range(2):
            self.backward()
            self.step()


def disagree(distort):
    training = Training(with_hook=True)
    if RANK == CULPRIT:
        training.distort = distort
    training.carry_on()


def other_count():
    disagree(lambda gradients: gradients[:-1])


def other_type():
    disagree(lambda gradients: gradients.view(torch.int32))


def killed():
    training = Training()
    if RANK == CULPRIT:
        os.kill(os.getpid(), signal.SIGKILL)
    training.carry_on()


def late():
    training = Training()
    if RANK == CULPRIT:
        signal.pause()
    training.carry_on()


def abort_under(training, enqueue):
    """The culprit aborts while it waits for the others, who come afterwards."""
    if RANK != CULPRIT:
        STORE.wait(["aborted"])
        training.carry_on()
        return
    enqueue()
    stream = torch.cuda.current_stream()
    aborter = threading.Timer(0.5, distributed_c10d._abort_process_group)
    aborter.start()
    time.sleep(0.1)
    assert not stream.query(), "the all-reduce did not wait"
    # An abort releases the stream, so a rank that may abort waits before it enqueues a step.
    stream.synchronize()
    aborter.join()
    assert not dist.is_initialized()
    say("the abort has released the stream")
    STORE.set("aborted", "")


def aborted():
    training = Training()
    abort_under(training, training.backward)


def aborted_with_a_graph():
    training = Training()
    gradients = torch.ones(sum(p.numel() for p in training.model.parameters()), device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(gradients)
    graph.replay()
    assert_close(gradients, torch.full_like(gradients, SIZE))
    meet("replayed")
    abort_under(training, graph.replay)


def both_send_first():
    training = Training()
    outgoing, incoming = torch.ones(2, 4 << 20, device=DEVICE)
    training.backward()
    dist.send(outgoing, 1 - RANK)
    dist.recv(incoming, 1 - RANK)
    training.step()
    training.carry_on()


def shrunk():
    training = Training()
    if RANK == SIZE - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.all_reduce(torch.ones(1000, device=DEVICE), async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    say("the all-reduce has failed")
    dist.shrink_group([SIZE - 1], shrink_flags=distributed_c10d.SHRINK_ABORT)
    assert (dist.get_rank(), dist.get_world_size()) == (RANK, SIZE - 1)

    model = make_model()
    model.load_state_dict(training.model.module.state_dict())
    alone = copy.deepcopy(model)
    train(nn.parallel.DistributedDataParallel(model), slice(RANK, None, SIZE - 1))
    train(alone)
    assert_close(model.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-5)
    say("the survivors have trained as one process does")
    dist.destroy_process_group()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    STORE = dist.FileStore(str(scenarios.folder() / "store"))
    torch.cuda.set_device(DEVICE)
    # Loads the kernels now, so that no rank is late by accident.
    train(make_model())
    torch.cuda.synchronize()
    meet("warm")
    eager_device = DEVICE if os.environ.get("EAGER_INIT") else None
    dist.init_process_group("nccl", store=STORE, rank=RANK, world_size=SIZE, device_id=eager_device)
    say(f"PyTorch {torch.__version__} has started")
    globals()[sys.argv[2]]()
    say("finished")
