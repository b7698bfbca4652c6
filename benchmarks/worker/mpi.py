"""Any MPI, through mpi4py, on NumPy arrays."""

from functools import partial

import mpi4py
import numpy as np
from mpi4py import MPI

from benchmarks.worker.interfaces import Array, Call


class Mpi:
    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD
        self.rank = self._world.rank
        self.size = self._world.size
        vendor, version = MPI.get_vendor()
        self.versions = {
            vendor: ".".join(map(str, version)),
            "mpi4py": mpi4py.__version__,
            "NumPy": np.__version__,
        }

    def tensor(self, values: Array) -> Array:
        return values

    def barrier(self) -> None:
        self._world.Barrier()

    def allreduce(self, tensor: Array, name: str) -> Call:
        return partial(self._world.Allreduce, MPI.IN_PLACE, tensor, MPI.SUM)

    def allreduce_many(self, tensors: list[Array], name: str) -> Call:
        allreduce, in_place, op = self._world.Allreduce, MPI.IN_PLACE, MPI.SUM

        def call() -> None:
            for tensor in tensors:
                allreduce(in_place, tensor, op)

        return call

    def broadcast(self, tensor: Array, root: int, name: str) -> Call:
        return partial(self._world.Bcast, tensor, root)

    def allgather(self, tensor: Array, output: Array, name: str) -> Call:
        return partial(self._world.Allgather, tensor, output)

    def alltoall(self, tensor: Array, output: Array, name: str) -> Call:
        return partial(self._world.Alltoall, tensor, output)

    def reducescatter(self, tensor: Array, output: Array, name: str) -> Call:
        return partial(self._world.Reduce_scatter_block, tensor, output, MPI.SUM)
