"""Runs a collective at once, on NumPy's views of JAX's arrays."""

from collections.abc import Sequence

import jax
import numpy as np

from roundel._core import GROUPED, WITH_ROWS
from roundel.arrays import Array, ArrayCollectives
from roundel.collectives.gradients import Call
from roundel.errors import InvalidArgumentError

Rows = tuple[int, ...]

_ALIGNMENT = 64  # JAX takes over memory that is aligned so, and copies any other.
_CHEAP_TO_COPY_BYTES = 64 * 1024


class _HostCollectives(ArrayCollectives):
    def empty_like(self, tensor: Array) -> Array:
        if tensor.nbytes <= _CHEAP_TO_COPY_BYTES:
            return np.empty(tensor.shape, tensor.dtype)
        memory = np.empty(tensor.nbytes + _ALIGNMENT, np.uint8)
        return np.ndarray(tensor.shape, tensor.dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


_host = _HostCollectives()


def run(call: Call, tensors: Sequence[jax.Array]) -> tuple[list[jax.Array], Rows]:
    """The results, and the rows that came from each member, tensor by tensor."""
    views = [_view_of(tensor) for tensor in tensors]
    grouped = call.form & GROUPED
    results, rows = _host.run(
        call.process_set, call.form | WITH_ROWS, views if grouped else views[0], *call[2:]
    )
    places = [tensor.sharding if tensor.committed else None for tensor in tensors]
    return jax.device_put(list(results) if grouped else [results], places), tuple(rows.tolist())


def not_on_cpu_error(platform: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The arrays are on a {platform} device, and this release has no back end for one. Set "
        "JAX_PLATFORMS=cpu, or move them with jax.device_put(tree, jax.devices('cpu')[0])."
    )


def _view_of(tensor: jax.Array) -> Array:
    platform = next(iter(tensor.devices())).platform
    if platform != "cpu":
        raise not_on_cpu_error(platform)
    return np.asarray(tensor)
