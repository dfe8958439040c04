"""The calls that src/xla/abi.h has for the plugin. Each raises the library's error."""

import ctypes
import os
from collections.abc import Sequence

ID_BYTES = 128
ERROR_BYTES = 1024

# jaxlib has loaded it already.
_library = ctypes.CDLL(os.environ["MPITRAMPOLINE_LIB"])


def _check(result: int) -> None:
    if result != 0:
        text = ctypes.create_string_buffer(ERROR_BYTES)
        _library.MPIABI_Error_string(result, text, ctypes.byref(ctypes.c_int()))
        raise RuntimeError(text.value.decode(errors="replace"))


def create_id() -> bytes:
    unique_id = ctypes.create_string_buffer(ID_BYTES)
    _check(_library.rondo_xla_create_id(unique_id))
    return unique_id.raw


def join(unique_id: bytes, process: int, process_count: int) -> None:
    _check(_library.rondo_xla_join(unique_id, process, process_count))


def connect(name: str, color: int, processes: Sequence[int]) -> None:
    array = (ctypes.c_int * len(processes))(*processes)
    _check(_library.rondo_xla_connect(name.encode(), color, array, len(processes)))
