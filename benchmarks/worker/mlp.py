"""The MLP that PyTorch trains, as arrays for the other frameworks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.worker.interfaces import Array

WIDTHS = (784, 2048, 2048, 10)
BATCH = 32
LEARNING_RATE = 0.01


def initial_weights() -> list[Array]:
    """Each layer's kernel and bias."""
    random = np.random.default_rng(0)
    return [
        (random.uniform(-1, 1, shape) / np.sqrt(WIDTHS[layer])).astype(np.float32)
        for layer in range(len(WIDTHS) - 1)
        for shape in (WIDTHS[layer : layer + 2], WIDTHS[layer + 1])
    ]


def batch_of(ranks: Sequence[int]) -> tuple[Array, Any]:
    randoms = [np.random.default_rng(1 + rank) for rank in ranks]
    inputs = [random.standard_normal((BATCH, WIDTHS[0]), np.float32) for random in randoms]
    labels = [random.integers(WIDTHS[-1], size=BATCH, dtype=np.int32) for random in randoms]
    return np.concatenate(inputs), np.concatenate(labels)


def logits(weights: Sequence[Any], inputs: Any, relu: Any) -> Any:
    for layer in range(0, len(weights) - 2, 2):
        inputs = relu(inputs @ weights[layer] + weights[layer + 1])
    return inputs @ weights[-2] + weights[-1]
