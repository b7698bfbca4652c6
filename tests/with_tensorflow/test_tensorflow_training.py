"""Several ranks reach the weights that one process reaches on the combined batch."""

import time
import types

import numpy as np
import pytest
import tensorflow as tf

import horovod.tensorflow as hvd
import roundel
from roundel.tensorflow import nodes

v1 = tf.compat.v1
STEPS, BATCH, WORDS = 4, 6, 7


class Model:
    """With a sparse gradient, dense ones and none."""

    def __init__(self, seed=0):
        random = np.random.default_rng(seed)
        shapes = {"table": (WORDS, 3), "kernel": (3, 2), "bias": (2,), "unused": (2,)}
        self.weights = [
            v1.Variable(random.normal(size=shape), name=name) for name, shape in shapes.items()
        ]

    def loss(self, words):
        table, kernel, bias, _ = self.weights
        return tf.reduce_mean((tf.tanh(tf.gather(table, words)) @ kernel + bias - 1) ** 2)


def batch(step, shared=True):
    words = np.random.default_rng(step).integers(0, WORDS, BATCH)
    return words[hvd.rank() :: hvd.size()] if shared else words


def assert_agrees(weights, expected, tolerance=1e-12):
    for mine, theirs in zip(weights, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance)
    assert len(set(hvd.allgather_object(b"".join(w.tobytes() for w in weights)))) == 1


def train_with_tape(wrap, shared, compile=lambda step: step, rate=0.1):
    model = Model(hvd.rank() if shared else 0)
    if shared:
        hvd.broadcast_variables(model.weights, 0)

    @compile
    def step(words):
        with tf.GradientTape() as tape:
            loss = model.loss(words)
        gradients = wrap(tape, model).gradient(loss, model.weights)
        assert gradients[-1] is None
        for weight, gradient in zip(model.weights[:-1], gradients, strict=False):
            weight.assign_sub(rate * tf.convert_to_tensor(gradient))

    for number in range(STEPS):
        step(tf.constant(batch(number, shared)))
    return [weight.numpy() for weight in model.weights]


def tapes():
    expected = train_with_tape(lambda tape, _: tape, shared=False)
    for options in [
        lambda _: {},
        lambda _: {"sparse_as_dense": True, "gradient_predivide_factor": 4.0, "groups": 2},
        lambda model: {"groups": [model.weights[2:], []], "device_dense": "/cpu:0"},
        lambda _: {"op": hvd.Sum},
        lambda _: {"compression": hvd.Compression.fp16},
    ]:

        def wrap(tape, model, options=options):
            return hvd.DistributedGradientTape(tape, **options(model))

        chosen = options(Model())
        rate = 0.1 / hvd.size() if "op" in chosen else 0.1
        for compile in (lambda step: step, tf.function):
            weights = train_with_tape(wrap, True, compile, rate)
            assert_agrees(weights, expected, 1e-3 if "compression" in chosen else 1e-12)


@pytest.mark.parametrize("size", [2, 3])
def test_the_tape(job, size):
    job(size).run(tapes)


def tape_interface():
    rank = hvd.rank()
    shared, local = tf.Variable(1.0), [tf.Variable(1.0) for _ in range(rank + 1)]
    with hvd.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
        loss = (rank + 1) * (shared + sum(local))
    assert isinstance(tape, tf.GradientTape)
    assert float(tape.gradient(loss, shared)) == 1.5
    assert float(tape.jacobian(loss, shared, experimental_use_pfor=False)) == rank + 1
    assert float(hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, shared)) == 3
    nested = {"a": shared, "b": [tf.Variable(0.0)]}
    found = tape.gradient(loss, nested, unconnected_gradients="zero")
    assert tf.nest.map_structure(float, found) == {"a": 1.5, "b": [0]}

    # As Merlin's distributed embeddings do it.
    for variable in local:
        tape.register_local_source(variable)
    tape.raw_gradient = tape.gradient
    tape.gradient = types.MethodType(
        lambda self, *args, **kwargs: self.raw_gradient(*args, use_generic_names=True), tape
    )
    own, common = tape.get_local_and_global_gradients(loss, [*local, shared])
    assert [float(gradient) for _, gradient in own] == [(rank + 1) / 2] * len(local)
    assert [(variable is shared, float(gradient)) for variable, gradient in common] == [(True, 1.5)]

    layers = [tf.keras.layers.Dense(1, use_bias=False) for _ in range(2)]

    @tf.function
    def partly(x):
        with tf.name_scope(f"rank{rank}"):
            with tf.GradientTape() as tape:
                loss = layers[0](x) + layers[1](x)
            tape = hvd.PartialDistributedGradientTape(
                tape, local_layers=layers[0], scale_local_gradients=False
            )
            return tape.gradient(loss, [each.kernel for each in layers], use_generic_names=True)

    assert np.ravel(partly(tf.fill((1, 1), rank + 1.0))).tolist() == [rank + 1, 1.5]

    pair = [tf.Variable(1.0), tf.Variable(1.0)]
    with tf.GradientTape() as tape:
        loss = pair[rank] * 2
    with pytest.raises(tf.errors.FailedPreconditionError, match="disagree on the shape"):
        hvd.DistributedGradientTape(tape).gradient(loss, pair)

    for bad in [{"groups": 0}, {"groups": [[1]]}, {"op": hvd.Sum, "gradient_predivide_factor": 2}]:
        with pytest.raises(ValueError, match=r"groups must|only with op=Average"):
            hvd.DistributedGradientTape(tape, **bad)
    with pytest.raises(ValueError, match="local_layers must"):
        hvd.PartialDistributedGradientTape(tape, local_layers=[1])
    with pytest.warns(DeprecationWarning, match="num_groups"):
        hvd.DistributedGradientTape(tape, num_groups=2)


