"""Compression for JAX's arrays."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from roundel.compression import CoreCompressor, NoneCompressor


class _Narrowing(CoreCompressor):
    @classmethod
    def compress(cls, tensor: jax.Array) -> tuple[jax.Array, Any]:
        floating = jnp.issubdtype(tensor.dtype, jnp.floating)
        return tensor.astype(cls.wire) if floating else tensor, tensor.dtype

    @classmethod
    def decompress(cls, tensor: jax.Array, ctx: Any) -> jax.Array:
        return tensor.astype(ctx)


class Compression:
    """What `compression=` takes: floating-point arrays travel as this type."""

    none = NoneCompressor

    class fp16(_Narrowing):
        wire: ClassVar[str] = "float16"

    class bf16(_Narrowing):
        wire: ClassVar[str] = "bfloat16"
