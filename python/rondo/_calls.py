"""The vocabulary of the native module: kinds of call, element types and operators."""

from typing import Literal, NamedTuple

from rondo.errors import ArgumentError

# Kind, input address, output address, count, type, operator, and root or peer. An uneven kind has
# a count for each rank, or two. A tagged kind has its tag in place of the operator, and a tagged
# receive's input is where its sender's rank goes, or 0. A one-sided kind has its signal in place of
# the operator. A put's output is its window, and its count comes with its offset.
Call = tuple[int, int, int, int | tuple[int, ...], int, int, int]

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
    SEND_TAGGED,
    RECV_TAGGED,
    PUT_SIGNAL,
    SIGNAL,
    WAIT_SIGNAL,
) = range(18)

HOST = -1
ANY_RANK = -1

INT8, UINT8, INT32, UINT32, INT64, UINT64 = range(6)
FLOAT16, FLOAT32, FLOAT64, BFLOAT16, E4M3, E5M2 = range(6, 12)
INT16, UINT16, BOOL, COMPLEX64, COMPLEX128 = range(12, 17)

BARRIER_CALL: Call = (BARRIER, 0, 0, 0, UINT8, 0, 0)

Op = Literal["sum", "prod", "max", "min", "avg", "and", "or", "xor"]

_OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
_INTEGER_OPS = _OPS | {"and": 5, "or": 6, "xor": 7}
_LOGICAL_OPS = {name: code for name, code in _INTEGER_OPS.items() if name != "avg"}
_LINEAR_OPS = {name: _OPS[name] for name in ("sum", "avg")}
_COMPLEX_OPS = {name: _OPS[name] for name in ("sum", "prod", "avg")}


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
        Element("bool", 1, BOOL, 1, _LOGICAL_OPS),
        Element("int8", 1, INT8, 1, _INTEGER_OPS),
        Element("uint8", 1, UINT8, 1, _INTEGER_OPS),
        Element("int16", 2, INT16, 1, _INTEGER_OPS),
        Element("uint16", 2, UINT16, 1, _INTEGER_OPS),
        Element("int32", 4, INT32, 1, _INTEGER_OPS),
        Element("uint32", 4, UINT32, 1, _INTEGER_OPS),
        Element("int64", 8, INT64, 1, _INTEGER_OPS),
        Element("uint64", 8, UINT64, 1, _INTEGER_OPS),
        Element("float8_e4m3fn", 1, E4M3, 1, _OPS),
        Element("float8_e5m2", 1, E5M2, 1, _OPS),
        Element("float16", 2, FLOAT16, 1, _OPS),
        Element("bfloat16", 2, BFLOAT16, 1, _OPS),
        Element("float32", 4, FLOAT32, 1, _OPS),
        Element("float64", 8, FLOAT64, 1, _OPS),
        Element("complex32", 4, FLOAT16, 2, _LINEAR_OPS),
        Element("complex64", 8, COMPLEX64, 1, _COMPLEX_OPS),
        Element("complex128", 16, COMPLEX128, 1, _COMPLEX_OPS),
    )
}


def element_named(name: str, size: int) -> Element:
    """A type that the library lacks can still be moved, as bytes."""
    return ELEMENTS.get(name) or Element(name, size, UINT8, size, {})
