"""Looks at an array's memory, through the buffer protocol or DLPack, without copying it."""

import functools
import sys
from typing import Any

from rondo import _native
from rondo._calls import HOST, Element, element_named
from rondo._cuda import LEGACY_STREAM
from rondo.errors import ArgumentError

_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory
_DLPACK_CUDA_DEVICES = (2, 13)  # device and managed memory
_DLPACK_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}

_FORMAT_FAMILIES = {
    **dict.fromkeys("bhilqn", "int"),
    **dict.fromkeys("BHILQN", "uint"),
    **dict.fromkeys("efd", "float"),
    **dict.fromkeys(("Zf", "Zd", "F", "D"), "complex"),
}
_NATIVE_ORDER = "@=<" if sys.byteorder == "little" else "@=>!"


@functools.cache
def _buffer_element(code: str, size: int) -> Element | None:
    code = code.lstrip(_NATIVE_ORDER)
    if code == "?":
        return element_named("bool", size)
    if code in _FORMAT_FAMILIES:
        return element_named(f"{_FORMAT_FAMILIES[code]}{8 * size}", size)
    # The names of a record's fields stand between colons.
    if any("O" in part for part in code.split(":")[::2]):
        return None
    return element_named(f"the buffer format {code!r}", size)


def _dlpack_element(code: int, bits: int) -> Element | None:
    if bits % 8:
        return None
    family = _DLPACK_FAMILIES.get(code, f"DLPack's type {code} of width ")
    return element_named(_DLPACK_NAMES.get(code, f"{family}{bits}"), bits // 8)


class View:
    """An array's memory, which stays allocated and in its place while the view lives."""

    __slots__ = ("address", "count", "device", "element", "name", "owner")

    def __init__(self, name: str, array: Any, writes: bool, stream: int) -> None:
        self.name = name
        self.device = HOST
        self.owner: object
        try:
            memory = memoryview(array)
        except (TypeError, ValueError, BufferError):
            element, is_contiguous, is_writable = self._open_without_buffer(array, stream)
        else:
            element = _buffer_element(memory.format, memory.itemsize)
            is_contiguous, is_writable = self._open_buffer(memory)
        if element is None:
            raise ArgumentError(f"{name} holds Python objects or parts of bytes")
        if not is_contiguous:
            raise ArgumentError(f"{name} is not contiguous in row-major order: pass a copy that is")
        if writes and not is_writable:
            raise ArgumentError(f"{name} is read-only, but the result goes there")
        self.element: Element = element

    def _open_buffer(self, memory: memoryview) -> tuple[bool, bool]:
        is_contiguous = memory.c_contiguous
        self.owner = memory
        self.address: int = _native.buffer_address(memory) if is_contiguous else 0
        self.count: int = memory.nbytes // (memory.itemsize or 1)
        return is_contiguous, not memory.readonly

    def _open_without_buffer(self, array: Any, stream: int) -> tuple[Element | None, bool, bool]:
        if hasattr(array, "__array_interface__") and hasattr(array, "view"):
            # NumPy exports neither dates nor the types of ml_dtypes, such as bfloat16.
            dtype = array.dtype
            if dtype.hasobject:
                return None, True, True
            memory = memoryview(array.view(f"V{dtype.itemsize}"))
            return element_named(dtype.name, dtype.itemsize), *self._open_buffer(memory)
        if not hasattr(array, "__dlpack__"):
            raise TypeError(
                f"{self.name} is a {type(array).__name__}, "
                "which has neither the buffer protocol nor DLPack"
            )
        self.owner = self._export(array, stream)
        self.address, self.count, code, bits, is_contiguous, is_writable = _native.describe_dlpack(
            self.owner
        )
        return _dlpack_element(code, bits), is_contiguous, is_writable

    def _export(self, array: Any, stream: int) -> object:
        device_type, ordinal = array.__dlpack_device__()
        options = {}
        if device_type in _DLPACK_CUDA_DEVICES:
            self.device = ordinal
            options["stream"] = stream or LEGACY_STREAM
        elif device_type not in _DLPACK_HOST_DEVICES:
            raise ArgumentError(f"{self.name} is on neither the host nor a CUDA device")
        try:
            return array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # a producer older than DLPack 1
            return array.__dlpack__(**options)

    def block(self, index: int, blocks: int) -> tuple[int, int]:
        """Gives the address and count of one of so many equal blocks."""
        count, rest = divmod(self.count, blocks)
        if rest:
            raise ArgumentError(
                f"{self.name} has {self.count} elements, which {blocks} ranks cannot share evenly"
            )
        return self.address + index * count * self.element.bytes, count

    def expect(self, count: int) -> None:
        if self.count != count:
            raise ArgumentError(f"{self.name} has {self.count} elements, but must have {count}")
