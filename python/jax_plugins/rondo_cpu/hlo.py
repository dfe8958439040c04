"""Reads the text of an optimised HLO module. jaxlib's objects do not show a collective's groups."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

REDUCTIONS = ("all-reduce", "reduce-scatter")
# XLA builds these from sends and receives of bytes.
EXCHANGES = ("all-to-all", "collective-permute")
COLLECTIVES = (*REDUCTIONS, "all-gather", *EXCHANGES)

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*\{\n((?: .*\n|\n)*?)\}.*", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)", re.MULTILINE)
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY = re.compile(r"(\w+)\[([^\]]*)\](?:\{[^}]*\})?")

_IOTA = r"\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?"
_AXIS = r"'(?:\\.|[^'\\])*'"
_AXIS_OR_STRING = re.compile(rf'({_AXIS})|"(?:\\.|[^"\\])*"')


@dataclass(frozen=True)
class Array:
    text: str
    type: str
    count: int

    @property
    def element_bits(self) -> int:
        bits = re.search(r"\d+", self.type)
        return int(bits[0]) if bits else 8

    @property
    def bytes(self) -> int:
        return math.ceil(self.count * self.element_bits / 8)


@dataclass(frozen=True)
class Instruction:
    line: str
    is_root: bool
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def arrays(self) -> list[Array]:
        """The result, or the parts of a tuple."""
        found = _ARRAY.finditer(self.shape)
        return [Array(array[0], array[1], math.prod(_numbers(array[2]))) for array in found]

    @property
    def plain_attributes(self) -> str:
        """Without the strings, in which a user's names could look like anything."""
        return _AXIS_OR_STRING.sub(r"\1", self.attributes)

    @property
    def mentions(self) -> list[str]:
        """The computations that it calls, and the instructions that it must follow."""
        return _NAME.findall(self.plain_attributes)


@dataclass(frozen=True)
class Computation:
    text: str
    instructions: dict[str, Instruction]


def parse(text: str) -> dict[str, Computation]:
    """A computation comes before those that call it. A schedule orders its instructions."""
    return {
        found[1]: Computation(found[0], _instructions(found[2]))
        for found in _COMPUTATION.finditer(text)
    }


def collectives(module: dict[str, Computation]) -> list[Instruction]:
    return [
        instruction
        for computation in module.values()
        for instruction in computation.instructions.values()
        if instruction.opcode in COLLECTIVES
    ]


def groups(collective: Instruction, device_count: int) -> list[list[int]]:
    """Each group has its devices in rank order, as indices into the computation's devices."""
    attributes = collective.plain_attributes
    everyone = list(range(device_count))
    # JAX makes one replica, with a partition for each device. These two forms name replicas.
    if "channel_id=" not in attributes:
        return [[device] for device in everyone]
    if collective.opcode not in EXCHANGES and "use_global_device_ids=true" not in attributes:
        return [everyone]

    text = attributes.partition("replica_groups=")[2]
    if text.startswith("mesh["):
        return _mesh_groups(text).tolist()  # type: ignore[no-any-return]
    if text.startswith("["):
        return _iota(text).tolist()  # type: ignore[no-any-return]
    if text.startswith("{{"):
        return [_numbers(group) for group in text.partition("}}")[0].split("}")]
    return [everyone]


def _instructions(text: str) -> dict[str, Instruction]:
    instructions = {}
    for found in _INSTRUCTION.finditer(text):
        line, root, name, shape, opcode, operands, attributes = found.group(*range(7))
        names = _NAME.findall(operands)
        instructions[name] = Instruction(line, bool(root), name, shape, opcode, names, attributes)
    return instructions


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(text: str) -> Any:
    """Reads [SHAPE]<=[SIZES]T(ORDER): a count from 0, laid out, transposed and reshaped."""
    found = re.match(_IOTA, text)
    if not found:
        raise ValueError(f"Rondo cannot read XLA's replica_groups={text}")
    shape, sizes, order = (_numbers(part) for part in found.groups(""))
    devices = np.arange(math.prod(sizes)).reshape(sizes)
    return (devices.transpose(order) if order else devices).reshape(shape)


def _mesh_groups(text: str) -> Any:
    """Reads mesh['x'=2,'y'=4], device_ids=(IDS) {'x','y':(1)2}, where the ids are optional.

    A group's devices differ in the listed axes. 'y':(A)B is the B of an axis taken as A x B x C.
    """
    pattern = rf"mesh\[((?:{_AXIS}=\d+,? ?)+)\](?:, device_ids=\((.*?)\))? \{{((?:{_AXIS}|[^}}])*)"
    found = re.match(pattern, text)
    if not found:
        raise ValueError(f"Rondo cannot read XLA's replica_groups={text}")
    sizes = {name: int(size) for name, size in re.findall(rf"({_AXIS})=(\d+)", found[1])}
    count = math.prod(sizes.values())
    if not found[2]:
        devices = np.arange(count)
    elif found[2].startswith("["):
        devices = _iota(f"[{count}]<={found[2].rpartition('<=')[2]}")
    else:
        devices = np.array(_numbers(found[2]))

    # Places in the mesh: `steps` lead from a group's first to the others, and `firsts` start one.
    steps = np.zeros(1, int)
    firsts = np.arange(count)
    for name, before, part in re.findall(rf"({_AXIS})(?::\((\d+)\)(\d+))?", found[3]):
        size = int(part or sizes[name])
        outer = math.prod(list(sizes.values())[: list(sizes).index(name)]) * int(before or 1)
        stride = count // (outer * size)
        steps = np.add.outer(steps, np.arange(size) * stride).ravel()
        firsts = firsts[firsts // stride % size == 0]
    return devices[np.add.outer(firsts, steps)]
