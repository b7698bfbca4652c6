"""Training in a `tf.function`: alone, by Horovod's interface, and by TensorFlow's own strategy."""

from __future__ import annotations

import json
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import tensorflow as tf

from benchmarks.worker import mlp
from benchmarks.worker.interfaces import Array, Call, TrainingLibrary

Step = Callable[[list[Any], Callable[[tf.GradientTape], tf.GradientTape], float], None]


def _variables() -> list[tf.Variable]:
    return [tf.Variable(values) for values in mlp.initial_weights()]


class TensorFlowLearner:
    def __init__(self, model: str, ranks: Sequence[int], library: TrainingLibrary | None) -> None:
        inputs, labels = map(tf.constant, mlp.batch_of(ranks))
        # One fused kernel for each variable, and the same in every release.
        optimizer = tf.compat.v1.train.GradientDescentOptimizer(mlp.LEARNING_RATE)

        def step(weights: list[Any], wrap: Any = lambda tape: tape, share: float = 1) -> None:
            with tf.GradientTape() as tape:
                logits = mlp.logits(weights, inputs, tf.nn.relu)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
                loss = tf.reduce_mean(losses) * share
            optimizer.apply_gradients(zip(wrap(tape).gradient(loss, weights), weights))  # noqa: B905

        self._initial = mlp.initial_weights()
        self._weights, run = library.parallelise(step) if library else (_variables(), step)
        self.step = tf.function(lambda: run(self._weights), autograph=False)

    def weights(self) -> list[Array]:
        return [weight.numpy() for weight in self._weights]

    def reset(self) -> None:
        for index, weight in enumerate(self._weights):
            weight.assign(self._initial[index])


class HorovodTensorFlowApi:
    """From the module of the given name: Roundel and Horovod run exactly this code."""

    def __init__(self, module_name: str) -> None:
        self._hvd = import_module(module_name)
        self._hvd.init()
        self.rank: int = self._hvd.rank()
        self.size: int = self._hvd.size()
        package = module_name.partition(".")[0]
        self.versions = {package: sys.modules[package].__version__, "TensorFlow": tf.__version__}

    def barrier(self) -> None:
        self._hvd.allreduce(tf.constant(0), op=self._hvd.Sum)

    def parallelise(self, step: Step) -> tuple[list[Any], Any]:
        return _variables(), lambda weights: step(weights, self._hvd.DistributedGradientTape, 1)


class MultiWorker:
    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.versions = {"TensorFlow": tf.__version__}
        task = {"type": "worker", "index": self.rank}
        os.environ["TF_CONFIG"] = json.dumps(
            {"cluster": {"worker": self._addresses()}, "task": task}
        )
        # Between turns the ranks are frozen, which must not count as their death.
        from tensorflow.python.distribute import collective_all_reduce_strategy
        from tensorflow.python.eager import context

        collective_all_reduce_strategy.CollectiveAllReduceExtended._enable_check_health = False
        context.context().configure_coordination_service(
            "standalone", "/job:worker/replica:0/task:0", heartbeat_timeout_in_ms=3_600_000
        )
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy()
        self.barrier: Call = tf.function(lambda: self._strategy.run(_meet))

    def parallelise(self, step: Step) -> tuple[list[Any], Any]:
        with self._strategy.scope():
            weights = _variables()
        # Its optimizers sum the gradients.
        share = 1 / self.size
        return weights, lambda w: self._strategy.run(lambda: step(w, lambda tape: tape, share))

    def _addresses(self) -> list[str]:
        scratch = Path(os.environ["BENCHMARK_SCRATCH"])
        files = [scratch / f"address{rank}" for rank in range(self.size)]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            files[self.rank].symlink_to(f"127.0.0.1:{probe.getsockname()[1]}")  # Appears whole.
            while not all(file.is_symlink() for file in files):
                time.sleep(0.01)
        return [os.readlink(file) for file in files]


def _meet() -> tf.Tensor:
    return tf.distribute.get_replica_context().all_reduce("SUM", tf.constant(0.0))
