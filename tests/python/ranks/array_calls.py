"""Every operation of a Communicator gives what NumPy computes from the ranks' inputs."""

import array
import ctypes
import gc
import json
import os
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rondo

ON_GPU = os.environ.get("TEST_DEVICE") == "cuda"
on_host = pytest.mark.skipif(ON_GPU, reason="it is about host memory")
if ON_GPU:
    import cupy as xp
else:
    xp = np


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__
        self.__dlpack_device__ = values.__dlpack_device__


@pytest.fixture(scope="session")
def comm():
    with rondo.init(name="cases") as made:
        yield made


@pytest.fixture(params=["blocking", "async", "keyed"])
def call(request):
    def make(method, *arguments, **options):
        if request.param == "async":
            return method(*arguments, **options, async_op=True).wait()
        return method(*arguments, **options, key="k" if request.param == "keyed" else None)

    return make


def data(rank, count=6, dtype="float32"):
    return xp.asarray(((np.arange(count) * (rank + 2) // 3 + rank) % 5).astype(dtype))


def blank(count):
    return xp.full(count, -1, "float32")


def same(actual, expected):
    return actual.tolist() == expected.tolist()


def test_the_launcher_gives_the_ranks(comm, rank, size):
    assert (comm.rank, comm.size) == (rank, size)


@pytest.mark.parametrize("wrap", [lambda values: values, OnlyDLPack], ids=["itself", "DLPack"])
@pytest.mark.parametrize("dtype", "?bBhHiIlLqQefdFD")
def test_types_and_operators(comm, wrap, dtype):
    ops = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
    if dtype in "FD":
        del ops["max"], ops["min"]
    elif dtype not in "efd":
        ops |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

    def input_of(rank):
        values = data(rank, dtype=dtype)
        return values + 1j * values[::-1] if dtype in "FD" else values

    inputs = [input_of(peer).tolist() for peer in range(comm.size)]
    for op, combine in ops.items():
        values = input_of(comm.rank)
        comm.all_reduce(wrap(values), op)
        assert same(values, combine.reduce(np.array(inputs, dtype), dtype=dtype)), op


def test_reductions(comm, call):
    rank, size = comm.rank, comm.size
    own = data(rank, 2 * size)
    total = sum(data(peer, 2 * size) for peer in range(size))
    values, out = own.copy(), blank(2 * size)
    assert call(comm.all_reduce, values, "avg", out=out) is out
    assert same(out, total / size)
    assert call(comm.all_reduce, values) is values
    assert same(values, total)
    assert same(call(comm.reduce, own.copy(), root=1), total if rank == 1 else own)

    block = slice(2 * rank, 2 * rank + 2)
    assert same(call(comm.reduce_scatter, own, out=blank(2)), total[block])
    assert same(call(comm.reduce_scatter, own.copy())[block], total[block])


@pytest.mark.parametrize("dtype", ["float32", "int16", "complex64"])
def test_movements(comm, call, dtype):
    rank, size = comm.rank, comm.size
    whole = xp.stack([data(peer, dtype=dtype) for peer in range(size)])
    own = whole[rank].copy()

    def only_own():
        values = xp.zeros_like(whole)
        values[rank] = own
        return values

    assert same(call(comm.broadcast, own.copy(), 1), whole[1])
    assert same(call(comm.all_gather, own, out=xp.zeros_like(whole)), whole)
    assert same(call(comm.all_gather, only_own()), whole)
    for arguments in (
        {"array": own, "out": xp.zeros_like(whole)},
        {"array": only_own() if rank == 1 else own},
    ):
        assert same(call(comm.gather, root=1, **arguments), whole if rank == 1 else own)
    assert same(call(comm.scatter, whole if rank == 1 else None, 1, out=xp.zeros_like(own)), own)
    dealt = call(comm.scatter, whole.copy() if rank == 1 else xp.zeros_like(own), 1)
    assert same(dealt, whole if rank == 1 else own)

    exchanged = xp.stack([own + 10 * peer for peer in range(size)])
    assert same(call(comm.all_to_all, whole + 10 * rank, out=xp.zeros_like(whole)), exchanged)
    assert ON_GPU or same(call(comm.all_to_all, whole + 10 * rank), exchanged)
    call(comm.barrier)


def test_uneven_counts(comm, call):
    rank, ranks = comm.rank, range(comm.size)
    counts = [2 * peer for peer in ranks]
    whole = xp.concatenate([data(peer, counts[peer]) for peer in ranks])
    own = data(rank, counts[rank])
    assert same(call(comm.all_gather, own, out=blank(sum(counts)), counts=counts), whole)
    in_place = xp.concatenate([own if peer == rank else blank(counts[peer]) for peer in ranks])
    assert same(call(comm.all_gather, in_place, counts=counts), whole)

    sent = xp.concatenate([data(rank, count) for count in counts])
    wanted = xp.concatenate([data(peer, counts[rank]) for peer in ranks])
    sizes = {"counts": counts, "out_counts": [counts[rank]] * comm.size}
    assert same(call(comm.all_to_all, sent, out=blank(len(wanted)), **sizes), wanted)


@on_host
def test_an_all_to_all_in_place_reads_the_result_of_the_call_before(comm):
    values = np.full(comm.size, comm.rank + 1)
    if comm.rank == 0:
        comm.recv(blank(1), 1)  # so that the sum is still pending at rank 1's second call
    summed = comm.all_reduce(values, async_op=True)
    exchanged = comm.all_to_all(values, async_op=True)
    if comm.rank == 1:
        comm.send(blank(1), 0)
    summed.wait()
    assert (exchanged.wait() == sum(range(comm.size + 1))).all()


def test_a_send_meets_its_receive(comm):
    if comm.rank == 0:
        comm.send(data(0), 1)
    elif comm.rank == 1:
        assert same(comm.recv(blank(6), 0), data(0))


@on_host
@pytest.mark.parametrize("count", [6, 1 << 18])
@pytest.mark.parametrize("distance", [0, 1])
def test_tags_meet_in_any_order(comm, count, distance):
    after, before = (comm.rank + distance) % comm.size, (comm.rank - distance) % comm.size
    tags = [0, 7, 2**32 - 1]
    sends = [
        comm.send(data(comm.rank, count) + place, after, tag=tag, async_op=True)
        for place, tag in enumerate(tags)
    ]
    for place, tag in reversed([*enumerate(tags)]):
        assert same(comm.recv(blank(count), before, tag=tag), data(before, count) + place)
    for send in sends:
        send.wait()


@on_host
def test_a_receive_from_any_rank_tells_which(comm):
    sent = comm.send(data(comm.rank), 0, tag=3, async_op=True)
    if comm.rank == 0:
        arrays = [blank(6) for _ in range(comm.size)]
        works = [comm.recv_any(values, tag=3, async_op=True) for values in arrays[1:]]
        sources = [comm.recv_any(arrays[0], tag=3), *(work.wait() for work in works)]
        assert sorted(sources) == [*range(comm.size)]
        assert all(map(same, arrays, map(data, sources)))
    sent.wait()


@on_host
def test_a_blocked_receive_holds_up_no_other_thread(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(comm.recv, blank(1 << 20), before)
        comm.barrier()
        comm.send(data(comm.rank, 1 << 20), after)
        assert same(received.result(), data(before, 1 << 20))


def test_keys_meet_from_any_thread_in_any_order(comm):
    layers = [*range(40)]
    random.Random(comm.rank).shuffle(layers)
    arrays = {layer: data(comm.rank) + layer for layer in layers}

    def submit(layer):
        return comm.all_reduce(arrays[layer], key=f"layer.{layer}", async_op=True)

    with ThreadPoolExecutor(4) as pool:
        works = dict(zip(layers, pool.map(submit, layers), strict=True))
    total = sum(data(peer) for peer in range(comm.size))
    for layer, work in works.items():
        assert same(work.wait(), total + comm.size * layer)


def test_a_key_waits_for_those_that_it_names(comm):
    second = comm.all_reduce(data(0), key="second", after=["first"], priority=3, async_op=True)
    comm.all_reduce(data(0), key="unrelated")
    assert not second.done()
    comm.all_reduce(data(0), key="first")
    assert same(second.wait(), comm.size * data(0))


def test_a_key_that_is_used_once_is_forgotten(comm):
    first = comm.all_reduce(data(0), key="step 1", once=True, async_op=True)
    second = comm.all_reduce(first.wait(), key="step 2", after="step 1", once=True)
    assert same(second, comm.size**2 * data(0))
    comm.barrier(key="by now the library has let go of it too")
    # With its Work gone the name is new, so `after` means its next use.
    early = comm.barrier(key="step 3", after="step 2", async_op=True)
    comm.barrier(key="meanwhile")
    assert not early.done()
    comm.barrier(key="step 2")
    early.wait()


def test_a_keyed_mismatch_fails_that_key_only(comm):
    with pytest.raises(rondo.MismatchError, match="odd"):
        comm.all_reduce(data(0, 4 + comm.rank), key="odd")
    assert same(comm.all_reduce(data(0), key="odd"), comm.size * data(0))


@pytest.mark.skipif(not ON_GPU, reason="it needs CUDA streams")
def test_streams_and_pytorch_tensors(comm):
    import torch

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        tensor = torch.ones(1 << 22, dtype=torch.bfloat16, device="cuda")
        comm.all_reduce(tensor, stream=stream, async_op=True)
        assert tensor.add_(1).unique().tolist() == [comm.size + 1]
        comm.all_reduce(tensor.fill_(2))
        assert tensor.unique().tolist() == [2 * comm.size]
    assert comm.all_reduce(np.ones(1))[0] == comm.size


@on_host
def test_other_buffers(comm):
    size = comm.size
    assert comm.all_reduce(array.array("d", [1.5])).tolist() == [1.5 * size]
    assert list(comm.all_reduce((ctypes.c_int32 * 2)(1, -2))) == [size, -2 * size]
    assert comm.broadcast(b"read-only" if comm.rank == 0 else bytearray(9)) == b"read-only"
    assert comm.all_reduce(np.array(1)) == size
    assert comm.all_reduce(np.empty((0, 3))).shape == (0, 3)
    for dtype in ("datetime64[s]", ">i4", "U2", [("Odd", "i4"), ("b", "f8")]):
        values = np.array([comm.rank + 1]).astype(dtype)
        assert comm.broadcast(values, 1) == np.array([2]).astype(dtype)


@on_host
def test_refusals_name_the_cause_and_harm_nothing(comm):
    values, frozen = data(0), data(0)
    frozen.flags.writeable = False
    for message, call in [
        ("array is read-only", lambda: comm.all_reduce(frozen)),
        ("array is read-only", lambda: comm.all_reduce(OnlyDLPack(frozen))),
        ("out is read-only", lambda: comm.all_reduce(values, out=frozen)),
        ("array is not contiguous", lambda: comm.all_reduce(values[::2])),
        ("array is not contiguous", lambda: comm.all_reduce(OnlyDLPack(values.reshape(2, 3).T))),
        ("Python objects", lambda: comm.broadcast(np.array([None]))),
        ("float32, but out float64", lambda: comm.all_reduce(values, out=np.zeros(6))),
        ("out has 5 elements", lambda: comm.all_reduce(values, out=blank(5))),
        ("share evenly", lambda: comm.all_gather(blank(7))),
        ("takes sum, prod", lambda: comm.all_reduce(values, "mean")),
        ("takes sum, prod, avg", lambda: comm.all_reduce(values.astype("F"), "max")),
        ("'xor', but float32 takes", lambda: comm.all_reduce(values, "xor")),
        ("'avg', but bool takes", lambda: comm.all_reduce(values.astype("?"), "avg")),
        ("tag is -1", lambda: comm.send(values, 0, tag=-1)),
        ("tag is 4294967296", lambda: comm.recv_any(values, tag=2**32)),
        ("peer is 9", lambda: comm.recv(values, 9, tag=0)),
        ("peer is -1", lambda: comm.recv(values, -1, tag=0)),
        ("takes no operator", lambda: comm.all_reduce(values.astype(">f4"))),
        ("root is 9", lambda: comm.broadcast(values, 9)),
        ("root is 9", lambda: comm.broadcast(values, 9, async_op=True)),
        ("out_counts must be", lambda: comm.all_to_all(blank(0), counts=[0] * comm.size)),
        ("need a key", lambda: comm.barrier(priority=1)),
        ("need a key", lambda: comm.barrier(once=True)),
        ("key", lambda: comm.barrier(key="x" * 300)),
    ]:
        with pytest.raises(rondo.ArgumentError, match=message):
            call()
    with pytest.raises(TypeError, match="array is a list"):
        comm.all_reduce([1.0])
    assert same(comm.all_reduce(frozen, out=values), comm.size * frozen)


@on_host
@pytest.mark.parametrize("key", [None, "dropped"])
def test_a_dropped_operation_keeps_its_array_until_it_is_done(comm, key):
    go = np.zeros(1)
    values = np.full(1 << 20, comm.rank + 1.0)
    if comm.rank > 0:
        comm.recv(go, 0)
        assert (comm.all_reduce(values, key=key) == sum(range(comm.size + 1))).all()
        return
    watched = weakref.ref(values)
    comm.all_reduce(values, key=key, async_op=True)
    del values
    gc.collect()
    assert watched() is not None
    for peer in range(1, comm.size):
        comm.send(go, peer)
    pause = threading.Event()
    while watched() is not None:
        comm.all_reduce(np.empty(0))
        pause.wait(0.01)


@pytest.mark.parametrize("key", [None, "k"])
def test_finished_work_lets_go_of_its_buffer(comm, key):
    text = bytearray(b"a" if comm.rank else b"b")
    work = comm.broadcast(text, key=key, async_op=True)
    work.wait().extend(b"c")
    assert text == b"bc"


def test_the_trace_has_steps_ranges_and_operations(comm, tmp_path):
    values = comm.all_reduce(data(0))
    with rondo.trace.recording(tmp_path), rondo.trace.step(7):
        with rondo.trace.range("forward"), rondo.trace.range("layer", on=comm):
            values += 1
        comm.all_reduce(values)
    (file,) = tmp_path.glob("*.json")
    spans = {
        (span.get("cat"), span["name"]) for span in json.loads(file.read_text())["traceEvents"]
    }
    where = "gpu_" if ON_GPU else ""
    assert {("step", "Step 7"), ("compute", "forward")} <= spans
    assert {(f"{where}compute", "layer"), (f"{where}operation", "all_reduce")} <= spans


def test_split(comm):
    child = comm.split(None if comm.rank == 2 else 0, key=-comm.rank)
    if comm.rank == 2:
        assert child is None
        return
    with child:
        assert (child.rank, child.size) == (1 - comm.rank, 2)
        assert same(child.broadcast(data(comm.rank)), data(1))
    with pytest.raises(rondo.UsageError, match="closed"):
        child.barrier()


def test_suspend(comm):
    expected = comm.all_reduce(data(comm.rank))
    comm.suspend()
    use = comm.memory()
    assert use.is_suspended
    assert (use.suspendable_bytes > 0) == ON_GPU
    with pytest.raises(rondo.UsageError, match="is suspended"):
        comm.all_reduce(data(comm.rank))
    comm.resume()
    assert not comm.memory().is_suspended
    assert same(comm.all_reduce(data(comm.rank)), expected)


def mappable(count):
    if ON_GPU:
        return xp.asarray(rondo.allocate(4 * count, device=xp.cuda.Device().id)).view("float32")
    return np.frombuffer(rondo.allocate(4 * count), "float32")


@pytest.mark.parametrize("make", [mappable, pytest.param(blank, marks=on_host)])
@pytest.mark.parametrize("async_op", [False, True])
def test_puts(comm, make, async_op):
    values = make(6 * comm.size)
    with comm.window(values) as window:
        for peer in range(comm.size):
            window.put(data(comm.rank), peer, 6 * comm.rank, signal=9, async_op=async_op)
            window.signal(peer, signal=9)
        for peer in range(comm.size):
            window.wait(peer, 2, signal=9)
        assert same(values, xp.concatenate([data(peer) for peer in range(comm.size)]))
    with pytest.raises(rondo.UsageError, match="window is closed"):
        window.put(data(0), 0)


def test_a_bad_put_is_refused(comm):
    with comm.window(mappable(6)) as window:
        for arguments, words in [
            ((data(0), 0, 1), "do not fit the window"),
            ((data(0), 0, -1), "offset is -1"),
            ((data(0), comm.size), "peer is"),
            ((data(0, dtype="int32"), 0), "holds int32, but the window float32"),
        ]:
            with pytest.raises(rondo.ArgumentError, match=words):
                window.put(*arguments)


@on_host
def test_a_window_keeps_its_array_until_it_or_its_communicator_ends(comm):
    with comm.split(0) as child:
        arrays = [blank(6), blank(6)]
        closed, dropped = map(weakref.ref, arrays)
        child.window(arrays.pop())
        child.window(arrays.pop()).close()
        assert closed() is None
        assert dropped() is not None
    assert dropped() is None
