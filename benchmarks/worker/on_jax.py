"""Training under `jax.jit`, alone and with Roundel."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

import roundel
import roundel.jax as hvd
from benchmarks.worker import mlp
from benchmarks.worker.interfaces import Array, TrainingLibrary


class JaxLearner:
    def __init__(self, model: str, ranks: Sequence[int], library: TrainingLibrary | None) -> None:
        optimizer = optax.sgd(mlp.LEARNING_RATE)
        self._optimizer = library.parallelise(optimizer) if library else optimizer
        self._batch = jax.device_put(mlp.batch_of(ranks))
        self._update = jax.jit(self._updated, donate_argnums=0)
        self._initial = mlp.initial_weights()
        self.reset()

    def _updated(self, state: Any, inputs: jax.Array, labels: jax.Array) -> Any:
        def loss(weights: Any) -> Any:
            logits = mlp.logits(weights, inputs, jax.nn.relu)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        weights, slots = state
        updates, slots = self._optimizer.update(jax.grad(loss)(weights), slots, weights)
        return optax.apply_updates(weights, updates), slots

    def step(self) -> None:
        self._state = jax.block_until_ready(self._update(self._state, *self._batch))

    def weights(self) -> list[Array]:
        return [np.array(weight) for weight in self._state[0]]

    def reset(self) -> None:
        weights = [jax.numpy.array(values) for values in self._initial]
        self._state = weights, self._optimizer.init(weights)


class RoundelJax:
    barrier = staticmethod(hvd.barrier)
    parallelise = staticmethod(hvd.DistributedOptimizer)

    def __init__(self) -> None:
        hvd.init()
        self.rank, self.size = hvd.rank(), hvd.size()
        self.versions = {"roundel": roundel.__version__, "JAX": jax.__version__}
