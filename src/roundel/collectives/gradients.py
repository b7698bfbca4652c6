"""The gradients of the collectives, for every framework that differentiates.

They are Horovod's, and so not always the mathematical adjoint: they assume that every rank's loss
is one term of an average. Each is a collective, so all members must run backward.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from roundel._core import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    GROUPED,
    KIND_BITS,
    REDUCESCATTER,
)
from roundel.reduce_ops import Average, Sum
from roundel.runtime.process_sets import ProcessSet, id_of

T = TypeVar("T")


class Call(NamedTuple):
    """All that a collective takes but its tensors, in the order of `Adapter.run`."""

    process_set: ProcessSet
    form: int
    name: str | None
    detail: Any = None  # The op, the root or the splits.
    prescale: float = 1.0
    postscale: float = 1.0
    wire: str | None = None

    @property
    def kind(self) -> int:
        return self.form & KIND_BITS

    def xla_attributes(self) -> dict[str, int | float | str]:
        """What the core's handler for XLA reads. Numbers have 64 bits."""
        return {
            "kind": self.kind,
            "grouped": self.form & GROUPED,
            "name": self.name or "",
            "set_id": id_of(self.process_set),
            "detail": int(self.detail or 0),
            "prescale": float(self.prescale),
            "postscale": float(self.postscale),
            "wire": self.wire or "",
        }


def check_differentiable(call: Call) -> None:
    if call.kind == REDUCESCATTER and call.detail not in (None, Average, Sum):
        raise ValueError(
            "reducescatter has a gradient for Average and Sum only. Stop the gradient at its input."
        )


class Calculus(ABC, Generic[T]):
    """A framework supplies the few steps that the rules are made of."""

    @abstractmethod
    def send(self, call: Call, tensors: Sequence[T]) -> Sequence[T]:
        """The results of a collective, which can be differentiated in turn."""

    @abstractmethod
    def keep_on(self, rank: int, tensor: T) -> T:
        """Zeros on the other ranks. They must depend on `tensor`, for second derivatives."""

    @abstractmethod
    def own_rows(self, process_set: ProcessSet, rows: Any, tensor: T) -> T:
        """This member's part of a tensor that has `rows[m]` rows from member m."""

    @abstractmethod
    def pad(self, tensor: T, length: Any) -> T:
        """The tensor followed by zeros, up to `length` rows."""

    @abstractmethod
    def scale(self, tensor: T, factor: float, times_size_of: ProcessSet | None) -> T: ...

    def input_gradients(
        self, call: Call, rows: Any, first_length: Any, grads: Sequence[T]
    ) -> Sequence[T]:
        """`rows` came from each member, tensor by tensor. Only alltoall reads `first_length`,
        the number of rows of its input."""
        check_differentiable(call)
        members = call.process_set

        def send(kind: int, *options: Any) -> Sequence[T]:
            name = call.name and f"{call.name}.grad"
            backward = Call(members, kind | call.form & GROUPED, name, *options)
            return self.send(backward._replace(wire=call.wire), grads)

        if call.kind == ALLREDUCE:
            return send(ALLREDUCE, call.detail, call.prescale, call.postscale)
        if call.kind == BROADCAST:
            return [self.keep_on(call.detail, average) for average in send(ALLREDUCE, Average)]
        if call.kind == ALLGATHER:
            count = len(members.ranks)
            return [
                self.own_rows(members, rows[i * count : (i + 1) * count], average)
                if len(grads) > 1
                else self.own_rows(members, rows, average)
                for i, average in enumerate(send(ALLREDUCE, Average))
            ]
        if call.kind == ALLTOALL:
            return [self.pad(send(ALLTOALL, rows)[0], first_length)]
        factor = call.prescale * call.postscale
        times_size_of = members if call.detail == Sum else None
        return [self.scale(gathered, factor, times_size_of) for gathered in send(ALLGATHER)]
