"""Windows: an array from each rank, which the other ranks may write."""

from __future__ import annotations

import ctypes
import operator
import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any

from rondo import _calls, _native
from rondo._arrays import View
from rondo._calls import HOST, UINT8, Call
from rondo._cuda import stream_handle
from rondo._launcher import Launcher
from rondo.errors import ArgumentError, UsageError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from rondo.communicator import TransferOptions


class _DeviceBytes:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


def allocate(size: int, *, device: int | None = None) -> Any:
    """Gives so many bytes that peers can map, and frees them once nothing refers to them.

    On the host the result has the buffer protocol, for `numpy.frombuffer`. With the ordinal of a
    CUDA device it has the CUDA array interface, for `cupy.asarray` or `torch.as_tensor`.
    """
    if size <= 0:
        raise ArgumentError(f"size is {size}, but must be positive")
    address = _native.mem_alloc(size, HOST if device is None else device)
    memory: object
    if device is None:
        memory = (ctypes.c_ubyte * size).from_address(address)
    else:
        memory = _DeviceBytes(address, size)
    weakref.finalize(memory, _native.mem_free, address).atexit = False
    return memory


class Window:
    """This rank's end of a window. `Communicator.window` makes one.

    A rank counts the signals of each number, from 0 to 63, that each peer has sent it. All of a
    communicator's host windows share those counts, and so do all of its CUDA windows.
    """

    def __init__(self, launcher: Launcher, array: Any) -> None:
        view = View("array", array, True, 0)
        self._launcher = launcher
        self._device = view.device
        self._element = view.element
        self._comm = launcher.host if view.device == HOST else launcher.connect(view.device).comm
        size = view.count * view.element.bytes
        self._handle = self._comm.register_window(view, view.address, size)
        self._view: View | None = view

    def put(
        self,
        array: Any,
        peer: int,
        offset: int = 0,
        *,
        signal: int = 0,
        **options: Unpack[TransferOptions],
    ) -> Any:
        """Writes `array` into the peer's, from its element `offset` on, and then signals."""
        view = View("array", array, False, stream_handle(options.get("stream")))
        element = self._element
        if view.element != element:
            raise ArgumentError(f"array holds {view.element.name}, but the window {element.name}")
        if view.device != self._device:
            raise ArgumentError("array and the window are on different devices")
        if operator.index(offset) < 0:
            raise ArgumentError(f"offset is {offset}, but must not be negative")
        span = view.count * element.bytes, operator.index(offset) * element.bytes
        call = (_calls.PUT_SIGNAL, view.address, self._handle, span, UINT8, signal, peer)
        return self._launch(call, view, options)

    def signal(self, peer: int, *, signal: int = 0, **options: Unpack[TransferOptions]) -> Any:
        """Sends a signal without data."""
        return self._launch((_calls.SIGNAL, 0, 0, 0, UINT8, signal, peer), None, options)

    def wait(
        self, peer: int, count: int = 1, *, signal: int = 0, **options: Unpack[TransferOptions]
    ) -> Any:
        """Waits for `count` more signals from the peer. Its puts up to those have then landed."""
        if not 0 < count < 2**31:
            raise ArgumentError(f"count is {count}, but must be from 1 to {2**31 - 1}")
        return self._launch((_calls.WAIT_SIGNAL, 0, 0, count, UINT8, signal, peer), None, options)

    def close(self) -> None:
        """Call it once no rank puts into this rank's array any more. It waits for no rank."""
        view, self._view = self._view, None
        if view is not None:
            self._comm.deregister_window(view, self._handle)

    def __enter__(self) -> Window:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """After an exception peers may still put, so the window then ends with its communicator."""
        if error is None:
            self.close()

    def _launch(self, call: Call, buffers: object, options: TransferOptions) -> Any:
        if self._view is None:
            raise UsageError("the window is closed")
        return self._launcher.launch(call, self._device, buffers, None, **options)
