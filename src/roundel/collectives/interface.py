"""Horovod's collective functions, for any kind of tensor."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from roundel._core import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from roundel.collectives.submitter import Call, Submitter, T
from roundel.compression import NoneCompressor
from roundel.reduce_ops import Average, resolve_op
from roundel.runtime.process_sets import ProcessSet, global_process_set


class Collectives(Submitter[T]):
    """A framework's module exports the bound methods of one instance as its functions.

    Operations pair across ranks by `name`, in any order and from any thread; unnamed ones pair in
    the order of submission. A tensor must not be changed while an operation on it is pending.
    """

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: Any = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Return `postscale_factor * op(prescale_factor * tensor)` over the ranks.

        `op` defaults to Average. Shape, type, op and factors must be equal on all of them.
        """
        call = Call(
            ALLREDUCE, name, False, resolve_op(op, average), prescale_factor, postscale_factor
        )
        return self.run_compressed(call, process_set, (tensor,), compression)[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """`allreduce` in place."""
        call = Call(
            ALLREDUCE, name, False, resolve_op(op, average), prescale_factor, postscale_factor
        )
        self.run_in_place(call, process_set, (tensor,))
        return tensor

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `allreduce` and return a handle for `synchronize`."""
        call = Call(
            ALLREDUCE, name, False, resolve_op(op, average), prescale_factor, postscale_factor
        )
        return self.start(call, process_set, (tensor,))

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `allreduce` in place."""
        call = Call(
            ALLREDUCE, name, False, resolve_op(op, average), prescale_factor, postscale_factor
        )
        return self.start_in_place(call, process_set, (tensor,))

    def grouped_allreduce(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        compression: Any = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`allreduce` of several tensors as one operation. Their types may differ."""
        call = Call(
            ALLREDUCE, name, True, resolve_op(op, average), prescale_factor, postscale_factor
        )
        return self.run_compressed(call, process_set, tuple(tensors), compression)

    def grouped_allreduce_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """`grouped_allreduce` in place."""
        call = Call(
            ALLREDUCE, name, True, resolve_op(op, average), prescale_factor, postscale_factor
        )
        group = tuple(tensors)
        self.run_in_place(call, process_set, group)
        return group

    def grouped_allreduce_async(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allreduce`. The handle gives a tuple."""
        call = Call(
            ALLREDUCE, name, True, resolve_op(op, average), prescale_factor, postscale_factor
        )
        return self.start(call, process_set, tuple(tensors))

    def grouped_allreduce_async_(
        self,
        tensors: Iterable[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allreduce` in place."""
        call = Call(
            ALLREDUCE, name, True, resolve_op(op, average), prescale_factor, postscale_factor
        )
        return self.start_in_place(call, process_set, tuple(tensors))

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Return the root's tensor. `root_rank` is a global rank, also within a process set."""
        return self.run(Call(BROADCAST, name, root=root_rank), process_set, (tensor,))[0][0]

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """`broadcast` in place."""
        self.run_in_place(Call(BROADCAST, name, root=root_rank), process_set, (tensor,))
        return tensor

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `broadcast`."""
        return self.start(Call(BROADCAST, name, root=root_rank), process_set, (tensor,))

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `broadcast` in place."""
        return self.start_in_place(Call(BROADCAST, name, root=root_rank), process_set, (tensor,))

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Return all ranks' tensors joined on the first dimension, in which they may differ."""
        return self.run(Call(ALLGATHER, name), process_set, (tensor,))[0][0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Start `allgather`."""
        return self.start(Call(ALLGATHER, name), process_set, (tensor,))

    def grouped_allgather(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """`allgather` of several tensors as one operation."""
        return tuple(self.run(Call(ALLGATHER, name, True), process_set, tuple(tensors))[0])

    def grouped_allgather_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `grouped_allgather`."""
        return self.start(Call(ALLGATHER, name, True), process_set, tuple(tensors))

    def alltoall(
        self,
        tensor: T,
        splits: T | Sequence[int] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | tuple[T, T]:
        """Send `splits[i]` rows to member i, by default equally many, and return what arrives.

        With `splits`, also return how many rows came from each member.
        """
        call = Call(ALLTOALL, name, splits=_listed(splits))
        (received,), rows = self.run(call, process_set, (tensor,))
        return received if splits is None else (received, self.from_counts(rows))

    def alltoall_async(
        self,
        tensor: T,
        splits: T | Sequence[int] | None = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Start `alltoall`. The handle always gives the pair."""
        call = Call(ALLTOALL, name, splits=_listed(splits))
        return self.start(call, process_set, (tensor,))

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: Any = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Return this member's rows of the reduction. The first members take the remainder."""
        call = Call(REDUCESCATTER, name, False, resolve_op(op), prescale_factor, postscale_factor)
        return self.run_compressed(call, process_set, (tensor,), compression)[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `reducescatter`."""
        call = Call(REDUCESCATTER, name, False, resolve_op(op), prescale_factor, postscale_factor)
        return self.start(call, process_set, (tensor,))

    def grouped_reducescatter(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        compression: Any = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        """`reducescatter` of several tensors as one operation."""
        call = Call(REDUCESCATTER, name, True, resolve_op(op), prescale_factor, postscale_factor)
        return self.run_compressed(call, process_set, tuple(tensors), compression)

    def grouped_reducescatter_async(
        self,
        tensors: Iterable[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Start `grouped_reducescatter`."""
        call = Call(REDUCESCATTER, name, True, resolve_op(op), prescale_factor, postscale_factor)
        return self.start(call, process_set, tuple(tensors))


def _listed(splits: Any) -> list[int]:
    if splits is None:
        return []
    try:
        return [
            operator.index(n) for n in (splits.tolist() if hasattr(splits, "tolist") else splits)
        ]
    except TypeError:
        raise ValueError(
            f"splits must be a list or 1-d tensor of integers, one for each rank, not {splits!r}."
        ) from None
