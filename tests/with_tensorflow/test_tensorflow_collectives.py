"""Each collective and its gradient against NumPy, in each mode."""

import numpy as np
import pytest
import tensorflow as tf
from graph_modes import MODES, assert_same, evaluate, of_all, of_rank

import roundel.tensorflow as hvd

NUMBERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", tf.bfloat16.as_numpy_dtype, "float32", "float64", "complex64", "complex128"]


def reductions(mode):
    rank, size = hvd.rank(), hvd.size()
    for shape in [(), (0, 2), (3, 2), (70_001,)]:
        inputs = of_all(*shape)

        def reduce(x):
            scaled = hvd.allreduce(x, op=hvd.Sum, prescale_factor=0.5, postscale_factor=3.0)
            extremes = [hvd.allreduce(x, op=op) for op in (hvd.Min, hvd.Max, hvd.Product)]
            return hvd.allreduce(x), scaled, extremes, x

        extremes = [np.min(inputs, 0), np.max(inputs, 0), np.prod(inputs, 0)]
        expected = sum(inputs) / size, 1.5 * sum(inputs), extremes, inputs[rank]
        assert_same(evaluate(mode, reduce, inputs[rank]), expected)

    mine = [of_rank(rank, 5, dtype=dtype) for dtype in NUMBERS]
    sums = evaluate(mode, lambda *xs: hvd.grouped_allreduce(xs, op=hvd.Sum), *mine)
    assert [total.dtype for total in sums] == [array.dtype for array in mine]
    assert all((total == sum(of_all(5)).astype(total.dtype)).all() for total in sums)
    tenth = evaluate(mode, lambda x: hvd.allreduce(x, op=hvd.Max, prescale_factor=0.1), np.ones(1))
    assert tenth[0] == 0.1
    assert hvd.grouped_allreduce([]) == hvd.grouped_allgather([]) == []


def moves(mode):
    rank, size = hvd.rank(), hvd.size()
    ragged = [of_rank(r, r * 3000, 2) for r in range(size)]
    even = of_all(2 * size + 1, 3)
    splits = [[(sender + receiver) % 3 for receiver in range(size)] for sender in range(size)]

    def move(ragged, even, flags, splits):
        return (
            hvd.allgather(ragged),
            hvd.grouped_allgather([flags, ragged]),
            hvd.broadcast(even, size - 1),
            hvd.alltoall(even[:size]),
            hvd.alltoall(even, splits),
            hvd.reducescatter(even, op=hvd.Sum),
            hvd.grouped_reducescatter([even, even[:1]], postscale_factor=2.0),
        )

    blocks = [np.split(x, np.cumsum(s))[rank] for x, s in zip(even, splits, strict=True)]
    mean = sum(even) / size
    expected = (
        np.concatenate(ragged),
        [np.arange(size) == 1, np.concatenate(ragged)],
        even[-1],
        np.stack([x[rank] for x in even]),
        (np.concatenate(blocks), np.array([s[rank] for s in splits])),
        np.array_split(sum(even), size)[rank],
        [np.array_split(2 * x, size)[rank] for x in (mean, mean[:1])],
    )
    given = ragged[rank], even[rank], np.array([rank == 1]), np.int32(splits[rank])
    assert_same(evaluate(mode, move, *given), expected)


def gradients(mode):
    rank, size = hvd.rank(), hvd.size()
    rows = 2 * size + 1
    x, gs = of_rank(rank + 9, rows, 2), of_all(rows, 2)
    mean = sum(gs) / size

    def check(collective, incoming, expected, x=x):
        def gradient(x, incoming):
            with tf.GradientTape() as tape:
                tape.watch(x)
                result = collective(x)
            return tape.gradient(result, x, incoming)

        assert_same(evaluate(mode, gradient, x, incoming), expected)

    check(hvd.allreduce, gs[rank], mean)
    check(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2.0), gs[rank], 2 * sum(gs))
    check(lambda x: hvd.grouped_allreduce([x, tf.constant(1), x * x])[0], gs[rank], mean)
    check(lambda x: hvd.broadcast(x, 0), gs[rank], mean * (rank == 0))
    share = np.array_split(mean, size)[rank]
    check(hvd.allgather, gs[rank], share, x=share)
    check(lambda x: hvd.grouped_allgather([tf.range(rank), x])[1], gs[rank], share, x=share)
    returned = np.concatenate([g[2 * rank : 2 * rank + 2] for g in gs] + [np.zeros((1, 2))])
    check(lambda x: hvd.alltoall(x, [2] * size)[0], gs[rank][:-1], returned)
    check(hvd.reducescatter, share, mean)
    check(lambda x: hvd.grouped_reducescatter([x], op=hvd.Sum)[0], share, size * mean)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("check", [reductions, moves, gradients])
def test_equals_numpy(job, check, size):
    job(size).run(lambda: [check(mode) for mode in MODES])


def gradient_through_a_traced_function():
    square = tf.function(lambda x: hvd.allreduce(x * x, op=hvd.Sum))
    x = tf.Variable(hvd.rank() + 1.0)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = square(x)
        slope = inner.gradient(y, x)
    return float(slope), float(outer.gradient(slope, x))


def test_a_traced_function_can_be_differentiated_twice(job):
    assert job(2).run(gradient_through_a_traced_function) == [(4, 4), (8, 4)]


