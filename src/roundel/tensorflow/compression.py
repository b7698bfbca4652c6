"""Compression for TensorFlow's tensors."""

from typing import Any, ClassVar

import tensorflow as tf

from roundel.compression import Compressor, CoreCompressor, NoneCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _Narrowing(CoreCompressor):
    @classmethod
    def compress(cls, tensor: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tf.cast(tensor, cls.wire) if tensor.dtype.is_floating else tensor, tensor.dtype

    @classmethod
    def decompress(cls, tensor: tf.Tensor, ctx: Any) -> tf.Tensor:
        return tf.cast(tensor, ctx)


class FP16Compressor(_Narrowing):
    """Sends floating-point tensors as float16. Values beyond 65504 become infinite."""

    wire: ClassVar[str] = "float16"


class BF16Compressor(_Narrowing):
    """Sends floating-point tensors as bfloat16: float32's range, with 8 bits of precision."""

    wire: ClassVar[str] = "bfloat16"


class Compression:
    """What `compression=` takes."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
