"""Hand-written loops reduce exactly once, whichever methods they call."""

import numpy as np
import pytest
from keras_data import STEPS, combined, data, own
from keras_flavours import FLAVOURS, KERAS_2, ON_TENSORFLOW, each_flavour, with_legacy
from keras_ranks import hvd, hvd_tf, is_keras_2, keras, read, tf
from keras_steps import Doubling, gradients_of, recorded, with_apply_gradients
from regression import alone, assert_like_one_process, compiled, fit, network, optimizer

import roundel


def with_distributed_tape(model, wrapped, batch, options):
    tape, loss = recorded(model, *batch)
    gradients = hvd_tf.DistributedGradientTape(tape, **options).gradient(
        loss, model.trainable_variables
    )
    wrapped.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


def with_scaled_distributed_tape(model, wrapped, batch, options):
    scale = wrapped.get_scaled_loss if is_keras_2() else wrapped.scale_loss
    tape, loss = recorded(model, *batch, scale)
    gradients = hvd_tf.DistributedGradientTape(tape, **options).gradient(
        loss, model.trainable_variables
    )
    if is_keras_2():
        gradients = wrapped.get_unscaled_gradients(gradients)
    wrapped.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


def with_minimize(model, wrapped, batch, options):
    tape, loss = recorded(model, *batch)
    wrapped.minimize(loss, model.trainable_variables, tape=tape)


def with_minimize_on_distributed_tape(model, wrapped, batch, options):
    tape, loss = recorded(model, *batch)
    tape = hvd_tf.DistributedGradientTape(tape, **options)
    wrapped.minimize(loss, model.trainable_variables, tape=tape)


def with_compute_gradients_and_clipping(model, wrapped, batch, options):
    tape, loss = recorded(model, *batch)
    pairs = wrapped.compute_gradients(loss, model.trainable_variables, tape=tape)
    wrapped.apply_gradients([(tf.clip_by_norm(g, 0.5), variable) for g, variable in pairs])


def loop(step, legacy=False, passes=1, traced=False, scaled=False, settings=None):
    """With op=Sum, a second reduction would show in the weights."""
    counter = Doubling()
    options = {"op": roundel.Sum, "compression": counter}
    model, plain = network(), optimizer(legacy=legacy, learning_rate=0.02)
    wrapped = hvd.DistributedOptimizer(plain, backward_passes_per_step=passes, **options)
    if scaled:
        wrapped = keras.mixed_precision.LossScaleOptimizer(wrapped)

    def run(batch):
        step(model, wrapped, batch, options)

    run = tf.function(run, autograph=False) if traced else run
    for batch in zip(*own(data()), strict=True):
        run(batch)
    factor = roundel.size() * passes
    settings = {name: value / factor for name, value in (settings or {}).items()}
    plain = optimizer(legacy=legacy, learning_rate=0.02 * factor, **settings)
    return (model.get_weights(), alone(network(), plain, combined(data(), passes))), counter.sent


def check(results, tensors_sent=None):
    assert_like_one_process([weights for weights, _ in results], 5e-6)
    if tensors_sent is not None:
        assert {sent for _, sent in results} == {tensors_sent}


