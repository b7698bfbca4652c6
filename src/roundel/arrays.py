"""The collectives on NumPy arrays."""

from typing import Any, ClassVar

import numpy as np

from roundel import _core
from roundel.collectives import Collectives
from roundel.compression import CoreCompressor, NoneCompressor

Array = np.ndarray[Any, np.dtype[Any]]

_USER_DEFINED = 2  # `dtype.isbuiltin` of the types from ml_dtypes.


class _ArrayCollectives(Collectives[Array]):
    def export(self, tensor: Array, writable: bool = False) -> object:
        if type(tensor) is not np.ndarray:
            if writable and not isinstance(tensor, np.ndarray):
                raise TypeError(f"Working in place needs a NumPy array, not {type(tensor)}.")
            if hasattr(tensor, "mask"):
                raise TypeError("A masked array would lose its mask. Pass its filled() values.")
            tensor = np.asarray(tensor)
        if tensor.dtype.isbuiltin == _USER_DEFINED:
            # The buffer protocol has no format for bfloat16 and its kin.
            return tensor.view(f"u{tensor.itemsize}"), tensor.dtype.name
        return tensor

    def empty_like(self, tensor: Array) -> Array:
        return np.empty_like(tensor, subok=False)

    def adopt(self, output: _core.Output, like: Array) -> Array:
        return np.asarray(output).view(np.asarray(like).dtype).reshape(output.shape)

    def assign(self, target: Array, values: Array) -> None:
        target[...] = values

    def from_counts(self, counts: list[int]) -> Array:
        return np.array(counts, np.int32)


class _Narrowing(CoreCompressor):
    @classmethod
    def compress(cls, tensor: Array) -> tuple[Array, Any]:
        return tensor.astype(cls.wire) if tensor.dtype.kind == "f" else tensor, tensor.dtype

    @classmethod
    def decompress(cls, tensor: Array, ctx: Any) -> Array:
        return tensor.astype(ctx, copy=False)


class Compression:
    """What `compression=` takes: floating-point arrays travel as this type."""

    none = NoneCompressor

    class fp16(_Narrowing):
        wire: ClassVar[str] = "float16"

    class bf16(_Narrowing):
        wire: ClassVar[str] = "bfloat16"


_collectives = _ArrayCollectives()

allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = _collectives.allreduce_async
allreduce_async_ = _collectives.allreduce_async_
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = _collectives.broadcast_async
broadcast_async_ = _collectives.broadcast_async_
allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async
