"""Collectives under `jit_compile=True`. Before TensorFlow 2.21, each program must be refused."""

import numpy as np
import pytest
import tensorflow as tf
from graph_modes import assert_same, of_all, of_rank

import roundel.tensorflow as hvd
from roundel.tensorflow import xla

IS_RECENT = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 21)


def compiled(function, *specs):
    return tf.function(function, specs or None, autograph=False, jit_compile=True)


def mine(*shape, dtype="float32"):
    return tf.constant(of_rank(hvd.rank(), *shape, dtype=dtype))


def gradient_of(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(function(x) ** 2) / 2
    return tape.gradient(loss, x)


def values():
    def several(x, counts):
        group = [x, x, counts, tf.zeros([0]), tf.reshape(x, [-1])[0]]
        return (
            hvd.allreduce(x),
            hvd.grouped_allreduce(group, op=hvd.Sum, prescale_factor=2, name='a "naïve" name'),
            hvd.allreduce(1 + 2.0**-9, compression=hvd.Compression.bf16),
            hvd.broadcast(x, 1),
        )

    every = of_all(3, 5000)
    twice = 2 * sum(every)
    group = [twice, twice, 2 * sum(of_all(2)), np.zeros(0), twice[0, 0]]
    x, counts = mine(3, 5000), mine(2, dtype="int64")
    for shape in ([3, 5000], [None, 5000], None):
        function = compiled(several, tf.TensorSpec(shape), tf.TensorSpec([2], tf.int64))
        assert_same(function(x, counts), (twice / 4, group, 1, every[1]))
    assert_same(x, every[hvd.rank()])

    variables = [tf.Variable(x), tf.Variable(counts)]

    @compiled
    def start_equal():
        hvd.broadcast_variables(variables, 1)

    start_equal()
    assert_same(variables, [every[1], of_all(2)[1]])


def gradients():
    def in_a_branch(x):
        return tf.cond(x[0] >= 0, lambda: hvd.allreduce(x), lambda: x)

    def in_a_loop(x):
        return tf.while_loop(
            lambda _: True, lambda y: [hvd.allreduce(y)], [x], maximum_iterations=2
        )[0]

    def in_a_group(x):
        return hvd.grouped_allreduce([tf.range(2), x, x * 2])[1]

    x, average = mine(4), sum(of_all(4)) / 2
    for function in (hvd.allreduce, in_a_branch, in_a_loop, in_a_group):
        assert_same(compiled(lambda x, f=function: gradient_of(f, x))(x), average)
    assert_same(gradient_of(compiled(hvd.allreduce), x), average)
    from_root = compiled(lambda x: gradient_of(lambda y: hvd.broadcast(y, 1), x))
    assert_same(from_root(x), of_all(4)[1] * hvd.rank())


def training():
    batches = np.random.default_rng(0).normal(size=(5, 8, 4)).astype(np.float32)

    def train(wrap, transform, rows):
        random = np.random.default_rng(1)
        weights = [tf.Variable(random.normal(size=(4, 4)), dtype=tf.float32) for _ in range(3)]
        unused = tf.Variable(1.0)

        def step(x):
            with wrap(tf.GradientTape()) as tape:
                loss = tf.reduce_mean((tf.tanh(x @ weights[0]) @ weights[1] - x @ weights[2]) ** 2)
            *gradients, missing = tape.gradient(loss, [*weights, unused])
            assert missing is None
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.assign_sub(0.1 * gradient)

        step = transform(step)
        for batch in batches:
            step(tf.constant(batch[rows]))
        return np.stack(weights)

    rows = slice(hvd.rank(), None, 2)
    shared = train(lambda tape: hvd.DistributedGradientTape(tape, groups=3), compiled, rows)
    assert len(set(hvd.allgather_object(shared.tobytes()))) == 1
    alone = train(lambda tape: tape, lambda step: step, slice(None))
    np.testing.assert_allclose(shared, alone, atol=1e-5)


def order():
    """Unnamed and of one shape, with pauses that differ between the ranks."""
    nested = compiled(hvd.allreduce)
    ways = [
        hvd.allreduce,
        nested,
        lambda m: tf.cond(m[0, 0] >= 0, lambda: hvd.allreduce(m), lambda: -m),
    ] * 3

    def delayed(m, pause):
        return tf.cond(pause, lambda: m @ tf.eye(256), lambda: m)

    @compiled
    def program(inputs, pauses):
        return [way(delayed(inputs[i], pauses[i])) for i, way in enumerate(ways)]

    inputs = [tf.fill([256, 256], float(i)) for i in range(len(ways))]
    random = np.random.default_rng(hvd.rank())
    for _ in range(20):
        results = program(inputs, random.random(len(ways)) < 0.5)
        assert [float(result[0, 0]) for result in results] == list(range(len(ways)))


def mistakes():
    with pytest.raises(tf.errors.FailedPreconditionError, match="disagree on the shape"):
        compiled(hvd.allreduce)(tf.ones(hvd.rank() + 1))
    assert compiled(hvd.allreduce)(tf.constant(float(hvd.rank()))) == 0.5
    for collective in (hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda _: hvd.join()):
        with pytest.raises(ValueError, match=r"Only allreduce.*jit_compile=False"):
            compiled(collective)(tf.ones(2))
    with pytest.raises(TypeError, match="cannot take string"):
        compiled(lambda: hvd.broadcast("text", 0))()
    with tf.Graph().as_default(), pytest.raises(ValueError, match="v1 graph"):
        compiled(hvd.allreduce)(tf.ones(2))


def beside_jax():
    first = compiled(hvd.allreduce)(mine(3))
    import jax  # The environment of the old TensorFlow has none, and does not get this far.

    import roundel.jax

    second = jax.jit(roundel.jax.allreduce)(np.asarray(mine(4)))
    third = compiled(hvd.allreduce)(mine(5))
    assert_same([first, second, third], [sum(of_all(n)) / 2 for n in (3, 4, 5)])


def run_or_be_refused(program):
    assert xla.is_available() == IS_RECENT
    if IS_RECENT:
        return program()
    with pytest.raises(ValueError, match=r"needs TensorFlow 2\.21.*jit_compile=False"):
        program()


@pytest.mark.parametrize("program", [values, gradients, training, order, mistakes, beside_jax])
def test_works_or_says_what_to_change(job, program):
    job(2).run(run_or_be_refused, program)
