"""Collective communication for CPUs and GPUs.

>>> comm = rondo.init()
>>> comm.all_reduce(array)
"""

from rondo import _native, trace
from rondo._native import settings
from rondo.communicator import Communicator, MemoryUse, init, join, set_encryption, unique_id
from rondo.errors import (
    AbortedError,
    ArgumentError,
    CanceledError,
    CudaError,
    Error,
    MismatchError,
    PeerError,
    ResourceError,
    TimeoutError,
    UsageError,
)
from rondo.window import Window, allocate
from rondo.work import Work

__version__ = _native.version()

__all__ = [
    "AbortedError",
    "ArgumentError",
    "CanceledError",
    "Communicator",
    "CudaError",
    "Error",
    "MemoryUse",
    "MismatchError",
    "PeerError",
    "ResourceError",
    "TimeoutError",
    "UsageError",
    "Window",
    "Work",
    "allocate",
    "init",
    "join",
    "set_encryption",
    "settings",
    "trace",
    "unique_id",
]
