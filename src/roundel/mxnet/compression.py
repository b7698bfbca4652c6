"""Compression for MXNet's arrays."""

from typing import Any, ClassVar

import numpy as np
from mxnet.ndarray import NDArray

from roundel.compression import Compressor, CoreCompressor, NoneCompressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class FP16Compressor(CoreCompressor):
    """Sends floating-point arrays as float16. Values beyond 65504 become infinite."""

    wire: ClassVar[str] = "float16"

    @classmethod
    def compress(cls, tensor: NDArray) -> tuple[NDArray, Any]:
        narrow = cls.wire if np.dtype(tensor.dtype).kind == "f" else tensor.dtype
        return tensor.astype(narrow, copy=False), tensor.dtype

    @classmethod
    def decompress(cls, tensor: NDArray, ctx: Any) -> NDArray:
        return tensor.astype(ctx, copy=False)


class Compression:
    """What `compression=` takes."""

    none = NoneCompressor
    fp16 = FP16Compressor