def test_the_tapes_interface(job):
    job(2).run(tape_interface)


def different_tables():
    tables = [tf.Variable([1.0, 2.0]) for _ in range(2)]
    with tf.GradientTape() as tape:
        loss = tf.gather(tables[hvd.rank()], [0])
    with pytest.raises(tf.errors.FailedPreconditionError, match="disagree on the shape"):
        hvd.DistributedGradientTape(tape).gradient(loss, tables)


def test_the_sparse_gradients_of_different_variables_do_not_pair(job):
    job(2).run(different_tables)


def two_tapes():
    weights = [tf.Variable(1.0), tf.Variable(1.0)]

    def gradient(number, factor):
        with tf.name_scope(f"player{number}_of_rank{hvd.rank()}"):
            with tf.GradientTape() as tape:
                loss = weights[number] * factor
            tape = hvd.DistributedGradientTape(tape)
            return tape.gradient(loss, weights[number], use_generic_names=True)

    @tf.function
    def step(factors):
        return [gradient(number, factors[number]) for number in range(2)]

    for _ in range(10):
        assert list(map(float, step(tf.constant([1.0, 10.0])))) == [1, 10]


def test_two_tapes_with_generic_names_stay_apart(job):
    job(2).run(two_tapes)


def end_of_data():
    table, unused = tf.Variable([1.0, 2.0]), tf.Variable(1.0)

    def no_batch():
        time.sleep(0.05)
        raise StopIteration

    def step(unconnected):
        words = tf.numpy_function(no_batch, [], tf.int32)
        with tf.GradientTape() as tape:
            loss = tf.gather(table, words)
        tape = hvd.DistributedGradientTape(tape, groups=2)
        return tape.gradient(loss, [table, unused], unconnected_gradients=unconnected)

    for unconnected in ("none", "zero"):
        if hvd.rank() == 0:  # A node that started here would wait for ever.
            with pytest.raises(tf.errors.OutOfRangeError):
                tf.function(step, autograph=False)(unconnected)
        hvd.allreduce(1.0)


def test_a_step_that_gets_no_batch_starts_no_reduction(job):
    job(2).run(end_of_data)


def train_in_session(minimize, batches, shared):
    with tf.Graph().as_default():
        model, words = Model(hvd.rank() if shared else 0), v1.placeholder(tf.int64, [None])
        step = v1.train.get_or_create_global_step()
        train = minimize(model.loss(words), model.weights, step)
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            if shared:
                session.run(hvd.broadcast_global_variables(0))
            for fed in batches:
                session.run(train, {words: fed})
            assert session.run(step) == len(batches)
            return session.run(model.weights)


