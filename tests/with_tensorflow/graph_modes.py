"""Runs one function in each of the ways that TensorFlow has."""

import numpy as np
import tensorflow as tf

import roundel

MODES = ["eager", "function", "unknown shapes", "session"]


def evaluate(mode, function, *arrays):
    """`function` of the arrays as tensors, with its result converted to NumPy."""
    if mode == "session":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            inputs = [tf.compat.v1.placeholder(a.dtype, [None] * a.ndim) for a in arrays]
            return session.run(function(*inputs), dict(zip(inputs, arrays, strict=True)))
    if mode == "function":
        function = tf.function(function, autograph=False)
    elif mode == "unknown shapes":
        specs = [tf.TensorSpec(None, array.dtype) for array in arrays]
        function = tf.function(function, input_signature=specs, autograph=False)
    return tf.nest.map_structure(np.asarray, function(*map(tf.constant, arrays)))


def of_rank(rank, *shape, dtype="float32"):
    """Small whole numbers, so that sums are exact in any type."""
    return np.asarray(np.random.default_rng([rank, *shape]).integers(0, 9, shape)).astype(dtype)


def of_all(*shape, dtype="float32"):
    return [of_rank(rank, *shape, dtype=dtype) for rank in range(roundel.size())]


def assert_same(actual, expected):
    actual, expected = tf.nest.flatten(actual), tf.nest.flatten(expected)
    assert len(actual) == len(expected)
    for mine, theirs in zip(actual, expected, strict=True):
        assert np.shape(mine) == np.shape(theirs)
        np.testing.assert_allclose(mine, theirs, rtol=1e-6)
