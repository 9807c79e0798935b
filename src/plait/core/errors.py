"""The errors that Plait raises. Each names the operator or file, the value and the rule."""

from plait.core.notices import printable


class Error(Exception):
    """Base class of every error that Plait raises on purpose."""

    def __str__(self) -> str:
        """Escapes control characters in names, since a traceback reaches the terminal too."""
        return printable(super().__str__())


class InvalidArgument(Error, ValueError):
    """A shape, type, option or label breaks a rule."""


class Unsupported(Error):
    """The request makes sense, but Plait cannot carry it out."""


class NonFiniteError(Error, ArithmeticError):
    """A value became NaN or infinite where a check forbids that."""


class DataError(Error):
    """A data set, checkpoint or run folder cannot be read or written."""


class DeviceError(Error):
    """The device is missing, or lacks the memory or threads that the work needs."""


class CommError(Error):
    """Another rank has stalled, or MPI or NCCL has failed. The job cannot go on."""
