"""Runs a collective so that JAX can differentiate it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from roundel._core import ALLTOALL
from roundel.collectives.gradients import Calculus, Call
from roundel.jax import eager, ordering, primitive
from roundel.runtime import state
from roundel.runtime.process_sets import ProcessSet


@jax.tree_util.register_static
@dataclass(frozen=True)
class Lengths:
    """What the forward pass learned. It is static, because shapes are made from it."""

    received_rows: eager.Rows
    first_input: int | None


def run(call: Call, tensors: Sequence[jax.Array]) -> tuple[list[jax.Array], Lengths]:
    if ordering.is_eager():
        return _forward(call, list(tensors))
    return _differentiable(primitive.static(call), list(tensors))


def _forward(call: Call, tensors: list[jax.Array]) -> tuple[list[jax.Array], Lengths]:
    results, rows = (eager.run if ordering.is_eager() else primitive.stage)(call, tensors)
    return list(results), Lengths(rows, len(tensors[0]) if call.kind == ALLTOALL else None)


class _JaxCalculus(Calculus[jax.Array]):
    def send(self, call: Call, tensors: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return run(call, tensors)[0]

    def keep_on(self, rank: int, tensor: jax.Array) -> jax.Array:
        return jnp.where(state.rank() == rank, tensor, 0)

    def own_rows(self, process_set: ProcessSet, rows: Any, tensor: jax.Array) -> jax.Array:
        me = process_set.rank()
        start = sum(rows[:me])
        return tensor[start : start + rows[me]]

    def pad(self, tensor: jax.Array, length: int) -> jax.Array:
        return jnp.pad(tensor, [(0, length - len(tensor))] + [(0, 0)] * (tensor.ndim - 1))

    def scale(
        self, tensor: jax.Array, factor: float, times_size_of: ProcessSet | None
    ) -> jax.Array:
        return tensor * (factor * (len(times_size_of.ranks) if times_size_of else 1))


def _forward_for_gradient(call: Call, tensors: list[jax.Array]) -> tuple[Any, Lengths]:
    results, lengths = run(call, [jnp.asarray(tensor) for tensor in tensors])
    return (results, lengths), lengths


def _backward(call: Call, lengths: Lengths, given: Any) -> tuple[list[jax.Array | None]]:
    grads = given[0]
    wanted = [i for i, grad in enumerate(grads) if grad.dtype != jax.dtypes.float0]
    size = len(call.process_set.ranks)
    rows = tuple(n for i in wanted for n in lengths.received_rows[i * size : (i + 1) * size])
    if call.kind == ALLTOALL and call.detail is None and len(set(rows)) == 1:
        rows = ()  # Equal parts need no splits, which a traced backward pass could not take.
    sent = [jnp.asarray(grads[i]) for i in wanted]
    results = sent and _JaxCalculus().input_gradients(call, rows or None, lengths.first_input, sent)
    by_position = dict(zip(wanted, results, strict=True))
    return ([by_position.get(i) for i in range(len(grads))],)


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_differentiable.defvjp(_forward_for_gradient, _backward)
