"""Loads a saved model so that its training goes on in a job."""

from collections.abc import Iterable, Mapping
from typing import Any

from roundel.compression import NoneCompressor
from roundel.keras import editions
from roundel.keras.optimizer import DistributedOptimizer
from roundel.keras.optimizer.common import Distributed
from roundel.keras.patches import xla_would_run_on_accelerator


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = NoneCompressor,
    legacy_opts: bool = False,
) -> Any:
    """Keras' `load_model`, whose optimizer comes back distributed and with its saved state.

    Args:
        filepath: What Keras saved, in a job or not.
        custom_optimizers: Optimizer classes that Keras does not know.
        custom_objects: As in Keras. Its entries win over `custom_optimizers`.
        compression: How gradients travel.
        legacy_opts: Accepted for Horovod's programs. The file says which kind of optimizer it has.
    """
    edition = editions.default()
    known = {optimizer.__name__: optimizer for optimizer in custom_optimizers or ()}
    model = edition.keras.models.load_model(
        filepath, custom_objects={**known, **(custom_objects or {})}
    )
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not isinstance(optimizer, Distributed):
        model.optimizer = DistributedOptimizer(optimizer, compression=compression)
        if xla_would_run_on_accelerator(edition):  # The file holds what "auto" once resolved to.
            model.jit_compile = False
    return model