def sparse_and_compressed(mode):
    rank, size = hvd.rank(), hvd.size()

    class Doubling:
        compress = staticmethod(lambda tensor: (tensor * 2, 4))
        decompress = staticmethod(lambda tensor, ctx: tensor / ctx)

    class Rounding(hvd.Compression.fp16):
        """A subclass runs its own functions, instead of leaving the work to the core."""

    def reduce(x):
        tall = tf.IndexedSlices(x, tf.constant([rank, 7]), tf.constant([9, 3]))
        short = tf.IndexedSlices(x[:1], tf.constant([0], tf.int64), tf.constant([2, 3]))
        mixed = hvd.grouped_allreduce([tall, x, short], op=hvd.Sum)
        return [
            *map(tf.convert_to_tensor, [hvd.allreduce(tall), *mixed]),
            hvd.allreduce(x + 1e-4 + 1, op=hvd.Max, compression=hvd.Compression.fp16),
            hvd.allreduce(x + 1e-4 + 1, op=hvd.Max, compression=Rounding),
            hvd.allreduce(x, op=hvd.Sum, compression=Doubling),
        ]

    inputs = of_all(2, 3)
    tall = np.zeros((9, 3))
    for r, x in enumerate(inputs):
        tall[[r, 7]] += x
    total = sum(inputs)
    expected = [
        tall / size,
        tall,
        total,
        total * [[1], [0]],
        *[np.max(inputs, 0) + 1] * 2,
        total / 2,
    ]
    assert_same(evaluate(mode, reduce, inputs[rank]), expected)


def test_slices_and_compression(job):
    job(3).run(lambda: [sparse_and_compressed(mode) for mode in ("eager", "function", "session")])


def static_shapes():
    @tf.function(input_signature=[tf.TensorSpec([4, 3])])
    def shapes(x):
        assert hvd.allreduce(x).shape == hvd.broadcast(x, 0).shape == [4, 3]
        for collective in (hvd.allgather, hvd.alltoall, hvd.reducescatter):
            assert collective(x).shape.as_list() == [None, 3]
        assert hvd.size_op().shape == hvd.join().shape == []

    shapes.get_concrete_function()


def test_static_shapes_are_kept(job):
    job(1).run(static_shapes)


def within_a_set():
    rank = hvd.rank()
    outer = hvd.add_process_set([0, 2])
    try:
        number = outer.process_set_id
        assert int(hvd.size_op(number)) == 2
        assert int(hvd.process_set_included_op(number)) == (rank != 1)
        assert int(hvd.process_set_included_op(99)) == -3
        if rank == 1:
            with pytest.raises(tf.errors.InvalidArgumentError, match="not in the process set"):
                hvd.allreduce(1.0, process_set=outer)
            return

        def gather(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                gathered = hvd.allgather(x, process_set=outer)
            return gathered, tape.gradient(gathered, x, tf.constant([5.0, 7.0]))

        for mode in MODES:
            assert_same(
                evaluate(mode, gather, np.float32([rank])), [np.array([0, 2]), np.array([5 + rank])]
            )
        assert hvd.allgather_object(rank, process_set=outer) == [0, 2]
        assert hvd.broadcast_object_fn(2, process_set=outer)({"from": rank}) == {"from": 2}
    finally:
        hvd.remove_process_set(outer)


def test_process_sets(job):
    job(3).run(within_a_set)


def errors():
    rank = hvd.rank()
    for mode in MODES:
        with pytest.raises(
            tf.errors.FailedPreconditionError,
            match=r"HorovodAllreduce: allreduce 'loss'.*\(1,\) on rank 0; \(2,\) on rank 1",
        ):
            evaluate(mode, lambda x: hvd.allreduce(x, name="loss"), np.ones(rank + 1))
    refusals = {
        "root_rank is 2": lambda x: hvd.broadcast(x, 2),
        "must not be negative": lambda x: hvd.alltoall(x, [-1, 1]),
        "splits must be 1-d": lambda x: hvd.alltoall(x, [[1, 1]]),
        "cannot be divided equally": hvd.alltoall,
        "op must be": lambda x: hvd.allreduce(x, op=9),
        "type number 7 is not supported": lambda x: hvd.allgather(tf.as_string(x)),
        "has no rows": lambda x: hvd.reducescatter(tf.reshape(x[:1], tf.shape(x)[1:])),
    }
    for message, call in refusals.items():
        for mode in ("eager", "unknown shapes"):
            with pytest.raises(tf.errors.InvalidArgumentError, match=message):
                evaluate(mode, call, np.ones(3))
    with pytest.raises(ValueError, match="has no rows"):
        evaluate("function", hvd.allgather, np.ones(()))
    with pytest.raises(ValueError, match="is not registered"):
        hvd.allgather([1], process_set=hvd.ProcessSet([0]))
    with pytest.raises(TypeError, match="must hold integers"):
        hvd.alltoall([1, 2], [0.5, 1.5])
    with pytest.raises(NotImplementedError, match="sparse_as_dense"):
        hvd.allreduce(tf.IndexedSlices(tf.ones(1), tf.constant([0])), op=hvd.Max)
    assert float(hvd.allreduce(1.0, op=hvd.Sum)) == 2


def test_errors_have_horovods_classes_and_leave_the_job_usable(job):
    job(2).run(errors)
