"""Gives every rank the root's parameters."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mxnet.gluon import Parameter, ParameterDict
from mxnet.ndarray import NDArray

from roundel.mxnet import ops
from roundel.mxnet.adapter import collectives, copy_into
from roundel.mxnet.errors import MismatchError, as_mxnet_errors
from roundel.objects import check_same_names


class _Outline(NamedTuple):
    dtype: str
    shape: tuple[int, ...] | None
    is_deferred: bool  # Then the shape may be None, or have unknown dimensions.

    def fits(self, whole: "_Outline") -> bool:
        if not self.is_deferred or self.dtype != whole.dtype:
            return self == whole
        if self.shape is None or whole.shape is None:
            return True
        return len(self.shape) == len(whole.shape) and all(
            own <= 0 or own == known for own, known in zip(self.shape, whole.shape, strict=True)
        )

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Overwrite a `ParameterDict`, or a dict of parameters or arrays, with the root's.

    A parameter whose initialisation is deferred on all ranks is broadcast when it initialises.
    `prefix` starts the names of the operations, to tell several models apart.
    """
    named, prefix = _by_name(params), prefix or ""
    outlines = ops.allgather_object(
        {name: _outline_of(value) for name, value in named.items()}, f"{prefix}parameters"
    )
    with as_mxnet_errors():
        hint = " Give it a prefix if the ranks have built different blocks before."
        check_same_names([set(each) for each in outlines], hint)
    shapes = {name: _agreed_shape(name, [each[name] for each in outlines]) for name in named}
    for name, value in named.items():
        title = f"{prefix}{name}"
        if _is_deferred(value):
            if shapes[name] is None:
                # Not a closure, so that a deep copy of the model refers to its own parameter.
                value._init_impl = functools.partial(_init_and_broadcast, value, root_rank, title)
                continue
            # Some rank has it already, say from a checkpoint, and will not take part later.
            vars(value).pop("_init_impl", None)
            value.shape = shapes[name]
            value._finish_deferred_init()
        first, *replicas = value.list_data() if isinstance(value, Parameter) else [value]
        with as_mxnet_errors():
            collectives.broadcast_(first, root_rank, f"parameters.{title}")
        for replica in replicas:
            copy_into(replica, first)


def _init_and_broadcast(
    parameter: Parameter, root_rank: int, title: str, data: NDArray, ctx_list: Any
) -> None:
    """Stands in for `Parameter._init_impl` once. Layers may initialise in any order."""
    del parameter._init_impl
    parameter._init_impl(ops.broadcast(data, root_rank, f"deferred.{title}"), ctx_list)


def _by_name(params: Any) -> dict[str, Any]:
    if not isinstance(params, Mapping | ParameterDict):
        raise ValueError(
            f"broadcast_parameters takes a dict or a ParameterDict, not {type(params)}. Pass "
            "net.collect_params()."
        )
    for name, value in params.items():
        if not isinstance(value, Parameter | NDArray):
            raise ValueError(
                f"broadcast_parameters: {name!r} is {type(value)}, not a Parameter or an array, "
                "and cannot be overwritten in place. Send it with broadcast_object."
            )
    return {str(name): params[name] for name in sorted(params.keys())}


def _is_deferred(value: Any) -> bool:
    return isinstance(value, Parameter) and bool(value._deferred_init)


def _outline_of(value: Any) -> _Outline:
    deferred = _is_deferred(value)
    if isinstance(value, Parameter) and not deferred:
        value = value.list_data()[0]  # MXNet explains, if it was never initialised.
    return _Outline(str(np.dtype(value.dtype)), value.shape, deferred)


def _agreed_shape(name: str, outlines: Sequence[_Outline]) -> tuple[int, ...] | None:
    """None if no rank has initialised the parameter. `outlines` is indexed by rank."""
    holder = next((rank for rank, each in enumerate(outlines) if not each.is_deferred), None)
    if holder is None:
        return None
    for rank, outline in enumerate(outlines):
        if not outline.fits(outlines[holder]):
            raise MismatchError(
                f"broadcast_parameters: {name!r} is {outline} on rank {rank} but "
                f"{outlines[holder]} on rank {holder}. Build the same model on every rank."
            )
    return outlines[holder].shape
