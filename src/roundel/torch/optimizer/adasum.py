"""The Adasum step, which combines the ranks' weight updates and leaves their gradients local."""

from collections.abc import Callable
from typing import Any

import torch

from roundel.torch.optimizer.hub import Hub
from roundel.torch.optimizer.reducer import Reducer
from roundel.torch.optimizer.transfer import start_dense


def adasum_step(reducer: Reducer, hub: Hub, local_step: Callable[[], Any]) -> Any:
    cohort = reducer.cohorts[0]
    hub.enrol(cohort)  # A new generation takes over only the cohorts whose gradients it reduces.
    weights = [parameter.detach() for parameter in reducer.parameters if parameter.requires_grad]
    starts = [weight.clone() for weight in weights]
    loss = local_step()
    changes = [weight - start for weight, start in zip(weights, starts, strict=True)]
    # Restored first, so that a failed reduction leaves the ranks with equal weights.
    for weight, start in zip(weights, starts, strict=True):
        weight.copy_(start)
    combined = start_dense(cohort.label("adasum"), changes, reducer.policy.method)()
    for weight, change in zip(weights, combined, strict=True):
        weight.add_(change)
    return loss


def fill_missing_gradients(reducer: Reducer) -> None:
    """Programs written for Horovod's Adasum optimizer find gradients there from the start."""
    for parameter in reducer.parameters:
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
