"""Converts MXNet's arrays, of `mx.nd` and of `mx.np`, for the core."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from roundel._core import Output
from roundel.collectives import Collectives
from roundel.mxnet import native
from roundel.mxnet.errors import InvalidArgumentError


def _shape_rules_of(array: NDArray) -> Any:
    """Outside NumPy's rules, MXNet takes an empty or 0-d shape to mean an unknown one."""
    return mx.np_shape(True) if isinstance(array, mx.np.ndarray) else contextlib.nullcontext()


def _shape_of(array: NDArray) -> tuple[int, ...]:
    with _shape_rules_of(array):
        return tuple(array.shape)


def _allocate(like: NDArray, shape: Sequence[int], context: mx.Context) -> NDArray:
    empty = mx.np.empty if isinstance(like, mx.np.ndarray) else mx.nd.empty
    with _shape_rules_of(like):
        return empty(tuple(shape), ctx=context, dtype=like.dtype)


def _memory_of(array: NDArray) -> np.ndarray[Any, Any]:
    """A CPU array's elements as unsigned integers. Valid until MXNet next uses the array."""
    shape, raw = _shape_of(array), np.dtype(f"u{np.dtype(array.dtype).itemsize}")
    if 0 in shape:
        return np.empty(shape, raw)
    memory = ctypes.c_byte * (array.size * raw.itemsize)
    return np.frombuffer(memory.from_address(native.settled_address(array)), raw).reshape(shape)


def copy_into(target: NDArray, values: NDArray) -> None:
    """Queued on MXNet's engine, and hidden from autograd."""
    if 0 not in _shape_of(values):
        with mx.autograd.pause(), _shape_rules_of(values):
            values.copyto(target)


def on_context(array: NDArray, context: mx.Context) -> NDArray:
    return array if array.context == context else _copy(array, context)


def host_copy(array: object) -> NDArray:
    """A copy in CPU memory that nothing else refers to."""
    return _copy(_checked(array), mx.cpu())


def host_blank(array: object) -> NDArray:
    """The same without the values, so it need not wait for them."""
    like = _checked(array)
    return _allocate(like, _shape_of(like), mx.cpu())


def _copy(array: NDArray, context: mx.Context) -> NDArray:
    copy = _allocate(array, _shape_of(array), context)
    copy_into(copy, array)
    return copy


def _checked(array: Any) -> NDArray:
    if not isinstance(array, NDArray):
        raise TypeError(f"Expected an array of mx.nd or mx.np, not {type(array)}.")
    if isinstance(array, mx.nd.sparse.BaseSparseNDArray):
        raise InvalidArgumentError(
            f"Expected a dense array, not one stored as {array.stype}. Call tostype('default')."
        )
    return array


class _NDArrayCollectives(Collectives[NDArray]):
    """MXNet's engine knows nothing of these. Use the asynchronous ones only through `pending`."""

    def resolve(self, tensor: Any, writable: bool) -> NDArray:
        # A mere reader takes a copy: on the original it would have to wait for all other readers,
        # one of which may be waiting for a collective.
        if writable and _checked(tensor).context.device_type == "cpu":
            return tensor
        return host_copy(tensor)

    def export(self, tensor: NDArray) -> tuple[object, str]:
        dtype = np.dtype(tensor.dtype)
        # MXNet's bfloat16 is a record with one field of that name.
        return _memory_of(tensor), dtype.names[0] if dtype.names else dtype.name

    def assign(self, target: NDArray, values: NDArray) -> None:
        copy_into(target, values)

    def empty_like(self, tensor: NDArray) -> NDArray:
        return host_blank(tensor)

    def adopt(self, output: Output, like: NDArray) -> NDArray:
        result = _allocate(like, output.shape, mx.cpu())
        memory = _memory_of(result)
        memory[...] = np.frombuffer(memoryview(output), memory.dtype).reshape(memory.shape)
        return result

    def from_counts(self, counts: list[int]) -> NDArray:
        return mx.nd.array(counts, mx.cpu(), np.int32)


collectives = _NDArrayCollectives()
