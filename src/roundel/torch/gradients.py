"""The gradients of the collectives.

They are Horovod's, and so not always the mathematical adjoint: they assume that every rank's loss
is one term of an average. Each is a collective, so all members must run backward.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._core import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    GROUPED,
    KIND_BITS,
    REDUCESCATTER,
    WITH_ROWS,
)
from roundel.reduce_ops import Average, Sum
from roundel.runtime import state
from roundel.runtime.process_sets import ProcessSet

Run = Callable[..., Any]  # `Adapter.run`


class Call(NamedTuple):
    """The arguments of `Adapter.run`, but for the tensors."""

    process_set: ProcessSet
    form: int
    name: str | None
    detail: Any = None
    prescale: float = 1.0
    postscale: float = 1.0
    wire: str | None = None

    def on(self, run: Run, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
        """The results, grouped or not, and the rows that came from each member."""
        grouped = self.form & GROUPED
        given = tuple(tensors) if grouped else tensors[0]
        results, rows = run(self.process_set, self.form | WITH_ROWS, given, *self[2:])
        return results if grouped else (results,), rows


def differentiable(run: Run, call: Call, tensors: Any) -> Any:
    """What `run` returns, recorded for autograd."""
    if call.form & KIND_BITS == REDUCESCATTER and call.detail not in (None, Average, Sum):
        raise ValueError("reducescatter has a gradient for Average and Sum only. Detach the input.")
    grouped = call.form & GROUPED
    apply: Callable[..., Sequence[Tensor]] = _Collective.apply
    *outputs, rows = apply(run, call, *(tensors if grouped else (tensors,)))
    result = tuple(outputs) if grouped else outputs[0]
    return (result, rows) if call.form & WITH_ROWS else result


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, rows = call.on(run, tensors)
        ctx.arguments = (run, call, rows.tolist(), [tensor.shape for tensor in tensors])
        return (*outputs, rows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        run, call, rows, shapes = ctx.arguments
        return (None, None, *_gradients(run, call, rows, shapes, grads[:-1]))


def _gradients(
    run: Run, call: Call, rows: list[int], shapes: list[torch.Size], grads: Sequence[Tensor]
) -> Sequence[Tensor]:
    kind = call.form & KIND_BITS
    members = call.process_set.ranks

    def send(kind: int, *options: Any) -> Sequence[Tensor]:
        name = call.name and f"{call.name}.grad"
        backward = Call(call.process_set, kind | call.form & GROUPED, name, *options)
        return backward._replace(wire=call.wire).on(run, grads)[0]

    if kind == ALLREDUCE:
        return send(kind, call.detail, call.prescale, call.postscale)
    if kind == BROADCAST:
        (average,) = send(ALLREDUCE, Average)
        # Not fresh zeros: a second derivative must reach this allreduce on every rank.
        return [torch.where(torch.tensor(state.rank() == call.detail), average, 0)]
    if kind == ALLGATHER:
        me = members.index(state.rank())
        return [
            average.narrow(0, sum(rows[i * len(members) :][:me]), shapes[i][0])
            for i, average in enumerate(send(ALLREDUCE, Average))
        ]
    if kind == ALLTOALL:
        (returned,) = send(kind, rows)
        unsent = shapes[0][0] - len(returned)
        return [torch.cat([returned, returned.new_zeros(unsent, *shapes[0][1:])])]
    scale = call.prescale * call.postscale * (len(members) if call.detail == Sum else 1)
    return [gathered * scale for gathered in send(ALLGATHER)]
