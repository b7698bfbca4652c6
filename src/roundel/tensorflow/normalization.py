"""Batch normalisation over the batches of all ranks."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.reduce_ops import Sum
from roundel.tensorflow import nodes, ops

_Base: Any = tf.keras.layers.BatchNormalization
_IS_KERAS_2 = hasattr(_Base, "_fused_batch_norm")


@tf.keras.utils.register_keras_serializable("roundel")
class SyncBatchNormalization(_Base):
    """Keras' `BatchNormalization` with statistics over all ranks, whose batch sizes may differ.

    In training, every rank must run it equally often, forward and backward.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization cannot be fused. Leave out `fused`.")
        super().__init__(**kwargs, **({"fused": False} if _IS_KERAS_2 else {}))

    if _IS_KERAS_2:

        def _moments(
            self, inputs: Any, reduction_axes: Any, keep_dims: bool, mask: Any = None
        ) -> Any:
            return _moments(inputs, reduction_axes, keep_dims, mask)

    else:

        def _moments(self, inputs: Any, mask: Any) -> Any:  # type: ignore[misc]
            return _moments(inputs, self._reduction_axes, False, mask)


def _moments(
    inputs: tf.Tensor, axes: Sequence[int], keep_dims: bool, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    values = tf.cast(inputs, tf.float64 if inputs.dtype == tf.float64 else tf.float32)
    if mask is None:
        weights = 1.0
        count = tf.reduce_prod(tf.gather(tf.shape(values, tf.int64), list(axes)))
    else:
        weights = tf.cast(mask, values.dtype)
        while weights.shape.rank < values.shape.rank:
            weights = weights[..., None]
        count = tf.reduce_sum(tf.broadcast_to(weights, tf.shape(values)), axes, keepdims=True)

    def total(terms: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(terms if mask is None else terms * weights, axes, keepdims=True)

    # Two rounds, because a variance taken from sums of squares loses its digits to a large mean.
    own = [total(values), tf.cast(count, values.dtype)]
    # Keras numbers its scopes as it builds layers, and one rank may have built more of them.
    with nodes.outside_name_scopes():
        sums, count = ops.grouped_allreduce(own, op=Sum, name="sync_batch_norm_mean")
    mean = tf.math.divide_no_nan(sums, count)
    squares = total(tf.math.squared_difference(values, tf.stop_gradient(mean)))
    with nodes.outside_name_scopes():
        squares = ops.allreduce(squares, op=Sum, name="sync_batch_norm_variance")
    moments = mean, tf.math.divide_no_nan(squares, count)
    mean, variance = (
        tf.cast(m if keep_dims else tf.squeeze(m, axes), inputs.dtype) for m in moments
    )
    return mean, variance
