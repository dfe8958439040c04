"""One exception for each of the library's statuses."""

import builtins


class Error(RuntimeError):
    """The base of Rondo's exceptions."""


class ArgumentError(Error, ValueError):
    """A bad argument or setting. The communicator stays usable."""


class UsageError(Error):
    """A call that is not allowed now, or not supported."""


class ResourceError(Error):
    """An allocation or a system call failed."""


class CudaError(Error):
    """The CUDA driver reported an error."""


class MismatchError(Error):
    """The ranks disagree, or wait for each other."""


class PeerError(Error):
    """A rank that is needed died, aborted or left."""


class TimeoutError(Error, builtins.TimeoutError):
    """A wait ran out of time."""


class AbortedError(Error):
    """This rank aborted the communicator, or one of its blocking calls was interrupted."""


class CanceledError(Error):
    """A tagged receive was canceled, by `Work.cancel` or by closing its communicator."""


_BY_STATUS: dict[int, type[Error]] = {
    2: ArgumentError,
    3: UsageError,
    4: ResourceError,
    5: CudaError,
    6: MismatchError,
    7: PeerError,
    8: TimeoutError,
    9: AbortedError,
    11: CanceledError,
}


def class_for(status: int) -> type[Error]:
    """The exception for a value of `rondo_status`."""
    return _BY_STATUS.get(status, Error)
