"""Ranks that share a batch reach the weights of one process that has all of it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from test_examples import ON_TWO_RANKS, run_example

import roundel.jax as hvd
from roundel.errors import NotInitializedError

STEPS, BATCH = 6, 12
OVERFLOWING_STEP = 2


def clipped():
    return optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.05))


def scaled_by_argument():
    def update(updates, state, params=None, *, factor):
        return jax.tree.map(lambda update: -factor * update, updates), state

    return optax.GradientTransformationExtraArgs(lambda params: (), update)


# Each takes the wrapper, which for one process does nothing.
RECIPES = {
    "plain": lambda wrap: wrap(optax.sgd(0.1)),
    "clipped": lambda wrap: wrap(clipped()),
    "in a chain": lambda wrap: optax.chain(wrap(optax.identity()), clipped()),
    "accumulating inside": lambda wrap: wrap(optax.MultiSteps(clipped(), 2)),
    "accumulating outside": lambda wrap: optax.MultiSteps(wrap(clipped()), 2),
    "overflowing": lambda wrap: wrap(optax.apply_if_finite(clipped(), 3)),
    "extra argument": lambda wrap: wrap(optax.MultiSteps(scaled_by_argument(), 2)),
}


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["hidden"]) @ params["out"] - x[:, 0]) ** 2)


def initial(seed):
    random = np.random.default_rng(seed)
    return {"hidden": random.normal(size=(4, 5)), "out": random.normal(size=5)}


def train(recipe, wrap, params, rows, transform=jax.jit):
    optimizer = RECIPES[recipe](wrap)

    @transform
    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(loss)(params, x), state, params, factor=0.1)
        return optax.apply_updates(params, updates), state

    batches = np.random.default_rng(7).normal(size=(STEPS, BATCH, 4)).astype(np.float32)
    if recipe == "overflowing":
        batches[OVERFLOWING_STEP, 0] = np.inf  # Only rank 0 has this row.
    state = optimizer.init(params)
    for batch in batches:
        params, state = step(params, state, batch[rows])
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


def train_on_rank(recipe, jitted):
    def transform(step):
        return jax.jit(step, donate_argnums=0) if jitted else step

    params = hvd.broadcast_parameters(initial(hvd.rank()))
    rows = slice(hvd.rank(), None, hvd.size())
    return train(recipe, hvd.DistributedOptimizer, params, rows, transform)


@pytest.mark.parametrize(
    ("recipe", "size", "jitted"),
    [("clipped", 3, True), ("plain", 2, False), ("plain", 3, False)]
    + [(recipe, 2, True) for recipe in RECIPES if recipe != "plain"],
)
def test_ranks_reach_the_weights_of_one_process(job, recipe, size, jitted):
    results = job(size).run(train_on_rank, recipe, jitted)
    assert len({result.tobytes() for result in results}) == 1
    alone = train(recipe, lambda optimizer: optimizer, initial(0), slice(None))
    assert np.isfinite(alone).all()
    assert np.abs(alone[:20] - initial(0)["hidden"].ravel()).max() > 0.01
    np.testing.assert_allclose(results[0], alone, atol=1e-5)


def updates_with_options():
    def update(gradient, **options):
        optimizer = hvd.DistributedOptimizer(optax.identity(), **options)
        return float(jax.jit(optimizer.update)(gradient, optimizer.init(gradient))[0])

    rank = float(hvd.rank())
    outer = hvd.add_process_set([0, 2])
    assert update(rank, op=hvd.Sum) == 3
    assert update(rank, gradient_predivide_factor=4) == 1
    assert update(1 + 2.0**-9, compression=hvd.Compression.bf16) == 1
    assert update(rank**2, process_set=outer) == [2, 1, 2][hvd.rank()]
    hvd.remove_process_set(outer)
    once = hvd.DistributedOptimizer(optax.identity(), op=hvd.Sum)
    for each in (once, hvd.DistributedOptimizer(once, op=hvd.Sum)):
        assert each.update(rank, each.init(rank))[0] == 3
    twice = hvd.DistributedOptimizer(once, op=hvd.Sum)
    nested = hvd.DistributedOptimizer(optax.chain(optax.identity(), twice), op=hvd.Sum)
    assert jax.jit(nested.update)(rank, nested.init(rank))[0] == 3
    assert hvd.DistributedOptimizer(twice._replace(init=lambda _: "mine")).init(rank) == "mine"

    params = {"count": jnp.array(1), "weight": jnp.array(1.0)}
    gradients = jax.grad(lambda p: p["weight"] * rank, allow_int=True)(params)
    reduced, _ = hvd.DistributedOptimizer(optax.identity()).update(gradients, ())
    assert (reduced["weight"], reduced["count"].dtype) == (1, jax.dtypes.float0)


def test_options_wrapping_twice_and_integer_parameters(job):
    job(3).run(updates_with_options)


def jitted_alone_and_nested(alone_first, op):
    inner = hvd.DistributedOptimizer(optax.identity(), op=op)
    alone = inner._replace(update=jax.jit(inner.update))
    nested = hvd.DistributedOptimizer(optax.chain(optax.identity(), alone), op=op)
    uses = [alone, nested, nested._replace(update=jax.jit(nested.update)), alone]
    gradient = jnp.float32(hvd.rank() + 1)
    # With the arguments that a chain passes, so that jit takes all these calls for the same.
    results = [use.update(gradient, use.init(gradient), None) for use in uses[not alone_first :]]
    return [float(total) for total, _ in results]


@pytest.mark.parametrize("alone_first", [True, False])
def test_a_jitted_wrapper_sums_once_whether_alone_or_nested(job, alone_first):
    def on_rank():
        if jax.__version_info__ >= (0, 7, 2):
            assert set(jitted_alone_and_nested(alone_first, hvd.Sum)) == {6}
        else:
            with pytest.raises(ValueError, match=r"both alone and inside.* a wrapper for each use"):
                jitted_alone_and_nested(alone_first, hvd.Sum)
        assert set(jitted_alone_and_nested(alone_first, hvd.Average)) == {2}

    job(3).run(on_rank)


def test_different_models_are_refused(job):
    def on_rank():
        params = {"hidden": jnp.ones(2), "out": jnp.ones(2 + hvd.rank())}
        with pytest.raises(hvd.MismatchError, match=r"tensor 1: .*Build the same model"):
            hvd.broadcast_parameters(params)

    job(2).run(on_rank)


def test_the_state_is_that_of_the_wrapped_optimizer():
    params = initial(0)
    wrapped = hvd.DistributedOptimizer(clipped())
    assert jax.tree.structure(wrapped.init(params)) == jax.tree.structure(clipped().init(params))


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="Nest them the other way"):
        optax.apply_if_finite(hvd.DistributedOptimizer(clipped()), 3).init(initial(0))
    with pytest.raises(TypeError, match="Expected an optax transformation"):
        hvd.DistributedOptimizer(optax.adam)
    with pytest.raises(NotInitializedError, match=r"init\(\)"):
        hvd.DistributedOptimizer(optax.identity()).update(jnp.ones(2), ())
    with pytest.raises(ValueError, match="only with op=Average"):
        hvd.DistributedOptimizer(clipped(), op=hvd.Sum, gradient_predivide_factor=2)


def test_the_example_learns_digits_on_two_ranks():
    done = run_example("jax_digits.py", "--epochs", "10", launcher=ON_TWO_RANKS)
    (accuracy,) = re.findall(r"Accuracy: ([\d.]+)%", done.stdout)
    assert float(accuracy) > 95
