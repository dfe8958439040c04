"""Trains a small network on a 2 x 2 mesh with jit. XLA works out the collectives.

    rondo run -n 4 --jax-cpu examples/jax_mesh.py

The batch is dealt along the axis "data", and the hidden units along "model". Each weight is also
cut along "data", as in FSDP.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

LAYERS = 4
WIDTH = 128
HIDDEN = 512
BATCH = 32
LEARNING_RATE = 0.5

UP = PartitionSpec(None, "data", "model")
DOWN = PartitionSpec(None, "model", "data")
ROWS = PartitionSpec("data")


def loss_of(weights: Any, inputs: Any, targets: Any) -> Any:
    def layer(activations: Any, layer_weights: Any) -> tuple[Any, None]:
        up, down = layer_weights
        return activations + jnp.tanh(activations @ up) @ down, None

    outputs, _ = jax.lax.scan(layer, inputs, weights)
    return jnp.mean((outputs - targets) ** 2)


def step(weights: Any, inputs: Any, targets: Any) -> tuple[Any, Any]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, inputs, targets)
    return jax.tree.map(lambda old, slope: old - LEARNING_RATE * slope, weights, gradients), loss


def set_up(devices: Any) -> tuple[Callable[[Any], tuple[Any, Any]], Any]:
    """Gives the training step and the first weights, for a grid of devices of any shape."""
    mesh = Mesh(devices, ("data", "model"))
    random = np.random.default_rng(0)

    def draw(spec: PartitionSpec, shape: tuple[int, ...], scale: float) -> Any:
        whole = (scale * random.standard_normal(shape)).astype(np.float32)
        return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), whole.__getitem__)

    up = draw(UP, (LAYERS, WIDTH, HIDDEN), WIDTH**-0.5)
    down = draw(DOWN, (LAYERS, HIDDEN, WIDTH), 0.2 * HIDDEN**-0.5)
    inputs, targets = draw(ROWS, (BATCH, WIDTH), 1), draw(ROWS, (BATCH, WIDTH), 1)
    everywhere = NamedSharding(mesh, PartitionSpec())
    compiled = jax.jit(step, out_shardings=((up.sharding, down.sharding), everywhere))
    return lambda weights: compiled(weights, inputs, targets), (up, down)


def main() -> None:
    jax.distributed.initialize()
    train, weights = set_up(np.reshape(jax.devices(), (2, -1)))
    for number in range(21):
        weights, loss = train(weights)
        if jax.process_index() == 0 and number % 5 == 0:
            print(f"step {number}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
