"""Every call of torch.distributed gives what arithmetic on the ranks' inputs does."""

import functools
import operator
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:ComplexHalf")

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NARROW = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]
COMPLEX = [torch.complex64, torch.complex128]
ARITHMETIC = {
    "SUM": operator.add,
    "PRODUCT": operator.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}
BITWISE = {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}


@pytest.fixture
def data(device):
    """Small whole numbers that differ between ranks."""

    def of_rank(rank, count=6, dtype=torch.float32):
        values = (torch.arange(count) * (rank + 2) // 3 + rank) % 3
        if dtype.is_complex:
            values = values + 1j * values.flip(0)
        return values.to(dtype).to(device)

    return of_rank


@pytest.fixture(params=["blocking", "async", "future"])
def call(request):
    def make(function, *arguments, **options):
        work = function(*arguments, **options, async_op=request.param != "blocking")
        if request.param == "future":
            work.get_future().wait()
        elif work is not None:
            assert work.wait()

    return make


@pytest.fixture(params=["plain", "strided"])
def lay(request):
    """Puts values in a tensor with this layout."""
    if request.param == "plain":
        return torch.clone
    return lambda values: torch.stack([values, values], dim=-1)[..., 0]


def same(actual, expected):
    if isinstance(actual, list):
        return all(same(*pair) for pair in zip(actual, expected, strict=True))
    wide = torch.complex128 if actual.is_complex() else torch.float64
    return torch.equal(actual.cpu().to(wide), expected.cpu().to(wide))


def test_the_backend_is_rondo(device):
    assert dist.get_backend() == "rondo"
    assert dist.group.WORLD._get_backend(device).name() == "rondo"


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *UNSIGNED, *FLOATS, *NARROW, *COMPLEX])
def test_every_dtype(data, rank, size, dtype):
    ops = {"SUM": operator.add} if dtype.is_complex else dict(ARITHMETIC)
    if not (dtype.is_floating_point or dtype.is_complex):
        ops.update(BITWISE)
    exact = dtype if dtype.is_complex else torch.int64
    inputs = [data(peer, 2 * size, dtype).cpu().to(exact) for peer in range(size)]
    for name, combine in ops.items():
        op = getattr(ReduceOp, name)
        expected = functools.reduce(combine, inputs).to(dtype)
        everywhere, on_root, block = (data(rank, n, dtype) for n in (2 * size, 2 * size, 2))
        dist.reduce_scatter_tensor(block, everywhere, op)
        dist.all_reduce(everywhere, op)
        dist.reduce(on_root, 1, op)
        assert same(everywhere, expected), name
        assert same(on_root, expected if rank == 1 else inputs[rank]), name
        assert same(block, expected.chunk(size)[rank]), name

    gathered = data(0, 2 * size * size, dtype)
    dist.all_gather_into_tensor(gathered, data(rank, 2 * size, dtype))
    assert same(gathered, torch.cat(inputs))
    sent = data(rank, 2 * size, dtype)
    dist.broadcast(sent, 1)
    assert same(sent, inputs[1])


def test_average_and_premultiplied_sum(data, rank, size):
    total = sum(data(peer) for peer in range(size))
    mean, scaled = data(rank), data(rank)
    dist.all_reduce(mean, ReduceOp.AVG)
    dist.all_reduce(scaled, torch._C._distributed_c10d._make_nccl_premul_sum(0.25))
    assert same(mean, total.cpu() / size)
    assert same(scaled, total / 4)


def test_reductions(data, call, lay, rank, size):
    total = sum(data(peer, 3 * size) for peer in range(size))
    everywhere, on_root = lay(data(rank, 3 * size)), lay(data(rank, 3 * size))
    call(dist.all_reduce, everywhere)
    call(dist.reduce, on_root, size - 1)
    assert same(everywhere, total)
    assert same(on_root, total if rank == size - 1 else data(rank, 3 * size))

    block = lay(data(0, 3))
    call(dist.reduce_scatter_tensor, block, lay(data(rank, 3 * size)))
    assert same(block, total.chunk(size)[rank])
    for counts in ([3] * size, [0, 6, 3][:size]):
        block = lay(data(0, counts[rank]))
        call(dist.reduce_scatter, block, [*map(lay, data(rank, 3 * size).split(counts))])
        assert same(block, total.split(counts)[rank])


