"""The exceptions that Roundel raises. The core raises these same classes."""


class HorovodInternalError(RuntimeError):
    """A collective failed. Horovod's name, kept so that existing `except` clauses still match."""


class MismatchError(HorovodInternalError):
    """The ranks disagree about an operation. Nothing was written, and the job can go on."""


class PeerLostError(HorovodInternalError):
    """A rank died, froze or never arrived. No operation works until `shutdown` and `init`."""


class ShutdownError(HorovodInternalError):
    """A rank that the operation needs has shut down, or a stall reached its limit."""


class NotInitializedError(HorovodInternalError, ValueError):
    """`init` has not been called. Horovod raises either base class, depending on the call."""

    def __init__(
        self, message: str = "Horovod has not been initialized; call init() first."
    ) -> None:
        super().__init__(message)
