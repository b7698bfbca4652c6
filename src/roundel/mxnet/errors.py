"""Roundel's exceptions, made to be `MXNetError` too, which is what MXNet programs catch."""

import contextlib
from collections.abc import Iterator

from mxnet.base import MXNetError, register_error

from roundel import errors


class HorovodInternalError(errors.HorovodInternalError, MXNetError): ...


class MismatchError(errors.MismatchError, MXNetError): ...


class PeerLostError(errors.PeerLostError, MXNetError): ...


class ShutdownError(errors.ShutdownError, MXNetError): ...


class NotInitializedError(errors.NotInitializedError, MXNetError): ...


class InvalidArgumentError(errors.InvalidArgumentError, MXNetError): ...


class NoRowsError(errors.NoRowsError, MXNetError): ...


class UnregisteredSetError(errors.UnregisteredSetError, MXNetError): ...


class UnsupportedOpError(InvalidArgumentError, AssertionError):
    """A reduction that Horovod's MXNet interface refuses with an assertion."""


# MXNet's engine carries an error as text, and finds the class by the name that the text starts
# with. Registering makes that work for these.
_TWIN_OF: dict[type, type[Exception]] = {
    twin.__bases__[0]: register_error(twin)
    for twin in (
        HorovodInternalError,
        MismatchError,
        PeerLostError,
        ShutdownError,
        NotInitializedError,
        InvalidArgumentError,
        NoRowsError,
        UnregisteredSetError,
    )
}


@contextlib.contextmanager
def as_mxnet_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) not in _TWIN_OF:
            raise
        raise _TWIN_OF[type(error)](*error.args).with_traceback(error.__traceback__) from None
