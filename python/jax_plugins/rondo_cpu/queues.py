"""Waits for the computations that XLA has queued.

XLA has one queue for all computations on several of the process's devices, and one for each device
for those on that device alone. A computation starts when the one before it in its queue has ended.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.backend import get_compile_options

NOTHING = """
func.func @main() -> tensor<ui32> {
  %id = stablehlo.replica_id : tensor<ui32>
  return %id : tensor<ui32>
}
"""


def load(client: Any, program: str, devices: Sequence[Any]) -> Any:
    """Compiles a program without inputs, with a replica on each device."""
    options = get_compile_options(len(devices), 1, [[device] for device in devices])
    return client.compile_and_load(program, devices, options)


def run(executable: Any) -> None:
    (results,) = executable.execute_sharded([]).disassemble_into_single_device_arrays()
    for result in results:
        result.block_until_ready()


def finish(client: Any) -> None:
    """Waits for every computation with collectives, since `keep_in_order` leaves only one queue."""
    run(load(client, NOTHING, client.local_devices()))


def keep_in_order(client: Any, devices: Sequence[Any], call: Callable[..., Any]) -> Any:
    """Gives a call that neither overtakes the computations of another queue, nor is overtaken.

    If one did on only some processes, they would pair the wrong collectives of a group.
    """
    own = [device for device in devices if device.process_index == client.process_index()]
    if len(own) != 1 or len(client.local_devices()) == 1:
        return call
    before, after = load(client, NOTHING, client.local_devices()), load(client, NOTHING, own)

    def call_in_order(*arguments: Any) -> Any:
        run(before)
        results = call(*arguments)
        run(after)
        return results

    return call_in_order
