"""One process of a JAX job. It runs the scenarios that its arguments name, and says how each went.

Every job has four devices. A scenario that breaks the job comes last, and prints its error.
"""

import os
import signal
import sys
import time
import traceback
from functools import reduce
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import jax_mesh

BOTH = ("x", "y")
RING = [(place, (place + 1) % 4) for place in range(4)]


def say(text):
    os.write(sys.stdout.fileno(), f"\nprocess {jax.process_index()}: {text}\n".encode())


def mesh_of(order=(0, 1, 2, 3), shape=(2, 2)):
    return Mesh(np.array(jax.devices())[list(order)].reshape(shape), BOTH)


def put(whole, mesh, spec):
    return jax.make_array_from_callback(whole.shape, NamedSharding(mesh, spec), whole.__getitem__)


def on_rows(function, mesh):
    """Each device gives `function` its row of each array. The results have a row for each."""

    def body(*blocks):
        results = function(*jax.tree.map(lambda block: block[0], blocks))
        return jax.tree.map(lambda result: result[None], results)

    specs = {"in_specs": P(BOTH), "out_specs": P(BOTH), "check_vma": False}
    compiled = jax.jit(jax.shard_map(body, mesh=mesh, **specs))
    return lambda *arrays: compiled(*jax.tree.map(lambda rows: put(rows, mesh, P(BOTH)), arrays))


def expect_bits(results, expected):
    def compare(path, result, whole):
        assert result.dtype == whole.dtype, path
        for shard in result.addressable_shards:
            got, wanted = np.asarray(shard.data), whole[shard.index]
            assert got.tobytes() == wanted.tobytes(), f"{path}: {got} is not {wanted}"

    jax.tree.map_with_path(compare, results, expected)


