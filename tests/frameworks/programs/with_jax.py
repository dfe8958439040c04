"""Ordinary JAX code with one device a process. Each scenario compares with NumPy."""

import os

import jax
import numpy as np
import scenarios
from jax.sharding import Mesh, NamedSharding, PartitionSpec

RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
AXIS = "ranks"

# A row for each rank. The sums are exact in any order.
INPUTS = np.random.default_rng(0).integers(-8, 9, (SIZE, SIZE * 1001)).astype(np.float32)


def start():
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(
        address,
        coordinator_bind_address=address,
        num_processes=SIZE,
        process_id=RANK,
        local_device_ids=[int(os.environ["LOCAL_RANK"]) % max(scenarios.gpu_count(), 1)],
    )
    assert jax.device_count() == SIZE


def finish():
    jax.distributed.shutdown()


def check(function, expected):
    """Runs `function` on each rank's row, and compares this rank's result."""
    mesh = Mesh(np.array(jax.devices()), (AXIS,))
    rows = PartitionSpec(AXIS)
    inputs = jax.make_array_from_callback(
        INPUTS.shape, NamedSharding(mesh, rows), lambda index: INPUTS[index]
    )
    mapped = jax.shard_map(
        lambda block: function(block[0])[None], mesh=mesh, in_specs=rows, out_specs=rows
    )
    compiled = jax.jit(mapped)
    for _ in range(3):
        (shard,) = compiled(inputs).addressable_shards
        np.testing.assert_array_equal(np.asarray(shard.data)[0], expected)


def psum():
    check(lambda row: jax.lax.psum(row, AXIS), INPUTS.sum(0))


def psum_scatter():
    expected = np.split(INPUTS.sum(0), SIZE)[RANK]
    check(lambda row: jax.lax.psum_scatter(row, AXIS, tiled=True), expected)


def all_gather():
    check(lambda row: jax.lax.all_gather(row, AXIS), INPUTS)


def all_to_all():
    expected = np.split(INPUTS, SIZE, axis=1)[RANK].flatten()
    check(lambda row: jax.lax.all_to_all(row, AXIS, 0, 0, tiled=True), expected)


def ppermute():
    ring = [(rank, (rank + 1) % SIZE) for rank in range(SIZE)]
    check(lambda row: jax.lax.ppermute(row, AXIS, ring), INPUTS[RANK - 1])


if __name__ == "__main__":
    scenarios.run(globals())
