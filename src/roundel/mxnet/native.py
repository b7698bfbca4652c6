"""The few things that MXNet offers only in its C API."""

import ctypes
import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any

from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray
from mxnet.ndarray._internal import NDArrayBase

_CPU = (ctypes.c_int32 * 2)(1, 0)  # mxnet::Context: a device type and its number.
# Such a task runs on one of MXNet's own threads. On Python's main thread, Ctrl-C could end it.
_CPU_PRIORITIZED = ctypes.c_int(3)

# dmlc::Error adds nothing to std::runtime_error, and the engine only copies the one it is given.
_CONSTRUCT_ERROR = "_ZNSt13runtime_errorC1EPKc"
_DESTROY_ERROR = "_ZNSt13runtime_errorD1Ev"
_ErrorStorage = ctypes.c_void_p * 8

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)

# NaiveEngine finishes each task before it returns. MXNet's optional Cython bindings keep the GIL
# while they wait for an array, and a `Hold` needs the GIL to end.
CAN_HOLD = (
    os.environ.get("MXNET_ENGINE_TYPE") != "NaiveEngine"
    and NDArrayBase.__module__ == "mxnet._ctypes.ndarray"
    and hasattr(_LIB, _CONSTRUCT_ERROR)
)


def settled_address(array: NDArray) -> int:
    """Where a CPU array's values lie in row-major order, once MXNet is done with them."""
    # Twice, because an operator that reads weights may itself queue a task that rearranges them
    # for oneDNN. Waiting to write also tells MXNet's caches that the values change.
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
    check_call(_LIB.MXNDArrayWaitToRead(array.handle))
    address = ctypes.c_void_p()
    # Unlike the export to DLPack, this undoes such a rearrangement.
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return address.value or 0


class _OnComplete(ctypes.Structure):
    """mxnet::engine::CallbackOnComplete"""

    _fields_ = (("call", _Callback), ("engine", ctypes.c_void_p), ("task", ctypes.c_void_p))


class Hold:
    """A task in MXNet's engine that writes some arrays and lasts until `release`.

    It occupies no thread. No two of the arrays may share memory, or the task waits for itself.
    """

    def __init__(self, arrays: Sequence[NDArray], priority: int) -> None:
        self._begun = threading.Event()
        self._on_complete = _OnComplete()
        number = next(_numbers)
        _not_begun[number] = self
        handles = (ctypes.c_void_p * len(arrays))(*(array.handle for array in arrays))
        task = (_begin, ctypes.c_void_p(number), None, _CPU)
        reads, writes = (None, 0), (handles, len(arrays))
        scheduling = (ctypes.byref(_CPU_PRIORITIZED), priority, b"Roundel", ctypes.c_bool(False))
        check_call(_LIB.MXEnginePushAsyncND(*task, *reads, *writes, *scheduling))

    def release(self, error: Exception | None) -> None:
        """With an error, MXNet raises that where the arrays, or results from them, are read."""
        self._begun.wait()
        done = self._on_complete
        if error is None:
            done.call(done.engine, done.task, None)
            return
        storage = _ErrorStorage()
        getattr(_LIB, _CONSTRUCT_ERROR)(storage, f"{type(error).__name__}: {error}".encode())
        done.call(done.engine, done.task, storage)
        getattr(_LIB, _DESTROY_ERROR)(storage)


_numbers = itertools.count(1)
_not_begun: dict[int, Hold] = {}


@_Callback
def _begin(run_context: Any, on_complete: int, number: int) -> None:
    hold = _not_begun.pop(number)
    # The original is on the engine's stack.
    hold._on_complete = _OnComplete.from_buffer_copy(_OnComplete.from_address(on_complete))
    hold._begun.set()
