"""The collectives on numbers, lists, arrays and tensors.

They return a tensor of Keras' back end, or a NumPy value in a TensorFlow v1 graph.
"""

from typing import Any

from roundel import arrays
from roundel.compression import NoneCompressor
from roundel.keras import editions
from roundel.reduce_ops import Average, resolve_op

_edition = editions.default()


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = NoneCompressor,
) -> Any:
    """Return `postscale_factor * op(prescale_factor * value)` over the ranks. Default: the mean."""
    return _run(
        "allreduce",
        value,
        name=name,
        op=resolve_op(op, average),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        compression=compression,
    )


def allgather(value: Any, name: str | None = None) -> Any:
    """Return all ranks' values joined on the first dimension, in which they may differ."""
    return _run("allgather", value, name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return the root's value."""
    return _run("broadcast", value, root_rank=root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Return this rank's rows of the reduction. The first ranks take the remainder."""
    return _run("reducescatter", value, name=name, op=op)


def broadcast_global_variables(root_rank: int) -> None:
    """Give every rank the root's global variables of a v1 graph, in Keras' session."""
    if not _edition.backend.needs_session():
        raise RuntimeError(
            "broadcast_global_variables needs a TensorFlow v1 graph. Pass "
            "callbacks.BroadcastGlobalVariablesCallback to fit instead."
        )
    operation = _edition.backend.roundel.broadcast_global_variables(root_rank)
    _edition.keras.src.backend.get_session().run(operation)


def _run(collective: str, value: Any, **arguments: Any) -> Any:
    backend = _edition.backend
    tensor = backend.to_tensor(value)
    if backend.needs_session():
        return getattr(arrays, collective)(_edition.read(tensor), **arguments)[()]
    return getattr(backend.roundel, collective)(tensor, **arguments)
