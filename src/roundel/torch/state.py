"""Makes every rank's model and optimizer equal to the root's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from roundel.collectives import synchronize
from roundel.errors import HorovodInternalError, MismatchError
from roundel.objects import allgather_object, broadcast_object
from roundel.runtime import state
from roundel.torch import ops


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[tuple[str, Tensor]] | Iterable[Tensor], root_rank: int
) -> None:
    """Overwrite tensors with the root's, in place.

    Takes `state_dict()`, `named_parameters()` or `parameters()`. Named tensors pair by name, and
    bare ones by position.
    """
    named = _by_name(params)
    names = allgather_object(set(named), "broadcast_parameters")
    for rank, theirs in enumerate(names):
        if odd := sorted(theirs ^ names[0]):
            holder, other = (rank, 0) if odd[0] in theirs else (0, rank)
            raise MismatchError(
                f"broadcast_parameters: rank {holder} has {odd[0]!r} and rank {other} does not "
                f"({len(odd)} names differ). Build the same model on every rank."
            )
    _broadcast_all(named, root_rank)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Make the optimizer's state and options equal to the root's. It takes no step to do so.

    If some rank has no state yet, trainable parameters without a gradient get zeros, as Horovod
    programs expect; `model` tells which of those must be sparse.
    """
    groups = optimizer.param_groups
    sizes = [len(group["params"]) for group in groups]
    reports = allgather_object((sizes, not optimizer.state), "broadcast_optimizer_state")
    for rank, (theirs, _) in enumerate(reports):
        if theirs != reports[0][0]:
            raise MismatchError(
                f"broadcast_optimizer_state: the parameter groups have {theirs} tensors on rank "
                f"{rank} but {reports[0][0]} on rank 0. Build the same optimizer on every rank."
            )
    parameters = [parameter for group in groups for parameter in group["params"]]
    # An optimizer's state is a defaultdict: looking a parameter up would add it.
    tables = [*groups, *(optimizer.state.get(parameter, {}) for parameter in parameters)]
    outlines = broadcast_object(list(map(_outline, tables)), root_rank, "optimizer_state")
    if state.rank() != root_rank:
        for table, outline in zip(tables, outlines, strict=True):
            _reshape(table, outline)
        for parameter, table in zip(parameters, tables[len(groups) :], strict=True):
            if table:
                optimizer.state[parameter] = table
            else:
                optimizer.state.pop(parameter, None)
    tensors = {
        f"optimizer.{index}.{key}": tables[index][key]
        for index, outline in enumerate(outlines)
        for key, value in outline.items()
        if isinstance(value, _Placeholder)
    }
    _broadcast_all(tensors, root_rank)
    if any(empty for _, empty in reports):
        _fill_missing_gradients(optimizer, parameters, model)


@dataclass
class _Placeholder:
    """Stands for a dense tensor, which travels apart from the pickled rest."""

    shape: torch.Size
    dtype: torch.dtype
    # Fused optimizers expect their state to be laid out like its parameter.
    strides: tuple[int, ...] = field(compare=False)


def _placeholder(value: object) -> _Placeholder | None:
    if isinstance(value, Tensor) and value.layout is torch.strided:
        return _Placeholder(
            value.shape, value.dtype, torch.empty_like(value, device="meta").stride()
        )
    return None


def _outline(table: dict[str, Any]) -> dict[str, Any]:
    return {key: _placeholder(value) or value for key, value in table.items() if key != "params"}


def _reshape(table: dict[str, Any], outline: dict[str, Any]) -> None:
    """Give `table` the root's keys and plain values, keeping the tensors that already fit."""
    for key in table.keys() - outline.keys() - {"params"}:
        del table[key]
    for key, value in outline.items():
        if not isinstance(value, _Placeholder):
            table[key] = value
        elif _placeholder(table.get(key)) != value:
            table[key] = torch.empty_strided(value.shape, value.strides, dtype=value.dtype)


def _fill_missing_gradients(
    optimizer: torch.optim.Optimizer, parameters: list[Tensor], model: torch.nn.Module | None
) -> None:
    sparse = {
        module.weight
        for module in (model.modules() if model is not None else ())
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
    }
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            wants_sparse = parameter in sparse or isinstance(optimizer, torch.optim.SparseAdam)
            parameter.grad = zeros.to_sparse(1) if wants_sparse else zeros


def _by_name(params: Any) -> dict[str, Tensor]:
    if isinstance(params, Tensor | str | torch.nn.Module) or not isinstance(params, Iterable):
        raise ValueError(
            f"broadcast_parameters takes a dict or an iterable of tensors, not {type(params)}. "
            "Pass model.state_dict()."
        )
    named = {}
    for index, entry in enumerate(params.items() if isinstance(params, Mapping) else params):
        name, tensor = entry if isinstance(entry, tuple) else (index, entry)
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"broadcast_parameters: {name!r} is {type(tensor)}, not a tensor, and cannot be "
                "overwritten in place. Leave it out, and send it with broadcast_object."
            )
        if str(name) in named:
            raise ValueError(f"broadcast_parameters: {name!r} is given twice. Rename one.")
        named[str(name)] = tensor
    return named


def _broadcast_all(named: dict[str, Tensor], root_rank: int) -> None:
    handles = [ops.broadcast_async_(tensor, root_rank, name) for name, tensor in named.items()]
    # All are awaited, so that after a mismatch nothing is still being written.
    failures = []
    for handle in handles:
        try:
            synchronize(handle)
        except HorovodInternalError as failure:
            failures.append(failure)
    if failures:
        raise failures[0]
