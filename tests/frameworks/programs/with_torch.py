"""Ordinary torch.distributed code. Each scenario compares with the same work in one process."""

import copy
import os

import scenarios
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cpu")
if torch.cuda.is_available():
    DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def start():
    if DEVICE.type == "cpu":
        dist.init_process_group("gloo")
        return
    torch.cuda.set_device(DEVICE)
    # With a device the communicator is made at once, and subgroups are split from it.
    dist.init_process_group("nccl", device_id=DEVICE if os.environ.get("EAGER_INIT") else None)


def finish():
    dist.destroy_process_group()


def values(seed, *shape):
    """Small whole numbers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-8, 9, shape, generator=generator).to(DEVICE, torch.float32)


def of_every_rank(*shape, seed=0):
    return torch.stack([values(seed * SIZE + rank, *shape) for rank in range(SIZE)])


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def reducing_collectives():
    inputs = of_every_rank(SIZE * 1001)
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for op, expected in (
            (dist.ReduceOp.SUM, inputs.sum(0)),
            (dist.ReduceOp.MAX, inputs.amax(0)),
            (dist.ReduceOp.MIN, inputs.amin(0)),
        ):
            tensor = inputs[RANK].to(dtype, copy=True)
            dist.all_reduce(tensor, op, async_op=True).wait()
            assert_same(tensor, expected.to(dtype))

    part = torch.empty(1001, device=DEVICE)
    dist.reduce_scatter_tensor(part, inputs[RANK])
    assert_same(part, inputs.sum(0).chunk(SIZE)[RANK])

    tensor = inputs[RANK].clone()
    dist.reduce(tensor, dst=SIZE - 1)
    if RANK == SIZE - 1:
        assert_same(tensor, inputs.sum(0))

    tensor = inputs[RANK].clone()
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    assert_close(tensor, inputs.mean(0))


def premul_sum():
    inputs = of_every_rank(1001)
    for factor in (0.25, torch.tensor([0.25], device=DEVICE)):
        tensor = inputs[RANK].clone()
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
        assert_same(tensor, inputs.sum(0) / 4)


def moving_collectives():
    inputs = of_every_rank(1001)
    gathered = torch.empty(SIZE * 1001, device=DEVICE)
    dist.all_gather_into_tensor(gathered, inputs[RANK])
    assert_same(gathered, inputs.flatten())

    tensor = inputs[RANK].clone()
    dist.broadcast(tensor, src=1)
    assert_same(tensor, inputs[1])

    dist.scatter(tensor, list(inputs) if RANK == 1 else None, src=1)
    assert_same(tensor, inputs[RANK])

    gathered = torch.zeros_like(inputs)
    dist.gather(tensor, list(gathered) if RANK == 0 else None, dst=0)
    if RANK == 0:
        assert_same(gathered, inputs)

    names = [None] * SIZE
    dist.all_gather_object(names, "r" * RANK)
    assert names == ["r" * rank for rank in range(SIZE)]
    dist.barrier()


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 48), nn.Tanh(), nn.Linear(48, 4)).to(DEVICE)


def train(model, rows=slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(4):
        inputs = values(step, 4 * SIZE, 16)[rows] / 8
        targets = values(100 + step, 4 * SIZE, 4)[rows]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def assert_trained_as_in_one_process(model):
    alone = make_model()
    train(alone)
    for actual, expected in zip(model.parameters(), alone.parameters(), strict=True):
        whole = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
        assert_close(whole, expected, rtol=1e-4, atol=1e-5)


def ddp():
    model = make_model()
    # DDP must replace these with rank 0's.
    with torch.no_grad():
        model[0].weight += RANK
    train(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001), slice(RANK, None, SIZE))
    assert_trained_as_in_one_process(model)


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = make_model()
    mesh = dist.init_device_mesh(DEVICE.type, (SIZE,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    train(model, slice(RANK, None, SIZE))
    assert_trained_as_in_one_process(model)


def tensor_parallel():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = dist.init_device_mesh(DEVICE.type, (SIZE,))
    model = parallel.parallelize_module(make_model(), mesh, plan)
    train(model)
    assert_trained_as_in_one_process(model)


def make_stages():
    torch.manual_seed(0)
    stages = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(SIZE))
    return nn.Sequential(*stages).to(DEVICE)


def pipeline_unbatched():
    """Activations flow up the ranks and gradients flow back."""
    alone = make_stages()
    stage = copy.deepcopy(alone[RANK])
    for microbatch in range(3):
        inputs = values(microbatch, 4, 16) / 8
        alone(inputs).sum().backward()

        if RANK > 0:
            dist.recv(inputs, src=RANK - 1)
        outputs = stage(inputs.requires_grad_())
        gradient = torch.ones_like(outputs)
        if RANK < SIZE - 1:
            dist.send(outputs.detach(), dst=RANK + 1)
            dist.recv(gradient, src=RANK + 1)
        outputs.backward(gradient)
        if RANK > 0:
            dist.send(inputs.grad, dst=RANK - 1)
    assert_close(stage[0].weight.grad, alone[RANK][0].weight.grad)


@torch.no_grad()
def pipeline_batched():
    """Each rank starts a microbatch, and all of them go once round the ring of stages."""
    stages = make_stages()
    held = values(RANK, 4, 16) / 8
    expected = held
    for tick in range(SIZE):
        expected = stages[(RANK + tick) % SIZE](expected)
        outgoing = stages[RANK](held)
        held = torch.empty_like(outgoing)
        operations = [
            dist.P2POp(dist.isend, outgoing, (RANK + 1) % SIZE),
            dist.P2POp(dist.irecv, held, (RANK - 1) % SIZE),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
    assert_close(held, expected)


def uneven_all_to_all():
    def block(sender, receiver):
        return values(sender * SIZE + receiver, (sender + 2 * receiver) % 3 * 30_001)

    outgoing = [block(RANK, peer) for peer in range(SIZE)]
    expected = [block(peer, RANK) for peer in range(SIZE)]
    output = torch.zeros_like(torch.cat(expected))
    dist.all_to_all_single(
        output, torch.cat(outgoing), list(map(len, expected)), list(map(len, outgoing))
    )
    assert_same(output, torch.cat(expected))


def subgroups():
    ranks = list(range(SIZE))
    memberships = [ranks[0::2], ranks[1::2], ranks[1:], ranks]
    groups = [dist.new_group(members) for members in memberships]
    inputs = of_every_rank(1001)
    for members, group in zip(memberships, groups, strict=True):
        if RANK in members:
            tensor = inputs[RANK].clone()
            dist.all_reduce(tensor, group=group)
            assert_same(tensor, inputs[members].sum(0))


def captured_graph():
    source = torch.zeros(1001, device=DEVICE)
    gathered = torch.zeros(SIZE * 1001, device=DEVICE)

    def step():
        doubled = source * 2
        dist.all_reduce(doubled)
        dist.all_gather_into_tensor(gathered, doubled + RANK)

    step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for replay in range(4):
        inputs = of_every_rank(1001, seed=replay)
        source.copy_(inputs[RANK])
        graph.replay()
        direct = inputs[RANK].clone()
        dist.all_reduce(direct)
        assert_same(gathered, torch.cat([2 * inputs.sum(0) + rank for rank in range(SIZE)]))
        assert_same(direct, inputs.sum(0))
    graph.reset()


def freed_and_reused_memory():
    """The allocator gives its memory back, and later takes the same addresses again."""
    for turn, mebibytes in enumerate((24, 24, 48, 24)):
        inputs = of_every_rank(1024, seed=turn)
        tensor = inputs[RANK].repeat(mebibytes * 256)
        dist.all_reduce(tensor)
        assert_same(tensor, inputs.sum(0).repeat(mebibytes * 256))
        del tensor
        torch.cuda.empty_cache()


def segments_are_expandable():
    tensor = values(0, 1001)
    dist.all_reduce(tensor)
    assert_same(tensor, values(0, 1001) * SIZE)
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


if __name__ == "__main__":
    scenarios.run(globals())
