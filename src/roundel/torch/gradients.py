"""The gradients of the collectives.

They are Horovod's, and so not always the mathematical adjoint: they assume that every rank's loss
is one term of an average. Each is a collective, so all members must run backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel import _core
from roundel.collectives import Call
from roundel.reduce_ops import Average, Sum
from roundel.runtime import state
from roundel.runtime.process_sets import ProcessSet

Run = Callable[[Call, ProcessSet, Sequence[Tensor]], tuple[list[Tensor], list[int]]]


def differentiable(
    run: Run, call: Call, process_set: ProcessSet, tensors: Sequence[Tensor]
) -> tuple[list[Tensor], list[int]]:
    """`run`, recorded for autograd."""
    if call.kind == _core.REDUCESCATTER and call.op not in (Average, Sum):
        raise ValueError("reducescatter has a gradient for Average and Sum only. Detach the input.")
    received_rows: list[int] = []
    apply: Callable[..., Sequence[Tensor]] = _Collective.apply
    return list(apply(run, call, process_set, received_rows, *tensors)), received_rows


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Run, call: Call, process_set: ProcessSet, rows: list[int], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, rows[:] = run(call, process_set, tensors)
        ctx.arguments = (run, call, process_set, rows, [tensor.shape for tensor in tensors])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        run, call, process_set, rows, shapes = ctx.arguments
        return (None, None, None, None, *_gradients(run, call, process_set, rows, shapes, grads))


def _gradients(
    run: Run,
    call: Call,
    process_set: ProcessSet,
    rows: list[int],
    shapes: list[torch.Size],
    grads: Sequence[Tensor],
) -> list[Tensor]:
    name = call.name and f"{call.name}.grad"
    members = len(process_set.ranks)

    def send(kind: int, **options: Any) -> list[Tensor]:
        return run(Call(kind, name, call.grouped, wire=call.wire, **options), process_set, grads)[0]

    if call.kind == _core.ALLREDUCE:
        return send(call.kind, op=call.op, prescale=call.prescale, postscale=call.postscale)
    if call.kind == _core.BROADCAST:
        (average,) = send(_core.ALLREDUCE, op=Average)
        # Not fresh zeros: a second derivative must reach this allreduce on every rank.
        return [torch.where(torch.tensor(state.rank() == call.root), average, 0)]
    if call.kind == _core.ALLGATHER:
        me = process_set.ranks.index(state.rank())
        return [
            average.narrow(0, sum(rows[i * members : i * members + me]), shapes[i][0])
            for i, average in enumerate(send(_core.ALLREDUCE, op=Average))
        ]
    if call.kind == _core.ALLTOALL:
        (returned,) = send(call.kind, splits=rows)
        unsent = shapes[0][0] - len(returned)
        return [torch.cat([returned, returned.new_zeros(unsent, *shapes[0][1:])])]
    scale = call.prescale * call.postscale * (members if call.op == Sum else 1)
    return [gathered * scale for gathered in send(_core.ALLGATHER)]