def test_gathers_and_scatters(data, call, lay, rank, size):
    blocks = [data(peer) for peer in range(size)]
    whole = lay(data(0, 6 * size))
    call(dist.all_gather_into_tensor, whole, lay(data(rank)))
    assert same(whole, torch.cat(blocks))

    for wanted in (blocks, [data(peer, 2 * peer) for peer in range(size)]):
        outputs = [lay(torch.full_like(block, -1)) for block in wanted]
        call(dist.all_gather, outputs, lay(wanted[rank]))
        assert same(outputs, wanted)

    outputs = [lay(torch.full_like(block, -1)) for block in blocks]
    call(dist.gather, lay(data(rank)), outputs if rank == 1 else None, 1)
    assert rank != 1 or same(outputs, blocks)

    block = lay(data(rank) - 9)
    call(dist.scatter, block, [*map(lay, blocks)] if rank == 1 else None, 1)
    assert same(block, blocks[rank])
    call(dist.broadcast, block, 1)
    assert same(block, blocks[1])
    call(dist.barrier)


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this PyTorch lacks it")
def test_gather_into_one_tensor(data, call, lay, rank, size):
    whole = lay(data(0, 6 * size) - 9)
    call(dist.gather_single, data(rank), whole if rank == 1 else None, 1)
    assert rank != 1 or same(whole, torch.cat([data(peer) for peer in range(size)]))


def test_all_to_all(device, call, lay, rank, size):
    def block(sender, receiver, rows):
        return torch.arange(2.0 * rows, device=device).view(rows, 2) + 100 * sender + 10 * receiver

    for rows in (lambda *_: 2, lambda sender, receiver: sender + 2 * receiver):
        sent = [block(rank, peer, rows(rank, peer)) for peer in range(size)]
        wanted = [block(peer, rank, rows(peer, rank)) for peer in range(size)]
        outputs = [lay(-each) for each in wanted]
        call(dist.all_to_all, outputs, [*map(lay, sent)])
        assert same(outputs, wanted)

        output = lay(-torch.cat(wanted))
        splits = [*map(len, wanted)], [*map(len, sent)]
        call(dist.all_to_all_single, output, lay(torch.cat(sent)), *splits)
        assert same(output, torch.cat(wanted))

    in_place = torch.cat([block(rank, peer, 2) for peer in range(size)])
    call(dist.all_to_all_single, in_place, in_place)
    assert same(in_place, torch.cat([block(peer, rank, 2) for peer in range(size)]))


