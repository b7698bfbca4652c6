"""The collectives on PyTorch tensors."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roundel import _core
from roundel.collectives import Call, Collectives, LazyViewError
from roundel.collectives import barrier as barrier
from roundel.collectives import join as join
from roundel.collectives import poll as poll
from roundel.collectives import synchronize as synchronize
from roundel.reduce_ops import Average, Sum
from roundel.runtime.process_sets import ProcessSet, global_process_set
from roundel.torch.gradients import differentiable

# With it the core takes a tensor itself, at a third of the cost of a capsule.
_HAS_EXCHANGE_API = type(getattr(Tensor, "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule"


class _TensorCollectives(Collectives[Tensor]):
    def export(self, tensor: Tensor, writable: bool = False) -> object:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"Expected a torch.Tensor, not {type(tensor)}.")
        # DLPack passes over these flags without a word.
        if tensor.is_conj() or tensor.is_neg():
            if writable:
                raise LazyViewError
            tensor = tensor.detach().resolve_conj().resolve_neg()
        if _HAS_EXCHANGE_API:
            return tensor
        try:
            return torch._C._to_dlpack(tensor)
        except (BufferError, RuntimeError) as refusal:
            return refusal  # For the core to explain, as it does when the exchange API refuses.

    def empty_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor)

    def adopt(self, output: _core.Output, like: Tensor) -> Tensor:
        return torch._C._from_dlpack(output.to_dlpack())

    def assign(self, target: Tensor, values: Tensor) -> None:
        target.data.copy_(values)

    def from_counts(self, counts: list[int]) -> Tensor:
        return torch.tensor(counts, dtype=torch.int32, device="cpu")

    def run(
        self, call: Call, process_set: ProcessSet, tensors: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[int]]:
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False) and torch.is_grad_enabled():
                return differentiable(self.run, call, process_set, tensors)
        return super().run(call, process_set, tensors)


_collectives = _TensorCollectives()

allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = _collectives.allreduce_async
allreduce_async_ = _collectives.allreduce_async_
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = _collectives.broadcast_async
broadcast_async_ = _collectives.broadcast_async_
allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async


def reduce_group_async_(
    tensors: Sequence[Tensor],
    name: str,
    op: int,
    prescale_factor: float,
    postscale_factor: float,
    process_set: ProcessSet,
    wire: str | None,
) -> int:
    """`grouped_allreduce_async_` in which floating-point tensors travel as the type `wire`."""
    call = Call(_core.ALLREDUCE, name, True, op, prescale_factor, postscale_factor, wire)
    return _collectives.start_in_place(call, process_set, tuple(tensors))


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start reducing a sparse COO tensor. Calling what this returns waits for the result.

    The result holds all ranks' entries, uncoalesced. `op` is Average or Sum.
    """
    if op not in (Average, Sum):
        raise ValueError(f"A sparse tensor can be reduced with Average or Sum only, not op={op}.")
    if tensor.layout is not torch.sparse_coo:
        raise ValueError(f"Expected a sparse COO tensor, not one of layout {tensor.layout}.")
    # No rows, but a row's shape is compared: ranks that disagree on the size are told so.
    size = torch.empty((0, *tensor.shape), dtype=torch.uint8)
    handle = grouped_allgather_async(
        [tensor._indices().t(), tensor._values(), size], name and f"{name}.sparse", process_set
    )

    @functools.cache
    def result() -> Tensor:
        indices, values, _ = synchronize(handle)
        if op == Average:
            rounding = None if values.is_floating_point() or values.is_complex() else "trunc"
            values.div_(len(process_set.ranks), rounding_mode=rounding)
        return torch.sparse_coo_tensor(
            indices.t().contiguous(), values, tensor.shape, check_invariants=False
        )

    return result
