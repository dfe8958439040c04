"""The vocabulary of the native module: kinds of call, element types and operators."""

from typing import Literal, NamedTuple

from rondo.errors import ArgumentError

# Kind, input address, output address, count, type, operator, and root or peer. An uneven kind has
# a count for each rank, or two. Bytes in place of the operator are a pre-multiplied sum's scalar.
Call = tuple[int, int, int, int | tuple[int, ...], int, int | bytes, int]

(
    ALL_REDUCE,
    REDUCE_SCATTER,
    REDUCE,
    ALL_GATHER,
    BROADCAST,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    BARRIER,
    ALL_GATHER_V,
    ALL_TO_ALL_V,
    SEND,
    RECV,
) = range(13)

HOST = -1

INT8, UINT8, INT32, UINT32, INT64, UINT64 = range(6)
FLOAT16, FLOAT32, FLOAT64, BFLOAT16, E4M3, E5M2 = range(6, 12)

BARRIER_CALL: Call = (BARRIER, 0, 0, 0, UINT8, 0, 0)

Op = Literal["sum", "prod", "max", "min", "avg"]

_OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
_LOGICAL_OPS = {"sum": _OPS["max"], "prod": _OPS["min"], "max": _OPS["max"], "min": _OPS["min"]}
_LINEAR_OPS = {"sum": _OPS["sum"], "avg": _OPS["avg"]}


class Element(NamedTuple):
    """An array's element, as `parts` elements of one of the library's types."""

    name: str
    bytes: int
    type: int
    parts: int
    ops: dict[str, int]

    def operator(self, op: str) -> int:
        try:
            return self.ops[op]
        except KeyError:
            known = ", ".join(self.ops) or "no operator"
            raise ArgumentError(f"op is {op!r}, but {self.name} takes {known}") from None


ELEMENTS = {
    element.name: element
    for element in (
        Element("bool", 1, UINT8, 1, _LOGICAL_OPS),
        Element("int8", 1, INT8, 1, _OPS),
        Element("uint8", 1, UINT8, 1, _OPS),
        Element("int32", 4, INT32, 1, _OPS),
        Element("uint32", 4, UINT32, 1, _OPS),
        Element("int64", 8, INT64, 1, _OPS),
        Element("uint64", 8, UINT64, 1, _OPS),
        Element("float8_e4m3fn", 1, E4M3, 1, _OPS),
        Element("float8_e5m2", 1, E5M2, 1, _OPS),
        Element("float16", 2, FLOAT16, 1, _OPS),
        Element("bfloat16", 2, BFLOAT16, 1, _OPS),
        Element("float32", 4, FLOAT32, 1, _OPS),
        Element("float64", 8, FLOAT64, 1, _OPS),
        Element("complex32", 4, FLOAT16, 2, _LINEAR_OPS),
        Element("complex64", 8, FLOAT32, 2, _LINEAR_OPS),
        Element("complex128", 16, FLOAT64, 2, _LINEAR_OPS),
    )
}


def element_named(name: str, size: int) -> Element:
    """A type that the library lacks can still be moved, as bytes."""
    return ELEMENTS.get(name) or Element(name, size, UINT8, size, {})