def test_coalesced_forms(data, device, rank, size):
    counts = (size, 4 * size)
    totals = [sum(data(peer, count) for peer in range(size)) for count in counts]
    tensors = [data(rank, count) for count in counts]
    dist.all_reduce_coalesced(tensors)
    assert same(tensors, totals)

    outputs = [[-data(0, count) for count in counts] for _ in range(size)]
    dist.all_gather_coalesced(outputs, [data(rank, count) for count in counts])
    assert same(outputs, [[data(peer, count) for count in counts] for peer in range(size)])

    for where in (None, device):
        blocks = [data(0, count // size) for count in counts]
        with dist._coalescing_manager(device=where, async_ops=True) as manager:
            for block, count in zip(blocks, counts, strict=True):
                dist.reduce_scatter_tensor(block, data(rank, count))
        manager.wait()
        wholes = [-total for total in totals]
        with dist._coalescing_manager(device=where):
            for whole, block in zip(wholes, blocks, strict=True):
                dist.all_gather_into_tensor(whole, block)
        assert same(wholes, totals)


def test_functional_forms(data, rank, size):
    group = dist.group.WORLD
    inputs = [data(peer, 2 * size) for peer in range(size)]
    own = inputs[rank]
    assert same(functional.all_reduce(own, "sum", group), sum(inputs))
    assert same(functional.broadcast(own, 1, group), inputs[1])
    assert same(functional.all_gather_tensor(own, 0, group), torch.cat(inputs))
    scattered = functional.reduce_scatter_tensor(own, "sum", 0, group)
    assert same(scattered, sum(inputs).chunk(size)[rank])
    exchanged = functional.all_to_all_single(own, None, None, group)
    assert same(exchanged, torch.cat([each.chunk(size)[rank] for each in inputs]))

    pending = functional.all_reduce(own, "sum", group)
    dist.all_reduce(pending)
    assert same(pending, size * sum(inputs))


def test_object_forms(device, rank, size):
    everyone = [{"rank": peer, "text": "x" * peer} for peer in range(size)]
    gathered, on_root = [None] * size, [None] * size
    dist.all_gather_object(gathered, everyone[rank])
    dist.gather_object(everyone[rank], on_root if rank == 0 else None)
    assert gathered == everyone
    assert rank != 0 or on_root == everyone

    told, dealt, received = [everyone[rank]], [None], [None]
    dist.broadcast_object_list(told, 1)
    dist.scatter_object_list(dealt, everyone if rank == 0 else None)
    assert (told, dealt) == ([everyone[1]], [everyone[rank]])
    if rank == 0:
        dist.send_object_list(["hello"], 1)
    elif rank == 1:
        dist.recv_object_list(received, 0)
        assert received == ["hello"]


def test_two_ranks_transfer_without_the_others(data, lay, rank):
    tensor = lay(data(rank))
    if rank == 0:
        dist.send(tensor, 1)
        dist.irecv(tensor, 1).wait()
        assert same(tensor, 2 * data(0))
    elif rank == 1:
        assert dist.recv(tensor, 0) == 0
        dist.isend(2 * tensor, 0).wait()


@pytest.mark.parametrize("count", [6, 1 << 20])
def test_batched_ring(data, rank, size, count):
    after, before = (rank + 1) % size, (rank - 1) % size
    from_before, from_after = data(rank, count), data(rank, count)
    transfers = [
        dist.P2POp(dist.isend, data(rank, count), after),
        dist.P2POp(dist.isend, -data(rank, count), before),
        dist.P2POp(dist.irecv, from_before, before),
        dist.P2POp(dist.irecv, from_after, after),
    ]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    assert same([from_before, from_after], [data(before, count), -data(after, count)])


@pytest.mark.parametrize("receives_first", [False, True])
def test_a_batch_sends_and_receives_one_tensor(data, rank, size, receives_first):
    after, before = (rank + 1) % size, (rank - 1) % size
    tensor = data(rank, 1 << 20)
    transfers = [dist.P2POp(dist.isend, tensor, after), dist.P2POp(dist.irecv, tensor, before)]
    if rank == 0:
        time.sleep(0.05)  # so that data is there when it receives
    for work in dist.batch_isend_irecv(transfers[::-1] if receives_first else transfers):
        work.wait()
    assert same([tensor], [data(before, 1 << 20)])


def test_queued_work_on_a_view_sees_the_work_before_it(device, rank, size):
    whole = torch.ones(64, 64, device=device)
    part = whole[:, :32]
    if rank == 0:
        time.sleep(0.05)  # so that the others' work is still pending at their next call
    for work in [dist.all_reduce(each, async_op=True) for each in (whole, part, part, whole)]:
        work.wait()
    assert (part == size**4).all()
    assert (whole[:, 32:] == size**2).all()


def test_queued_work_is_seen_though_its_handle_is_dropped(device, rank, size):
    whole = torch.ones(64, 64, device=device)
    part = whole[:, :32]
    if rank == 0:
        time.sleep(0.05)  # so that the others' work is still pending at their next call
    for each in (whole, part, part):
        dist.all_reduce(each, async_op=True)
    dist.all_reduce(whole)
    assert (part == size**4).all()
    assert (whole[:, 32:] == size**2).all()


def test_a_batch_that_opens_with_cpu_tensors(data, rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    shape, payload = data(rank, 6).cpu(), data(rank, 6)
    transfers = [
        dist.P2POp(dist.isend, data(rank, 6).cpu(), after),
        dist.P2POp(dist.irecv, shape, before),
        dist.P2POp(dist.isend, -data(rank, 6), after),
        dist.P2POp(dist.irecv, payload, before),
    ]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    assert same([shape, payload], [data(before, 6).cpu(), -data(before, 6)])


def test_an_uneven_collective_passes_a_posted_receive(data, rank, size):
    received = -data(0, 1)
    work = dist.irecv(received.cpu(), 1) if rank == 0 else None
    output = torch.zeros(size)
    dist.all_to_all_single(output, torch.full((size,), rank + 1.0), [1] * size, [1] * size)
    if rank == 1:
        dist.send(torch.tensor([77.0]), 0)
    assert output.tolist() == [peer + 1 for peer in range(size)]
    assert work is None or work.get_future().wait()[0].item() == 77


def test_one_group_takes_cpu_tensors_too(data, rank, size):
    tensors = [data(rank), data(rank).cpu(), data(rank)]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    assert same(tensors, [sum(data(peer) for peer in range(size))] * 3)


def test_unusual_tensors(data, device, rank, size):
    total = sum(data(peer) for peer in range(size))
    parameter = torch.nn.Parameter(data(rank).view(2, 3).t())
    dist.all_reduce(parameter)
    assert same(parameter.detach(), total.view(2, 3).t())
    with torch.inference_mode():
        inferred = data(rank).view(2, 3).t()
        dist.all_reduce(inferred, async_op=True).get_future().wait()
        assert same(inferred, total.view(2, 3).t())
    scalar = torch.tensor(1, device=device)
    dist.all_reduce(scalar)
    dist.all_reduce(torch.empty(0, device=device), async_op=True).wait()
    assert scalar.item() == size


def test_an_unaligned_tensor(rank, size, device):
    memory = bytearray(17)
    tensor = torch.frombuffer(memory, dtype=torch.float32, offset=1).fill_(rank + 1)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [sum(range(size + 1))] * 4


def test_a_block_that_overlaps_another_rank_s_place(call, device, rank, size):
    whole = torch.full((2 * size,), rank + 1.0, device=device)
    call(dist.all_gather_into_tensor, whole, whole[:2])
    assert whole.tolist() == [peer + 1 for peer in range(size) for _ in range(2)]
    call(dist.reduce_scatter_tensor, whole[:2], whole)
    assert whole[:2].tolist() == [size * (rank + 1)] * 2


def test_a_broadcast_into_bytes(data, rank):
    tensor = data(rank, 8, torch.bfloat16)
    dist.broadcast(tensor.view(torch.uint8) if rank else tensor, 0)
    assert same(tensor, data(0, 8))


def test_only_one_rank_gives_splits(device, rank, size):
    output = torch.zeros(size, device=device)
    splits = [[1] * size] * 2 if rank == 0 else []
    dist.all_to_all_single(output, torch.full_like(output, rank), *splits)
    assert output.tolist() == list(range(size))


def test_a_sparse_all_reduce(call, device, rank, size):
    def dense(peer):
        """Rank 1 has no entries."""
        rows = torch.zeros(5, 2, device=device)
        rows[: 0 if peer == 1 else peer + 2] = peer + 1
        return rows

    tensor = dense(rank).to_sparse(1)
    call(dist.all_reduce, tensor)
    assert same(tensor.to_dense(), sum(map(dense, range(size))))


def test_a_barrier_completes_earlier_work(device, rank, size):
    for turn in range(30):
        outputs = [torch.zeros(50000, device=device) for _ in range(size)]
        dist.all_gather(outputs, torch.full((50000,), turn + 1.0, device=device), async_op=True)
        dist.barrier()
        assert outputs[-1][-1] == turn + 1


def test_a_cuda_graph_replays_collectives(data, device, rank, size):
    if device.type != "cuda":
        pytest.skip("it needs a GPU")
    tensor = data(rank)
    dist.all_reduce(tensor)
    total = tensor.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
    graph.replay()
    graph.replay()
    assert same(tensor, size**4 * total)


def test_subgroups(data, rank, size):
    pair = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        tensor = data(rank)
        dist.all_reduce(tensor, group=pair)
        assert same(tensor, data(0) + data(size - 1))
        dist.broadcast(tensor.fill_(rank), size - 1, group=pair)
        assert tensor[0] == size - 1
        dist.destroy_process_group(pair)
    alone, _ = dist.new_subgroups(1)
    tensor = data(rank)
    dist.all_reduce(tensor, group=alone)
    assert same(tensor, data(rank))
    dist.destroy_process_group(alone)


def test_split_group(data, rank, size):
    if torch.__version__ < "2.16" and not dist.group.WORLD.bound_device_id:
        pytest.skip("this PyTorch needs a device bound to the group")
    group = dist.split_group(split_ranks=[[0, 1]])
    if rank < 2:
        tensor = data(rank)
        dist.all_reduce(tensor, group=group)
        assert same(tensor, data(0) + data(1))
        dist.destroy_process_group(group)


def test_the_methods_of_a_group_need_no_options(data, rank, size):
    tensor = data(rank)
    dist.group.WORLD.broadcast(tensor, 1).wait()
    dist.group.WORLD.allreduce([tensor], ReduceOp.SUM).wait()
    assert same(tensor, size * data(1))


def test_the_profiler_shows_operations(data, rank):
    tensor = data(rank, 10)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0, async_op=True).get_future().wait()
        dist.barrier()
    events = [event for event in profile.events() if event.name.startswith("rondo:")]
    assert [(event.name, event.input_shapes) for event in events] == [
        ("rondo:all_reduce", [[10]]),
        ("rondo:broadcast", [[10]]),
        ("rondo:barrier", []),
    ]
    assert events[1].time_range.start < events[1].time_range.end < events[2].time_range.end