def v1_optimizers():
    def adam(**options):
        optimizer = v1.train.AdamOptimizer(0.1)
        return hvd.DistributedOptimizer(optimizer, **options) if options else optimizer

    def minimizing(**options):
        return lambda loss, weights, step: adam(**options).minimize(loss, step, weights)

    def clipping(**options):
        def minimize(loss, weights, step):
            optimizer = adam(**options)
            gradients = [g for g, _ in optimizer.compute_gradients(loss, weights)]
            dense = [g if g is None else tf.convert_to_tensor(g) for g in gradients]
            clipped, _ = tf.clip_by_global_norm(dense, 0.1)
            return optimizer.apply_gradients(zip(clipped, weights, strict=True), step)

        return minimize

    def applying(loss, weights, step):
        pairs = zip(tf.gradients(loss, weights), weights, strict=True)
        return adam(op=hvd.Average).apply_gradients(pairs, step)

    whole = [batch(number, shared=False) for number in range(STEPS)]
    mine = [batch(number) for number in range(STEPS)]
    expected = train_in_session(minimizing(), whole, shared=False)
    assert_agrees(train_in_session(minimizing(op=hvd.Average), mine, True), expected, 1e-9)
    assert_agrees(train_in_session(applying, mine, True), expected, 1e-9)
    expected = train_in_session(clipping(), whole, shared=False)
    assert_agrees(train_in_session(clipping(op=hvd.Average), mine, True), expected, 1e-9)

    doubled = [np.concatenate(whole[:2]), np.concatenate(whole[2:])]
    twice = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    for way in (minimizing, clipping):
        weights = train_in_session(way(**twice, sparse_as_dense=True), [*mine, mine[0]], True)
        assert_agrees(weights, train_in_session(way(), doubled, shared=False), 1e-5)
    with pytest.raises(ValueError, match="sparse_as_dense=True"):
        train_in_session(minimizing(**twice), [], True)


@pytest.mark.parametrize("size", [2, 3])
def test_the_v1_optimizer(job, size):
    job(size).run(v1_optimizers)


def descent(**options):
    return hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), **options)


def gradients_from_elsewhere():
    slope = hvd.rank() + 1.0
    with tf.Graph().as_default() as graph, v1.Session() as session:
        a, b = v1.Variable(0.0), v1.Variable(0.0)
        optimizer = descent()
        scaling = v1.mixed_precision.MixedPrecisionLossScaleOptimizer(optimizer, "dynamic")
        steps = [scaling.minimize(a * slope, var_list=[a])]
        assert [op.type for op in graph.get_operations()].count("RoundelCollective") == 1
        assert "RoundelCollective" not in str(graph.as_graph_def().library)
        for weight in (a, b):
            steps.append(
                optimizer.apply_gradients([(*tf.gradients(weight * slope, weight), weight)])
            )
        session.run(v1.global_variables_initializer())
        for step in steps:
            session.run(step)
        assert session.run([a, b]) == [-3, -1.5]

    weight, optimizer = tf.Variable(0.0), descent(op=hvd.Sum)
    optimizer.minimize(lambda: weight * slope, var_list=[weight])
    optimizer.apply_gradients([(tf.constant(slope), weight)])
    [(gradient, _)] = optimizer.compute_gradients(lambda: weight * slope, [weight])
    optimizer.apply_gradients([(gradient * 2, weight)])
    assert float(weight) == -12


def test_the_v1_optimizer_reduces_what_it_has_not_computed(job):
    job(2).run(gradients_from_elsewhere)


def two_players():
    for op, expected in [(hvd.Sum, -4), (hvd.Adasum, -2)]:
        with tf.Graph().as_default(), v1.Session() as session:
            weights = [v1.Variable([0.0, 0.0]) for _ in range(2)]
            optimizer = descent(op=op, backward_passes_per_step=2)
            slope = np.float32([1, 1] if op == hvd.Sum else np.eye(2)[hvd.rank()])
            pairs = [optimizer.compute_gradients(w * slope, [w]) for w in weights]
            steps = [optimizer.apply_gradients(each) for each in pairs]
            session.run(v1.global_variables_initializer())
            for step in steps * 2:
                session.run(step)
            assert np.ravel(session.run(weights)).tolist() == [expected] * 4


def test_one_v1_optimizer_counts_passes_for_each_list_of_variables(job):
    job(2).run(two_players)


def checkpoint(folder):
    def fresh():
        weight, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(v1.train.AdamOptimizer(0.1))

        def step():
            optimizer.minimize(lambda: (weight - hvd.rank()) ** 2, var_list=[weight])
            return float(weight)

        return tf.train.Checkpoint(weight=weight, optimizer=optimizer), step

    state, step = fresh()
    step()
    path = state.write(f"{folder}/{hvd.rank()}")
    expected = step()
    state, step = fresh()
    status = state.read(path)
    assert step() == expected
    status.assert_consumed()


def test_a_checkpoint_holds_the_v1_optimizers_state(job, tmp_path):
    job(2).run(checkpoint, tmp_path)


def v1_adasum():
    slope = np.float32([1, hvd.rank()])
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.Variable([5.0, 5.0])
        plain = v1.train.GradientDescentOptimizer(1.0)
        optimizer = hvd.DistributedOptimizer(plain, op=hvd.Adasum, backward_passes_per_step=2)
        train = optimizer.minimize(tf.reduce_sum(weight * slope))
        session.run(v1.global_variables_initializer())
        for _ in range(4):
            session.run(train)
        expected = 5 - 2 * roundel.allreduce(2 * slope, op=hvd.Adasum)
        assert_agrees([session.run(weight)], [expected], 1e-6)