def draw(dtype, shape=(4, 24)):
    random = np.random.default_rng(np.dtype(dtype).num)
    if dtype == np.bool_:
        return random.integers(0, 2, shape).astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        drawn = dtype if limits.bits >= 8 else np.int8
        return random.integers(limits.min, limits.max, shape, drawn, endpoint=True).astype(dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return (random.normal(size=shape) + 1j * random.normal(size=shape)).astype(dtype)
    return random.normal(0, 10, shape).astype(dtype)


def contract_sum(rows):
    """Four ranks give (x0 + x1) + (x2 + x3), in float32 for a narrower float."""
    is_narrow = jnp.issubdtype(rows.dtype, jnp.floating) and rows.itemsize < 4
    wide = rows.astype(np.float32) if is_narrow else rows
    return ((wide[0] + wide[1]) + (wide[2] + wide[3])).astype(rows.dtype)


def to_all(row):
    return np.stack([row] * 4)


def model_matches_one_process():
    train, weights = jax_mesh.set_up(mesh_of().devices)
    train_alone, weights_alone = jax_mesh.set_up([jax.local_devices()[:1]])
    losses = []
    for _ in range(5):
        weights, loss = train(weights)
        weights_alone, loss_alone = train_alone(weights_alone)
        np.testing.assert_allclose(loss.addressable_data(0), loss_alone, rtol=1e-5)
        losses.append(float(loss_alone))
    assert losses[-1] < 0.9 * losses[0]
    for sharded, whole in zip(weights, weights_alone, strict=True):
        for shard in sharded.addressable_shards:
            assert shard.data.size == whole.size // 4
            np.testing.assert_allclose(shard.data, np.asarray(whole)[shard.index], atol=1e-6)


def every_type_has_the_contracts_bits():
    names = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
    names += " complex64 complex128 bool int4 float8_e4m3fn float8_e5m2"
    inputs = {name: draw(jnp.dtype(name)) for name in names.split()}

    def collectives(row):
        results = {
            "all_gather": lax.all_gather(row, BOTH),
            "all_to_all": lax.all_to_all(row, BOTH, 0, 0, tiled=True),
            "ppermute": lax.ppermute(row, BOTH, RING),
        }
        if row.dtype != bool:
            results["psum"] = lax.psum(row, BOTH)
            results["psum_scatter"] = lax.psum_scatter(row, BOTH, tiled=True)
        if not jnp.iscomplexobj(row):
            results.update(pmin=lax.pmin(row, BOTH), pmax=lax.pmax(row, BOTH))
        return results

    def reference(rows):
        results = {
            "all_gather": to_all(rows),
            "all_to_all": rows.reshape(4, 4, -1).swapaxes(0, 1).reshape(4, -1),
            "ppermute": np.roll(rows, 1, axis=0),
        }
        if rows.dtype != bool:
            total = contract_sum(rows)
            results.update(psum=to_all(total), psum_scatter=total.reshape(4, -1))
        if not np.iscomplexobj(rows):
            results["pmin"] = to_all(reduce(np.minimum, rows).astype(rows.dtype))
            results["pmax"] = to_all(reduce(np.maximum, rows).astype(rows.dtype))
        return results

    with jax.enable_x64():
        results = on_rows(lambda rows: jax.tree.map(collectives, rows), mesh_of())(inputs)
        expect_bits(results, jax.tree.map(reference, inputs))


def float16_in_a_loop_and_from_the_partitioner():
    every_pattern = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(4, -1)
    gathered = on_rows(lambda row: lax.all_gather(row, BOTH), mesh_of())(every_pattern)
    expect_bits(gathered, to_all(every_pattern))

    # The pass writes the module out as text, which has to keep a large constant and a donation.
    rows = np.arange(4 * 500).reshape(4, 500).astype(np.float16) % 4
    constant = np.arange(500).astype(np.float16) % 7

    def three_times(start):
        return lax.fori_loop(
            0, 3, lambda _, old: old + old.sum(0, dtype=old.dtype) + constant, start
        )

    sharded = put(rows, mesh_of(), P(BOTH))
    result = jax.jit(three_times, donate_argnums=0, out_shardings=sharded.sharding)(sharded)
    if not sharded.is_deleted():
        expect_bits(sharded, rows)
    expect_bits(result, reduce(lambda old, _: old + old.sum(0) + constant, range(3), rows))


def groups_in_any_order():
    """XLA keeps the communicator of devices 0 and 1, so only the others split the world again."""
    rows = draw(np.int32)
    for order in (0, 1, 2, 3), (0, 1, 3, 2), (3, 1, 2, 0):
        mesh = mesh_of(order)
        gather = on_rows(
            lambda row: [lax.all_gather(row, axes) for axes in ("y", ("y", "x"))], mesh
        )
        expect_bits(
            gather(rows), [rows[[[0, 1], [0, 1], [2, 3], [2, 3]]], to_all(rows[[0, 2, 1, 3]])]
        )
    uneven = [[2], [3, 0, 1]]
    total = on_rows(lambda row: lax.psum(row, "y", axis_index_groups=uneven), mesh_of(shape=(1, 4)))
    three = rows[3] + rows[0] + rows[1]
    expect_bits(total(rows), np.stack([three, three, rows[2], three]))


def resharding():
    whole = draw(np.float32, (8, 8))
    specs = [P(BOTH), P(None, ("y", "x")), P("y", "x"), P("x"), P(None, "y"), P()]
    for mesh in mesh_of(), mesh_of((2, 0, 3, 1)):
        array = put(whole, mesh, P("x", "y"))
        shardings = [NamedSharding(mesh, spec) for spec in specs]
        copies = jax.jit(lambda one: [one] * len(specs), out_shardings=shardings)(array)
        expect_bits(copies, [whole] * len(specs))


def some_processes_alone():
    """To the library, the first two splits would look like one, of devices 1, 0, 3 and 2."""
    rows = draw(np.int32)
    for order in (1, 0), (1, 0, 3, 2), (0, 2, 3):
        mesh = mesh_of(order, (1, -1))
        if mesh.local_devices:
            part = rows[: len(order)]
            total = on_rows(lambda row: lax.psum(row, "y"), mesh)(part)
            expect_bits(total, np.stack([part.sum(0, np.int32)] * len(order)))


def a_branch_that_some_take():
    def body(row):
        is_taken = lax.axis_index("x") == 0
        row = lax.cond(is_taken, lambda: lax.psum(row, "y"), lambda: row)
        return lax.psum(row, BOTH)

    rows = draw(np.int32)
    total = 2 * (rows[0] + rows[1]) + rows[2] + rows[3]
    expect_bits(on_rows(body, mesh_of((2, 1, 0, 3)))(rows), to_all(total))


def collectives_beside_a_loop():
    """Ballast sends the loop to XLA's thread pool. Only their values tell the calls apart."""

    def step(_, state):
        row, ballast = state
        return lax.ppermute(row, BOTH, RING), [part * 5 + 1 for part in ballast]

    def body(first, second):
        ballast = [jnp.full(100_000, part, np.int32) for part in range(12)]
        looped, ballast = lax.fori_loop(0, 7, step, (first, ballast))
        beside = [second]
        while len(beside) < 12:
            beside.append(lax.ppermute(beside[-1], BOTH, RING))
        return ballast, [looped, *beside]

    first, second = draw(np.int32, (2, 4, 1000))
    expected = [np.roll(first, 7, axis=0), *(np.roll(second, turns, axis=0) for turns in range(12))]
    run = on_rows(body, mesh_of())
    for _ in range(10):
        expect_bits(run(first, second)[1], expected)


def computations_in_flight():
    """XLA may run a cheap computation at once on the caller's thread, and a dear one elsewhere."""
    square = np.stack([np.eye(256, dtype=np.float32)] * 4)
    dear = on_rows(lambda one, row: lax.psum((one @ one @ one)[0, :24] * 0 + row, "y"), mesh_of())
    cheap = on_rows(lambda row: lax.psum(row, "y"), mesh_of())
    inputs = [np.full((4, 24), number, np.float32) for number in range(40)]
    results = [dear(square, rows) if rows[0, 0] % 2 else cheap(rows) for rows in inputs]
    expect_bits(results, [2 * rows for rows in inputs])


def one_group_from_two_meshes():
    """With two devices in a process, XLA queues the two meshes' computations apart."""
    square = np.stack([np.eye(256, dtype=np.float32)] * 4)
    turns = np.array([60, 60, 0, 0])  # so that only the first process is still busy

    def slowly(one, count, row):
        zeros = lax.fori_loop(0, count, lambda _, old: old @ one, one)[0, 1:25]
        return lax.psum(zeros + row, "x")

    column = mesh_of((0, 2), (2, 1))
    slow = on_rows(slowly, mesh_of())
    fast = on_rows(lambda row: lax.psum(row, "x"), column) if column.local_devices else None
    ones, hundreds = np.ones((4, 24), np.float32), np.full((2, 24), 100, np.float32)
    for _ in range(3):
        first = slow(square, turns, ones)
        if fast:
            expect_bits(fast(hundreds), 2 * hundreds)
        expect_bits(first, 2 * ones)


def counts_that_xla_gets_wrong_are_refused():
    def body(row):
        return lax.ppermute(jnp.full(2**30 + 6, row[0]), BOTH, RING)[-6:]

    with pytest.raises(RuntimeError, match="collective-permute has 4294967320 bytes"):
        on_rows(body, mesh_of())(draw(np.float32))
    with pytest.raises(RuntimeError, match="collective-permute of u2"):
        on_rows(lambda row: lax.ppermute(row, BOTH, RING), mesh_of())(np.ones((4, 24), jnp.uint2))


def a_result_that_only_one_awaits():
    """The others exit while their part is still to come."""
    square = np.stack([np.eye(512, dtype=np.float32)] * 4)

    def body(one):
        return lax.psum(lax.fori_loop(0, 20, lambda _, old: old @ one, one)[0], BOTH)

    total = on_rows(body, mesh_of())(square)
    if jax.process_index() == 0:
        expect_bits(total, 4 * square[:, 0])


# ---- These break the job ----


def two_sums():
    return on_rows(lambda row: lax.psum(lax.psum(row, "y") * row, "x"), mesh_of())


def report_failure(call, expected_reports):
    """Stays until the others have reported, so that none learns anything from an exit."""
    try:
        for _ in range(3):
            jax.block_until_ready(call())
        say("no error")
    except (RuntimeError, ValueError) as error:
        say(f"raised {str(error).splitlines()[0]}")
    Path(f"reported.{jax.process_index()}").touch()
    while len(list(Path().glob("reported.*"))) < expected_reports:
        time.sleep(0.05)
    os._exit(0)  # JAX's own shutdown would wait for the process that is gone


def the_last_is_killed():
    """On a mesh of four processes, the first shares no group with it."""
    sums = two_sums()
    jax.block_until_ready(sums(draw(np.float32)))
    if jax.process_index() == jax.process_count() - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    report_failure(lambda: sums(draw(np.float32)), jax.process_count() - 1)


def the_last_is_killed_before_a_new_group():
    if jax.process_index() == jax.process_count() - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    exchange = on_rows(
        lambda row: lax.all_to_all(row, BOTH, 0, 0, tiled=True), mesh_of((1, 2, 3, 0))
    )
    report_failure(lambda: exchange(draw(np.float32)), jax.process_count() - 1)


def the_last_has_another_shape():
    length = 28 if jax.process_index() == jax.process_count() - 1 else 24
    sums = two_sums()
    report_failure(lambda: sums(draw(np.float32, (4, length))), jax.process_count())


def the_last_skips_a_new_group():
    order = (0, 3, 1, 2) if jax.process_index() == jax.process_count() - 1 else (0, 3, 2, 1)
    total = on_rows(lambda row: lax.psum(row, BOTH), mesh_of(order))
    report_failure(lambda: total(draw(np.float32)), jax.process_count())


def the_last_skips_and_exits():
    sums = two_sums()
    jax.block_until_ready(sums(draw(np.float32)))
    if jax.process_index() < jax.process_count() - 1:
        report_failure(lambda: sums(draw(np.float32)), jax.process_count() - 1)


def without_the_plugin():
    sums = two_sums()
    report_failure(lambda: sums(draw(np.float32)), jax.process_count())


def main():
    os.environ["JAX_COORDINATOR_BIND_ADDRESS"] = os.environ["JAX_COORDINATOR_ADDRESS"]
    if "PROCESS" in os.environ:
        jax.distributed.initialize(num_processes=4, process_id=int(os.environ["PROCESS"]))
    else:
        jax.distributed.initialize()
    assert jax.device_count() == 4
    for name in sys.argv[1:]:
        try:
            globals()[name]()
            say(f"passed {name}")
        except (Exception, pytest.fail.Exception):
            say(f"failed {name}\n{traceback.format_exc()}")


if __name__ == "__main__":
    main()
