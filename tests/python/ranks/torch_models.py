"""Each kind of parallel training ends with the weights that one process gets."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

WIDTH = 12
ROWS = 12
STEPS = 3


@pytest.fixture
def model(device, size):
    torch.manual_seed(1)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
        for _ in range(size)
    ]
    return nn.Sequential(*blocks).to(device)


@pytest.fixture
def mesh(device, size):
    return init_device_mesh(device.type, (size,))


def train(model, step, rows=slice(None)):
    device = next(model.parameters()).device
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    generator = torch.Generator().manual_seed(2)
    for _ in range(STEPS):
        inputs, targets = torch.randn(2, ROWS, WIDTH, generator=generator).to(device)
        optimizer.zero_grad()
        step(model, inputs[rows], targets[rows])
        optimizer.step()
    return model


def backward(model, inputs, targets):
    mse_loss(model(inputs), targets).backward()


@pytest.fixture
def alone(model):
    trained = train(copy.deepcopy(model), backward)
    assert not torch.allclose(trained[0][0].weight, model[0][0].weight, atol=1e-3)
    return trained


def assert_same_weights(model, expected):
    for weight, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        torch.testing.assert_close(whole, wanted)


@pytest.mark.parametrize("finds_unused", [False, True])
def test_ddp(model, alone, rank, size, finds_unused):
    if rank > 0:
        nn.init.zeros_(model[0][0].weight)  # until rank 0's weights are broadcast
    parallel = DistributedDataParallel(
        model, bucket_cap_mb=0.001, find_unused_parameters=finds_unused
    )
    assert_same_weights(train(parallel, backward, slice(rank, None, size)), alone)


def test_compiled_ddp(model, alone, rank, size):
    compiled = torch.compile(DistributedDataParallel(model), backend="aot_eager")
    assert_same_weights(train(compiled, backward, slice(rank, None, size)), alone)


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
def test_ddp_with_a_built_in_hook(device, rank, size, hook):
    parallel = DistributedDataParallel(nn.Linear(1, 1, bias=False).to(device))
    parallel._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
    parallel(torch.full((1,), 6.0 * rank, device=device)).sum().backward()
    assert parallel.module.weight.grad.item() == 3 * (size - 1)


def test_ddp_over_sparse_gradients(device, rank, size):
    parallel = DistributedDataParallel(nn.Embedding(size + 1, 1, sparse=True).to(device))
    parallel(torch.tensor([rank], device=device)).sum().backward()
    gradient = parallel.module.weight.grad.to_dense().flatten()
    assert gradient.tolist() == pytest.approx([1 / size] * size + [0])


def test_ddp_joins_ranks_that_run_out_of_inputs(device, rank, size):
    parallel = DistributedDataParallel(nn.Linear(1, 1, bias=False).to(device))
    gradients = []
    with parallel.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            parallel.zero_grad()
            parallel(torch.full((1,), 6.0 * rank, device=device)).sum().backward()
            gradients.append(parallel.module.weight.grad.item())
    assert gradients == [3 * (step + size - 1) for step in range(1 + rank)]


def test_ddp_with_a_hook_that_chains_collectives_in_callbacks(rank, size, device):
    """The buckets are alike, so no mismatch would show if the ranks took them in other orders."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(12))).to(device)
    parallel = DistributedDataParallel(model, bucket_cap_mb=0.0005)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    parallel.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    trained = train(parallel, backward, slice(rank, None, size))
    weight = nn.utils.parameters_to_vector(trained.parameters()).detach()
    first = weight.clone()
    dist.broadcast(first, 0)
    assert state.total_numel_after_compression > 0
    assert torch.equal(weight, first)


def test_fsdp2(model, alone, mesh, rank, size):
    for block in model:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert_same_weights(train(model, backward, slice(rank, None, size)), alone)


def test_tensor_parallel(model, alone, mesh):
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert_same_weights(train(model, backward), alone)


def test_dtensor_redistributes(mesh, device, size):
    whole = torch.arange(35.0, device=device).view(5, 7)
    by_rows = distribute_tensor(whole, mesh, [Shard(0)])
    assert torch.equal(by_rows.redistribute(mesh, [Shard(1)]).full_tensor(), whole)
    partial = DTensor.from_local(whole, mesh, [Partial()])
    for placement in (Shard(0), Shard(1), Replicate()):
        assert torch.equal(partial.redistribute(mesh, [placement]).full_tensor(), size * whole)


@pytest.mark.parametrize("kind", [ScheduleGPipe, Schedule1F1B])
def test_pipeline(model, alone, device, rank, size, kind):
    schedule = kind(PipelineStage(model[rank], rank, size, device), 4, loss_fn=mse_loss)

    def step(_, inputs, targets):
        schedule.step(*[inputs][: rank == 0], target=targets if rank == size - 1 else None)

    assert_same_weights(train(model[rank], step), alone[rank])