def test_the_v1_adasum_optimizer_combines_weight_changes(job):
    job(2).run(v1_adasum)


def tape_and_optimizer():
    submit, count = nodes.submit, []
    nodes.submit = lambda *args: count.append(1) or submit(*args)
    try:
        results = []
        for edit in (lambda gradient: gradient, lambda gradient: gradient * 1):
            weight = tf.Variable(0.0)
            optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), op=hvd.Sum)
            with tf.GradientTape() as tape:
                loss = weight * (hvd.rank() + 1)
            gradient = hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, weight)
            optimizer.apply_gradients([(edit(gradient), weight)])
            results.append((float(weight), len(count)))
        optimizer.apply_gradients([(tf.constant(hvd.rank() + 1.0), weight)])
        assert float(weight) == -6  # A gradient of no tape's is summed as usual.
        return results
    finally:
        nodes.submit = submit


def test_what_the_tape_has_summed_is_not_summed_again(job):
    assert job(2).run(tape_and_optimizer) == [[(-3, 1), (-3, 3)]] * 2


def persistent_tape_and_optimizer():
    weight, optimizer = tf.Variable(0.0), descent(op=hvd.Sum)
    with tf.GradientTape(persistent=True) as tape:
        loss = weight * (hvd.rank() + 1)
    tape = hvd.DistributedGradientTape(tape, op=hvd.Sum)
    for gradient in reversed([tape.gradient(loss, weight) for _ in range(2)]):
        optimizer.apply_gradients([(gradient, weight)])
    assert float(weight) == -6


def test_a_tapes_several_gradients_are_each_summed_once(job):
    job(2).run(persistent_tape_and_optimizer)


def batch_normalization():
    rank, size = hvd.rank(), hvd.size()
    random = np.random.default_rng(0)
    inputs, weights = random.normal(size=(2, size * (size + 1) // 2, 2, 3)).astype("float32")
    own = slice(rank * (rank + 1) // 2, (rank + 1) * (rank + 2) // 2)

    def outcome(layer, x, weights):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
            loss = tf.reduce_sum(y * weights)
        return y, tape.gradient(loss, [x, *layer.trainable_weights])

    plain = tf.keras.layers.BatchNormalization(momentum=0.5)
    y, (x_grad, *grads) = outcome(plain, tf.constant(inputs + 100), weights)
    for compile in (lambda function: function, tf.function):
        layer = hvd.SyncBatchNormalization(momentum=0.5, name=f"built_on_{rank}")
        layer.build(inputs.shape)
        mine, (my_x_grad, *my_grads) = compile(outcome)(
            layer, tf.constant(inputs[own] + 100), weights[own]
        )
        found = [
            mine,
            my_x_grad,
            *hvd.grouped_allreduce(my_grads, op=hvd.Sum),
            *layer.get_weights(),
        ]
        for a, b in zip(found, [y[own], x_grad[own], *grads, *plain.get_weights()], strict=True):
            np.testing.assert_allclose(a, b, atol=2e-3, rtol=1e-5)
    assert hvd.SyncBatchNormalization().name != hvd.SyncBatchNormalization().name
    assert type(layer).from_config(layer.get_config()).momentum == 0.5
    with pytest.raises(ValueError, match="cannot be fused"):
        hvd.SyncBatchNormalization(fused=True)


@pytest.mark.parametrize("size", [2, 3])
def test_batch_normalization_weighs_unequal_batches(job, size):
    job(size).run(batch_normalization)


def estimator(folder):
    def train(shared):
        def model_fn(features, mode):
            model = Model(hvd.rank() if shared else 0)
            loss, optimizer = model.loss(features), v1.train.MomentumOptimizer(0.1, 0.9)
            if shared:
                optimizer = hvd.DistributedOptimizer(optimizer)
            train_op = optimizer.minimize(loss, v1.train.get_global_step())
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

        batches = np.stack([batch(number, shared) for number in range(STEPS)])
        trained = tf.estimator.Estimator(model_fn, f"{folder}/{hvd.rank()}-{shared}").train(
            lambda: tf.data.Dataset.from_tensor_slices(batches),
            hooks=[hvd.BroadcastGlobalVariablesHook(0)] if shared else [],
        )
        return [trained.get_variable_value(name) for name in ("table", "kernel", "bias")]

    assert_agrees(train(True), train(False), 1e-9)


if hasattr(tf, "estimator"):  # Up to TensorFlow 2.15, in whose environment this suite runs too.

    @pytest.mark.parametrize("size", [2, 3])
    def test_an_estimator(job, size, tmp_path):
        job(size).run(estimator, tmp_path)