@with_legacy(FLAVOURS)
@pytest.mark.parametrize(("size", "passes"), [(3, 1), (2, 2)])
def test_apply_gradients_reduces(on_ranks, legacy, size, passes):
    check(on_ranks(size, loop, with_apply_gradients, legacy, passes), 4 * STEPS // passes)


@with_legacy(ON_TENSORFLOW)
@pytest.mark.parametrize("passes", [1, 2])
def test_a_distributed_tapes_gradients_are_not_reduced_again(on_ranks, legacy, passes):
    check(on_ranks(2, loop, with_distributed_tape, legacy, passes), 4 * STEPS)


@with_legacy(ON_TENSORFLOW)
def test_a_distributed_tape_with_loss_scaling_in_a_graph(on_ranks, legacy):
    check(on_ranks(3, loop, with_scaled_distributed_tape, legacy, traced=True, scaled=True))


@with_legacy(KERAS_2)
@pytest.mark.parametrize("step", [with_minimize, with_minimize_on_distributed_tape])
def test_minimize(on_ranks, legacy, step):
    check(on_ranks(3, loop, step, legacy), 4 * STEPS)


@with_legacy(KERAS_2)
@pytest.mark.parametrize("passes", [1, 2])
def test_compute_gradients_gives_what_all_ranks_agree_on(on_ranks, legacy, passes):
    step = with_compute_gradients_and_clipping
    check(on_ranks(2, loop, step, legacy, passes, traced=True, settings={"clipnorm": 0.5}))


def count_passes(legacy):
    model = network()
    wrapped = hvd.DistributedOptimizer(optimizer(legacy=legacy), backward_passes_per_step=3)
    counts = []
    for batch in zip(*own(data()), strict=True):
        with_apply_gradients(model, wrapped, batch, {})
        counts.append(int(read(wrapped._agg_helper.counter)))
    return counts


@with_legacy(FLAVOURS)
def test_the_counter_holds_the_passes_since_the_last_step(on_ranks, legacy):
    assert on_ranks(2, count_passes, legacy) == [[1, 2, 0, 1]] * 2


def overflow_a_local_variable(legacy):
    model = network()
    start = model.get_weights()
    wrapped = hvd.DistributedOptimizer(
        keras.mixed_precision.LossScaleOptimizer(optimizer(legacy=legacy))
    )
    wrapped.register_local_var(model.trainable_variables[2])
    gradients = gradients_of(model, *(array[0] for array in own(data())))
    gradients[2] = gradients[2] * (np.inf if roundel.rank() == 1 else 1)
    if keras.backend.backend() == "jax":
        wrapped.build(model.trainable_variables)
        weights, _ = wrapped.stateless_apply(wrapped.variables, gradients, start)
    else:
        wrapped.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        weights = model.get_weights()
    return list(map(np.asarray, weights)), start


@with_legacy(FLAVOURS)
def test_an_overflow_in_a_local_variable_is_skipped_by_all(on_ranks, legacy):
    assert_like_one_process(on_ranks(2, overflow_a_local_variable, legacy), 0)


def wrap_midway(legacy):
    model, plain = network(), optimizer("Adam", legacy)
    arrays = data()
    for batch in zip(*combined([array[:2] for array in arrays]), strict=True):
        with_apply_gradients(model, plain, batch, {})
    wrapped = hvd.DistributedOptimizer(hvd.DistributedOptimizer(plain, op=roundel.Sum))
    assert type(wrapped).__name__ == "Adam"
    assert isinstance(wrapped, type(plain))
    assert wrapped.__module__.startswith("horovod")
    assert not plain.__module__.startswith("horovod")
    if keras.backend.backend() == "tensorflow":
        assert list(map(id, wrapped.variables())) == list(map(id, wrapped.variables))
    for batch in zip(*own([array[2:] for array in arrays]), strict=True):
        with_apply_gradients(model, wrapped, batch, {})
    return model.get_weights(), alone(network(), optimizer("Adam", legacy), combined(arrays))


@with_legacy(FLAVOURS)
def test_wrapping_keeps_the_state(on_ranks, legacy):
    assert_like_one_process(on_ranks(2, wrap_midway, legacy), 1e-5)


def train_a_clone(legacy, scaled):
    plain = optimizer(legacy=legacy)
    if scaled:
        plain = keras.mixed_precision.LossScaleOptimizer(plain)
    wrapped = hvd.DistributedOptimizer(plain)
    clone = wrapped.__class__.from_config(wrapped.get_config())
    model = compiled(network(), clone, run_eagerly=keras.backend.backend() != "jax")
    fit(model, own(data()))
    return model.get_weights(), alone(network(), optimizer(legacy=legacy), combined(data()))


@with_legacy(FLAVOURS)
def test_a_clone_from_the_config_still_reduces(on_ranks, legacy):
    assert_like_one_process(on_ranks(2, train_a_clone, legacy, scaled=not legacy))


def leave_a_gap(legacy):
    model, wrapped = network(), hvd.DistributedOptimizer(optimizer(legacy=legacy))
    gradients = gradients_of(model, *(array[0] for array in own(data())))
    gradients[roundel.rank()] = None
    with pytest.raises(Exception, match="the ranks disagree on the shape"):
        wrapped.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


@with_legacy(FLAVOURS)
def test_gradients_that_only_some_ranks_have_are_an_error(on_ranks, legacy):
    on_ranks(2, leave_a_gap, legacy)


def pass_bad_arguments():
    with pytest.raises(TypeError, match="Expected a Keras optimizer, not 'adam'"):
        hvd.DistributedOptimizer("adam")
    with pytest.raises(ValueError, match="op=Average or op=Sum"):
        hvd.DistributedOptimizer(optimizer(), op=roundel.Adasum)
    with pytest.raises(ValueError, match="backward_passes_per_step must be positive"):
        hvd.DistributedOptimizer(optimizer(), backward_passes_per_step=0)
    with pytest.raises(ValueError, match="groups must be"):
        hvd.DistributedOptimizer(optimizer(), groups=-1)
    with pytest.raises(ValueError, match="local_layers must be"):
        hvd.PartialDistributedOptimizer(optimizer(), local_layers=["dense"])
    for other in ("kernel", optimizer()):
        with pytest.raises(ValueError, match="Only a variable can be local"):
            hvd.DistributedOptimizer(optimizer()).register_local_var(other)


@each_flavour
def test_bad_arguments_are_explained(on_ranks):
    on_ranks(2, pass_bad_arguments)


def train_in_a_v1_graph(passes):
    expected = alone(network(), optimizer(legacy=True), combined(data(), passes))
    with tf.Graph().as_default():
        wrapped = hvd_tf.DistributedOptimizer(
            optimizer(legacy=True),
            backward_passes_per_step=passes,
            average_aggregated_gradients=True,
        )
        model = compiled(network(roundel.rank()), wrapped)
        hvd.broadcast_global_variables(0)
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),
        ]
        fit(model, own(data()), callbacks=callbacks)
        mean = hvd.allreduce(float(roundel.rank()))
        assert (type(mean), mean) == (np.float32, 0.5)
        return model.get_weights(), expected


@pytest.mark.parametrize("flavour", KERAS_2)
@pytest.mark.parametrize("passes", [1, 2])
def test_keras_2_in_a_v1_graph(on_ranks, passes):
    assert_like_one_process(on_ranks(2, train_in_a_v1_graph, passes))
