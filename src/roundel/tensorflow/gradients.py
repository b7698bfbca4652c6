"""Tells TensorFlow how to differentiate the collectives."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel._core import ALLTOALL, BROADCAST
from roundel.collectives.gradients import Calculus, Call
from roundel.runtime.process_sets import ProcessSet, id_of
from roundel.tensorflow import nodes, registration


class TensorFlowCalculus(Calculus[tf.Tensor]):
    def __init__(self, ignore_name_scope: bool = False) -> None:
        self._ignore_name_scope = ignore_name_scope

    def send(self, call: Call, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return nodes.submit(call, tensors, self._ignore_name_scope)[0]

    def keep_on(self, rank: int, tensor: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.equal(nodes.query("rank"), rank), tensor, tf.zeros_like(tensor))

    def own_rows(self, process_set: ProcessSet, rows: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
        me = nodes.query("rank", id_of(process_set))
        start = tf.reduce_sum(rows[:me])
        return tensor[start : start + rows[me]]

    def pad(self, tensor: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(tensor)
        zeros = tf.zeros(tf.concat([[length - shape[0]], shape[1:]], 0), tensor.dtype)
        return tf.concat([tensor, zeros], 0)

    def scale(
        self, tensor: tf.Tensor, factor: float, times_size_of: ProcessSet | None
    ) -> tf.Tensor:
        if times_size_of is None:
            return tensor * factor
        return tensor * (factor * tf.cast(nodes.query("size", id_of(times_size_of)), tensor.dtype))


def _input_gradients(op: Any, *given: Any) -> list[tf.Tensor | None]:
    call = nodes.call_of(op)
    *results, rows = op.outputs
    wanted = [result.dtype.is_floating or result.dtype.is_complex for result in results]
    # All results take part, wanted or not, because `rows` has entries for each.
    grads = [
        tf.zeros_like(result) if grad is None else tf.convert_to_tensor(grad)
        for result, grad in zip(results, given, strict=False)
    ]
    if call.kind > BROADCAST:
        grads = [g if w else tf.cast(g, tf.float32) for g, w in zip(grads, wanted, strict=True)]
    length = tf.shape(op.inputs[0])[0] if call.kind == ALLTOALL else None
    calculus = TensorFlowCalculus(nodes.ignores_name_scope(op))
    gradients = calculus.input_gradients(call, rows, length, grads)
    kept = [gradient if w else None for gradient, w in zip(gradients, wanted, strict=True)]
    for gradient, tensor in zip(kept, op.inputs, strict=False):
        if gradient is not None and not tf.executing_eagerly():
            gradient.set_shape(tensor.shape)
    return kept + [None] * (len(op.inputs) - len(kept))


tf.RegisterGradient(registration.COLLECTIVE)(_input_gradients)
tf.no_gradient(registration.QUERY)
