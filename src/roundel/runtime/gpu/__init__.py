"""What the engine needs to know of this host, should a tensor turn out to be on a GPU.

Nothing here initialises CUDA or loads NCCL.
"""

import os
from typing import NamedTuple

from roundel.runtime.gpu import nccl, rdma
from roundel.settings import Settings


class Survey(NamedTuple):
    """Read by `core/python/config.cc`."""

    nccl_candidates: list[str]
    nccl_defaults: dict[bytes, bytes]  # The variables in its files, which need not be UTF-8.
    has_rdma_ports: bool
    rdma_obstacle: str  # Why NCCL cannot use InfiniBand or RoCE here. Empty if it can.


def survey(settings: Settings) -> Survey:
    """Look at this host's copies of NCCL, its configuration, and the RDMA ports."""
    ports = rdma.active_ports()
    defaults = nccl.defaults(os.environ)
    obstacle = rdma.obstacle(ports, defaults | os.environ)
    encoded = {os.fsencode(name): os.fsencode(value) for name, value in defaults.items()}
    return Survey(nccl.candidates(settings), encoded, bool(ports), obstacle)
