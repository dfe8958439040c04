"""Ordinary cupy.cuda.nccl code. Each scenario compares with NumPy."""

import functools
import os
import pickle
import time

import cupy
import numpy as np
import scenarios
from cupy.cuda import nccl
from numpy.testing import assert_array_equal

RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
COUNT = 1001
FLOAT = nccl.NCCL_FLOAT32
NULL_STREAM = 0

# A row for each rank. The sums are exact in any order.
INPUTS = np.random.default_rng(0).integers(-8, 9, (SIZE, SIZE * COUNT)).astype(np.float32)


@functools.cache
def world():
    path = scenarios.folder() / "unique_id"
    if RANK == 0:
        draft = path.with_suffix(".draft")
        draft.write_bytes(pickle.dumps(nccl.get_unique_id()))
        draft.rename(path)
    while not path.exists():
        time.sleep(0.01)
    return nccl.NcclCommunicator(SIZE, pickle.loads(path.read_bytes()), RANK)


def start():
    cupy.cuda.Device(int(os.environ["LOCAL_RANK"]) % cupy.cuda.runtime.getDeviceCount()).use()
    assert (world().rank_id(), world().size()) == (RANK, SIZE)
    assert world().device_id() == cupy.cuda.Device().id


def finish():
    world().check_async_error()
    world().destroy()


def result_of(method, output_count, *arguments):
    source = cupy.asarray(INPUTS[RANK])
    output = cupy.zeros(output_count, np.float32)
    method(source.data.ptr, output.data.ptr, *arguments, NULL_STREAM)
    return output.get()


def reducing_collectives():
    total = INPUTS.sum(0)
    output = result_of(world().allReduce, COUNT, COUNT, FLOAT, nccl.NCCL_SUM)
    assert_array_equal(output, total[:COUNT])
    output = result_of(world().reduceScatter, COUNT, COUNT, FLOAT, nccl.NCCL_SUM)
    assert_array_equal(output, np.split(total, SIZE)[RANK])
    output = result_of(world().reduce, COUNT, COUNT, FLOAT, nccl.NCCL_MAX, 1)
    assert_array_equal(output, INPUTS.max(0)[:COUNT] if RANK == 1 else 0)


def moving_collectives():
    output = result_of(world().allGather, SIZE * COUNT, COUNT, FLOAT)
    assert_array_equal(output, INPUTS[:, :COUNT].flatten())
    output = result_of(world().broadcast, COUNT, COUNT, FLOAT, 1)
    assert_array_equal(output, INPUTS[1, :COUNT])


def send_and_receive():
    def pass_on(source, output, stream):
        nccl.groupStart()
        world().send(source, COUNT, FLOAT, (RANK + 1) % SIZE, stream)
        world().recv(output, COUNT, FLOAT, (RANK - 1) % SIZE, stream)
        nccl.groupEnd()

    assert_array_equal(result_of(pass_on, COUNT), INPUTS[RANK - 1, :COUNT])


def split():
    child = world().commSplit(RANK % 2, RANK)
    output = result_of(child.allReduce, COUNT, COUNT, FLOAT, nccl.NCCL_SUM)
    assert_array_equal(output, INPUTS[RANK % 2 :: 2, :COUNT].sum(0))
    child.destroy()


def one_thread_drives_every_rank():
    comms = nccl.NcclCommunicator.initAll([cupy.cuda.Device().id] * SIZE)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in comms]
    arrays = [cupy.asarray(row) for row in INPUTS]
    cupy.cuda.Device().synchronize()
    nccl.groupStart()
    for comm, stream, array in zip(comms, streams, arrays, strict=True):
        comm.allReduce(array.data.ptr, array.data.ptr, array.size, FLOAT, nccl.NCCL_SUM, stream.ptr)
    nccl.groupEnd()
    for comm, stream, array in zip(comms, streams, arrays, strict=True):
        stream.synchronize()
        assert_array_equal(array.get(), INPUTS.sum(0))
        comm.destroy()


if __name__ == "__main__":
    scenarios.run(globals())
