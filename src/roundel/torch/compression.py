"""Compression for PyTorch tensors."""

from typing import Any, ClassVar

import torch

from roundel.compression import Compressor, CoreCompressor, NoneCompressor, wire_of

__all__ = [
    "BF16Compressor",
    "Compression",
    "Compressor",
    "FP16Compressor",
    "NoneCompressor",
    "wire_of",
]


class _Narrowing(CoreCompressor):
    @classmethod
    def compress(cls, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        narrow = getattr(torch, cls.wire) if tensor.is_floating_point() else tensor.dtype
        return tensor.to(narrow), tensor.dtype

    @classmethod
    def decompress(cls, tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor.to(ctx)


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
