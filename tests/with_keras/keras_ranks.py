"""A tiny regression that ranks train together, and that one process trains for comparison.

The frameworks are imported when a rank first touches them, and so never by pytest's own process.
"""

import contextlib
import importlib
import importlib.metadata
import os
import warnings

import numpy as np
import pytest

import roundel

ROWS = 4  # Of one rank in one batch.
STEPS = 4

if importlib.metadata.version("keras").startswith("2."):
    KERAS_2, KERAS_3 = {"keras2": {}}, {}
else:
    KERAS_2 = {"keras2": {"TF_USE_LEGACY_KERAS": "1"}}
    KERAS_3 = {
        "tensorflow": {},
        "torch": {"KERAS_BACKEND": "torch"},
        "jax": {"KERAS_BACKEND": "jax"},
    }
VARIABLES = {**KERAS_2, **KERAS_3}
FLAVOURS = list(VARIABLES)
ON_TENSORFLOW = [flavour for flavour in FLAVOURS if flavour in ("keras2", "tensorflow")]


def with_legacy(flavours):
    """Parametrises by flavour, and for Keras 2 by its two kinds of optimizer."""
    cases = [pytest.param(flavour, False, id=flavour) for flavour in flavours]
    cases.append(pytest.param("keras2", True, id="keras2-legacy"))
    return pytest.mark.parametrize(("flavour", "legacy"), cases)


class Later:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._module), name)


keras = Later("tf_keras" if os.environ.get("TF_USE_LEGACY_KERAS") else "keras")
hvd = Later("roundel.keras")
hvd_tf = Later("roundel.tensorflow")
tf = Later("tensorflow")


def is_keras_2():
    return not hasattr(keras, "ops")


def read(value):
    return keras.backend.get_value(value) if is_keras_2() else keras.ops.convert_to_numpy(value)


def optimizer(kind="SGD", legacy=False, **options):
    defaults = {"learning_rate": 0.05, **({"momentum": 0.9} if kind == "SGD" else {})}
    module = keras.optimizers.legacy if legacy else keras.optimizers
    return getattr(module, kind)(**{**defaults, **options})


def seeded(model, seed):
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(0, 0.5, w.shape).astype(w.dtype) for w in model.get_weights()])
    return model


def network(seed=0, first=None):
    layers = first or [keras.layers.Dense(3, "tanh")]
    last = keras.layers.Dense(1, dtype="float32")
    return seeded(keras.Sequential([keras.Input((3,)), *layers, last]), seed)


def data(steps=STEPS):
    """Inputs and targets, by step, rank and row."""
    random = np.random.default_rng(7)
    inputs = random.normal(size=(steps, roundel.size(), ROWS, 3)).astype(np.float32)
    return inputs, np.sin(inputs.sum(-1, keepdims=True))


def own(arrays):
    """This rank's batches."""
    return [array[:, roundel.rank()] for array in arrays]


def combined(arrays, passes=1):
    """The batches of one process that sees what all ranks see in so many passes."""
    return [array.reshape(len(array) // passes, -1, array.shape[-1]) for array in arrays]


def fit(model, batches, **options):
    inputs, targets = (array.reshape(-1, array.shape[-1]) for array in batches)
    rows = batches[0].shape[1]
    return model.fit(inputs, targets, batch_size=rows, shuffle=False, verbose=0, **options)


def compiled(model, optimizer, **options):
    model.compile(optimizer, "mse", **options)
    return model


def broadcast(root_rank=0, **options):
    return hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank, **options)


def alone(model, optimizer, batches, **options):
    """The weights that one plain process reaches. Only rank 0 spends the time."""
    if roundel.rank() != 0:
        return None
    fit(compiled(model, optimizer, run_eagerly=runs_faster_eagerly()), batches, **options)
    return model.get_weights()


def runs_faster_eagerly():
    return keras.backend.backend() != "jax"


def assert_like_one_process(results, tolerance=2e-6):
    """Each rank gives its weights and the result of `alone`."""
    (first, expected), *others = results
    for weights, _ in others:
        for mine, theirs in zip(first, weights, strict=True):
            np.testing.assert_array_equal(mine, theirs)
    for reached, wanted in zip(first, expected, strict=True):
        np.testing.assert_allclose(reached, wanted, atol=tolerance, rtol=0)


class Doubling:
    """A compression that counts the tensors that travel. Outside of graphs, that is each time."""

    def __init__(self):
        self.sent = 0

    def compress(self, tensor):
        self.sent += str(tensor.dtype).count("float")
        return tensor * 2, None

    def decompress(self, tensor, ctx):
        return tensor / 2


@contextlib.contextmanager
def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


@contextlib.contextmanager
def runtime_warnings():
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield texts
    texts += [str(each.message) for each in caught if each.category is RuntimeWarning]
