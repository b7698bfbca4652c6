"""How lists of JAX's gradients are reduced."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from roundel import drift
from roundel.compression import Compression
from roundel.elastic.snapshots import is_variable
from roundel.elastic.tracing import may_grow
from roundel.exchange import Exchange, names_of
from roundel.jax import ops
from roundel.jax.drift import is_comparable, rows_of, table_of, watch
from roundel.runtime import state

# The program's own compression may give each rank other bits.
_EXACT_COMPRESSIONS = (Compression.none, Compression.fp16, Compression.bf16)


class JaxExchange(Exchange[jax.Array]):
    """All gradients travel as one operation, eagerly or under jit."""

    framework = drift.Framework.JAX

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not may_grow(self.options.process_set)

    def allreduce(
        self, tensors: Sequence[jax.Array], name: str, op: int, prescale: float, postscale: float
    ) -> Sequence[jax.Array]:
        return ops.allreduce(
            list(tensors),
            name=name,
            compression=self.options.compression,
            op=op,
            prescale_factor=prescale,
            postscale_factor=postscale,
            process_set=self.options.process_set,
        )

    def watch(self, gradients: Sequence[Any], variables: Sequence[Any], name: str) -> list[Any]:
        if not all(map(self.is_variable, variables)):
            return list(gradients)
        values = [variable.value for variable in variables]
        return self.watch_arrays(gradients, values, names_of(variables), name)

    def watch_arrays(
        self, gradients: Sequence[Any], weights: Sequence[Any], names: Sequence[str], name: str
    ) -> list[Any]:
        """Returns the gradients to go on with."""
        onward = list(gradients)
        if self.is_idle or self.options.compression not in _EXACT_COMPRESSIONS:
            return onward
        if not state.current().settings.drift_check or drift.shared_monitors.is_paused:
            return onward
        columns = enumerate(zip(weights, gradients, names, strict=True))
        if kept := [(at, *each) for at, each in columns if all(map(is_comparable, each[:2]))]:
            positions, weights, gradients, names = zip(*kept, strict=True)
            watched = watch(
                weights, gradients, names, self.options.process_set, name, self.framework
            )
            for position, gradient in zip(positions, watched, strict=True):
                onward[position] = gradient
        return onward

    def sample(self, values: Sequence[Any]) -> list[Any]:
        arrays = [variable.value for variable in values]
        kept = [array if is_comparable(array) else self.nothing() for array in arrays]
        return rows_of(table_of(kept)) if kept else []

    def nothing(self) -> jax.Array:
        return jnp.zeros(0, jnp.float32)

    def is_variable(self, candidate: object) -> bool:
        """JAX has no variables of its own. These are Keras'."""
        return is_variable(candidate)
