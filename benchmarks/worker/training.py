"""A training step as a workload, checked against one process on the combined batch."""

import hashlib
from functools import partial

import torch
from torch import nn

from benchmarks.worker.interfaces import TrainingLibrary, WrongResultError
from benchmarks.worker.models import CLASSES, RECIPES

CHECKED_STEPS = 3
# As a share of the distance that the reference's weights moved. Rounding gives well under 0.1%; a
# gradient that is not averaged gives tens of percent.
TOLERANCE = 0.01


def _step(
    model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor, labels: torch.Tensor
) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs).view(-1, CLASSES), labels.view(-1)).backward()
    optimizer.step()


def _weights(model: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


class Training:
    """One step of `model`. `mode` is "parallel", or for comparison "alone" or "barrier"."""

    # Few enough that the one batch is not learnt, which would bring slow subnormal gradients.
    calls_per_batch = 100

    def __init__(self, library: TrainingLibrary, model: str, mode: str) -> None:
        self._library = library
        self._recipe = RECIPES[model]
        self._parallel = mode == "parallel"
        self._model, optimizer = self._recipe.build()
        self._initial = {key: value.clone() for key, value in self._model.state_dict().items()}
        trained = (self._model, optimizer)
        if self._parallel:
            trained = library.parallelise(*trained)
        step = partial(_step, *trained, *self._recipe.batch_of(library.rank))

        def step_then_barrier() -> None:
            step()
            library.barrier()

        self.call = step_then_barrier if mode == "barrier" else step

    def check(self) -> str:
        ranks = range(self._library.size) if self._parallel else [self._library.rank]
        batches = [self._recipe.batch_of(rank) for rank in ranks]
        inputs = torch.cat([batch[0] for batch in batches])
        labels = torch.cat([batch[1] for batch in batches])
        reference, optimizer = self._recipe.build()
        start = _weights(reference)
        for _ in range(CHECKED_STEPS):
            _step(reference, optimizer, inputs, labels)
            self.call()
        weights, expected = _weights(self._model), _weights(reference)
        error = float((weights - expected).norm() / (expected - start).norm())
        if not error <= TOLERANCE:  # Written so that NaN fails too.
            raise WrongResultError(
                f"after {CHECKED_STEPS} steps the weights differ from those of one process by "
                f"{error:.1%} of the distance that they should have moved"
            )
        return hashlib.sha256(weights.numpy().tobytes()).hexdigest() if self._parallel else ""

    def reset(self) -> None:
        self._model.load_state_dict(self._initial)

    def is_finite(self) -> bool:
        # Whatever overflows anywhere reaches the output layer's bias within a step.
        *_, output_bias = self._model.parameters()
        return bool(output_bias.isfinite().all())
