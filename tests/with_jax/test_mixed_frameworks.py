"""One job whose ranks use different frameworks."""

import numpy as np

import roundel


def sum_in_own_framework():
    x = np.arange(4, dtype=np.float32) * 10 ** roundel.rank()
    if roundel.rank() == 0:
        import torch

        import roundel.torch as hvd

        x, compiled = torch.from_numpy(x), lambda function: function
    elif roundel.rank() == 1:
        import tensorflow as tf

        import roundel.tensorflow as hvd

        x, compiled = tf.constant(x), tf.function(autograph=False)
    else:
        import jax

        import roundel.jax as hvd

        x, compiled = jax.numpy.asarray(x), jax.jit

    def total(x):
        return hvd.allreduce(x, name="total", op=hvd.Sum)

    results = [total(x), compiled(total)(x)]
    assert all(isinstance(result, type(x)) for result in results)
    return [np.asarray(result).tolist() for result in results]


def test_pytorch_tensorflow_and_jax_sum_one_tensor(job):
    assert job(3).run(sum_in_own_framework) == [[[0, 111, 222, 333]] * 2] * 3
