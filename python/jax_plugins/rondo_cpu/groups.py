"""Gives each group of devices its communicator, before the first computation that uses it."""

import hashlib
import threading
from collections.abc import Sequence
from typing import Any

from . import hlo, library, queues

MAX_COUNT = 2**31 - 1
NAME_LENGTH = 60

# An all-reduce would not do, since XLA runs that as a copy on one device.
BARRIER = """
func.func @main() -> tensor<SIZExui32> {
  %id = stablehlo.replica_id : tensor<ui32>
  %one = stablehlo.reshape %id : (tensor<ui32>) -> tensor<1xui32>
  %all = "stablehlo.all_gather"(%one) {
    all_gather_dim = 0 : i64, replica_groups = dense<> : tensor<0x0xi64>
  } : (tensor<1xui32>) -> tensor<SIZExui32>
  return %all : tensor<SIZExui32>
}
"""

_lock = threading.Lock()
# As tuples of device ids. XLA keeps one communicator for each, as long as the backend lasts.
_connected: set[tuple[int, ...]] = set()


def forget() -> None:
    _connected.clear()


def prepare(client: Any, executable: Any, devices: Sequence[Any]) -> bool:
    """Gives whether the executable has collectives.

    All processes take the groups in one order, so that none waits for another in a circle.
    """
    text = executable.hlo_modules()[0].to_string()
    if not any(f" {opcode}(" in text for opcode in hlo.COLLECTIVES):
        return False
    needed: dict[tuple[int, ...], None] = {}
    for collective in hlo.collectives(hlo.parse(text)):
        groups = hlo.groups(collective, len(devices))
        _check_count(collective, len(groups[0]))
        needed.update(dict.fromkeys(map(tuple, groups)))
    with _lock:
        for group in needed:
            _connect(client, [devices[index] for index in group])
    return True


def _check_count(collective: hlo.Instruction, group_size: int) -> None:
    """XLA cuts a count to 32 bits without a word, and counts a byte for each packed element."""
    for array in collective.arrays:
        if array.element_bits < 8:
            raise RuntimeError(
                f"Rondo: XLA gives the wrong size for this {collective.opcode} of {array.type}. "
                "Convert the array to a type of 8 bits or more"
            )
        if collective.opcode in hlo.EXCHANGES:
            count, unit = array.bytes, "bytes"
        elif collective.opcode == "all-gather":
            count, unit = array.count // group_size, "elements"
        else:
            count, unit = array.count, "elements"
        if count > MAX_COUNT:
            raise RuntimeError(
                f"Rondo: this {collective.opcode} has {count} {unit} for a device, but XLA can "
                f"pass on only {MAX_COUNT}. Split the array, or run without --jax-cpu"
            )


def _connect(client: Any, devices: Sequence[Any]) -> None:
    ids = tuple(device.id for device in devices)
    processes = [device.process_index for device in devices]
    if ids in _connected or client.process_index() not in processes:
        return
    library.connect(_name(ids), ids[0], processes)
    # XLA splits the communicator off for this, while no other group's is on offer.
    queues.run(queues.load(client, BARRIER.replace("SIZE", str(len(ids))), devices))
    _connected.add(ids)


def _name(ids: tuple[int, ...]) -> str:
    name = "devices " + ",".join(map(str, ids))
    if len(name) <= NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"{name[:NAME_LENGTH].rpartition(',')[0]},... ({digest})"
