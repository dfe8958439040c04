"""The calls of rondo.h on raw addresses. Whatever waits lets go of the GIL."""

from array import array
from collections.abc import Callable
from typing import final

from rondo._calls import Call

def version() -> str: ...
def unique_id() -> bytes: ...
def create(id: bytes, rank: int, size: int, device: int, name: str | None, /) -> Comm:
    """Like everything that makes a Comm, it only starts the set-up."""

def create_from_environment(name: str | None, /) -> Comm: ...
def buffer_address(buffer: memoryview, /) -> int: ...
def describe_dlpack(capsule: object, /) -> tuple[int, int, int, int, bool, bool]:
    """Gives address, count, type code, bits, and whether it is contiguous and writable."""

def next_notice() -> Callable[[], None] | None:
    """Waits for the next object that `Request.notify` or `post_notice` delivers."""

def post_notice(notice: Callable[[], None] | None, /) -> None: ...

@final
class Request:
    """Holds its buffers until it is complete, even if it is dropped."""

    def test(self) -> bool: ...
    def wait(self, seconds: float, is_only_thread: bool, /) -> bool: ...
    def notify(self, notice: Callable[[], None], /) -> None: ...

@final
class Comm:
    def run(self, stream: int, /, *calls: Call) -> None: ...
    def start(self, buffers: object, /, *calls: Call) -> Request: ...
    def submit(
        self,
        buffers: object,
        call: Call,
        stream: int,
        key: str,
        after: tuple[str, ...],
        priority: int,
        /,
    ) -> Request: ...
    def poll(self) -> bool:
        """Says whether the set-up is over, or raises the communicator's error."""

    def place(self) -> tuple[int, int]:
        """Gives the rank and the size."""

    def set_timeout(self, seconds: float, /) -> None: ...
    def split(self, color: int, key: int, /) -> Comm | None: ...
    def shrink(self, excluded: array[int], /) -> Comm: ...
    def lost_ranks(self) -> bytes: ...
    def is_interrupted(self) -> bool:
        """Says whether the caller is a signal handler inside one of this communicator's calls."""

    def close(self) -> None: ...
    def abort(self) -> None: ...
