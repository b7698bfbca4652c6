"""Collectives of one shape and no name pair in program order, whatever XLA and JAX run first."""

import contextlib
import functools
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel
import roundel.jax as hvd

SIDE = 256  # XLA gives a product of this size to other threads.


def delayed(value, products):
    """A matrix full of `value`, after a pause that depends on `products`."""
    identity = jnp.eye(SIDE)
    return jax.lax.fori_loop(0, products, lambda _, m: m @ identity, jnp.full((SIDE, SIDE), value))


@jax.jit
def late_allreduce(value, products):
    return hvd.allreduce(delayed(value, products)[0, :2])


def independent_calls():
    ways = [
        hvd.allreduce,
        jax.jit(hvd.allreduce),
        lambda m: jax.lax.cond(m[0, 0] >= 0, hvd.allreduce, jnp.negative, m),
        lambda m: jax.lax.scan(lambda c, _: (hvd.allreduce(c), None), m, length=2)[0],
    ] * 3

    @jax.jit
    def program(inputs, pauses):
        def pause(i):
            return jax.lax.cond(pauses[i], lambda m: m @ jnp.eye(SIDE), lambda m: m, inputs[i])

        return [way(pause(i)) for i, way in enumerate(ways)]

    inputs = [jnp.full((SIDE, SIDE), float(i)) for i in range(len(ways))]
    random = np.random.default_rng(hvd.rank())
    for _ in range(40):
        results = program(inputs, random.random(len(ways)) < 0.5)
        assert [float(np.asarray(result)[0, 0]) for result in results] == list(range(len(ways)))


def test_independent_calls_of_one_function(job):
    job(2).run(independent_calls)


def jitted_among_others():
    random = np.random.default_rng(hvd.rank())
    compiled = late_allreduce.lower(0.0, 0).compile()
    ways = [
        lambda value: late_allreduce(value, int(random.integers(0, 5))),
        lambda value: compiled(value, int(random.integers(0, 5))),
        lambda value: hvd.allreduce(jnp.full(2, value)),
        lambda value: roundel.allreduce(np.full(2, value, np.float32)),
        lambda value: roundel.synchronize(roundel.allreduce_async(np.full(2, value, np.float32))),
    ]
    results = []
    for value, way in enumerate(np.random.default_rng(9).integers(0, len(ways), 150)):
        results.append(ways[way](float(value)))
        time.sleep(random.choice([0, 0, 0, 0.002]))
    np.testing.assert_array_equal(np.stack(results)[:, 0], np.arange(150))


@pytest.mark.parametrize("size", [2, 3])
def test_jitted_eager_and_numpy_calls_interleave(job, size):
    job(size).run(jitted_among_others)


def test_a_call_runs_even_if_its_result_is_unused(job):
    def unused_on_rank_zero():
        if hvd.rank() == 0:
            return jax.jit(lambda: [hvd.allreduce(np.float32(4)), None][1])()
        return float(hvd.allreduce(2.0))

    assert job(2).run(unused_on_rank_zero) == [None, 3]


def lifetime():
    slow = functools.partial(late_allreduce, 2.0, 40)
    results = [slow() for _ in range(1 + hvd.rank())]
    hvd.join()
    assert [float(result[0]) for result in results] == [2, 1][: len(results)]

    result = slow()
    hvd.shutdown()
    hvd.init()
    assert result[0] == 2
    assert slow()[0] == 2  # The compiled function outlives its generation.


def test_join_and_shutdown_come_after_what_was_dispatched(job):
    job(2).run(lifetime)


def failure_in_flight():
    mismatched = jax.jit(lambda x: hvd.allreduce(x + delayed(1.0, 30 * hvd.rank())[0, 0]))
    late_allreduce(0.0, 0)
    # Raised by the call on one rank, perhaps, and left unread in its results on the other.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        mismatched(jnp.ones(hvd.rank() + 1))
    assert late_allreduce(3.0, 0)[0] == 3


def test_a_failure_does_not_reach_the_next_call(job):
    job(2).run(failure_in_flight)


LEAVING = """
import os, jax, jax.numpy as jnp, roundel.jax as hvd
hvd.init()
step = jax.jit(lambda m, n: hvd.allreduce(jax.lax.fori_loop(0, n, lambda _, x: x @ m, m).sum()))
if hvd.rank() == 0:
    step(jnp.eye(192), 300)
else:
    print("got", step(jnp.eye(192), 0), flush=True)
    try:
        step(jnp.eye(192), 0).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        print(error, flush=True)
"""


def test_exit_finishes_dispatched_calls_and_fails_later_ones():
    command = [sys.executable, "-m", "roundel", "run", "-np", "2", sys.executable, "-c", LEAVING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "got 192.0" in done.stdout
    assert "shut down by rank 0" in done.stdout
