"""Collectives under `jit_compile=True`."""

from collections.abc import Sequence

import tensorflow as tf

from roundel.collectives.gradients import Call


def submit(call: Call, tensors: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
    raise ValueError("This collective cannot be compiled by XLA. Pass jit_compile=False.")
