"""Who races, and how each one's job is started."""

import os
import sys
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from benchmarks import peers

COMMON_ENVIRONMENT = {
    # One compute thread per rank.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Whatever does not go through shared memory stays on loopback.
    "GLOO_SOCKET_IFNAME": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "I_MPI_HYDRA_IFACE": "lo",
    "HYDRA_IFACE": "lo",
    # mpi4py's default, "multiple", makes MPI take locks that one thread does not need.
    "MPI4PY_RC_THREAD_LEVEL": "single",
    # Between turns the ranks are frozen, which must not count as their death.
    "ROUNDEL_PEER_TIMEOUT_SECONDS": "0",
}

# Given the number of ranks, the commands that together start them, each up to its Python.
Launch = Callable[[int], list[list[str]]]


@dataclass(frozen=True)
class Entrant:
    key: str
    title: str
    library: tuple[str, ...]  # A class in benchmarks.worker, then its arguments.
    launch: Launch
    missing: str | None  # What to install, if it cannot run here.
    trains: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)

    def commands(self, ranks: int) -> list[list[str]]:
        return [[*start, "-m", "benchmarks.worker", *self.library] for start in self.launch(ranks)]


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def _roundel_run(ranks: int) -> list[list[str]]:
    roundel = Path(sysconfig.get_path("scripts")) / "roundel"
    return [[str(roundel), "run", "-np", str(ranks), sys.executable]]


def _process_per_rank(ranks: int) -> list[list[str]]:
    return [["env", f"RANK={rank}", f"WORLD_SIZE={ranks}", sys.executable] for rank in range(ranks)]


def _mpiexec(peer: str, options: str, when_cores_suffice: str = "") -> Launch:
    def launch(ranks: int) -> list[list[str]]:
        programs = peers.environment_of(peer) / "bin"
        flags = f"{options} {when_cores_suffice if ranks <= core_count() else ''} -np {ranks}"
        return [[str(programs / "mpiexec"), *flags.split(), str(programs / "python")]]

    return launch


def _missing_modules(*modules: str) -> str | None:
    absent = [module for module in modules if find_spec(module) is None]
    return f"install {' and '.join(absent)}" if absent else None


def _missing_peer(peer: str) -> str | None:
    return None if peers.is_installed(peer) else "run `python -m benchmarks.peers`"


_HYDRA_LOCAL = "-launcher fork -hosts 127.0.0.1"

ROUNDEL = Entrant(
    "roundel",
    "Roundel",
    ("horovod_api.HorovodTorchApi", "roundel.torch"),
    _roundel_run,
    _missing_modules("roundel", "torch"),
    trains=True,
)
ROUNDEL_NUMPY = Entrant(
    "roundel-numpy",
    "Roundel (NumPy)",
    ("horovod_api.HorovodApi", "roundel"),
    _roundel_run,
    _missing_modules("roundel"),
)
OPEN_MPI = Entrant(
    "openmpi",
    "Open MPI",
    ("mpi.Mpi",),
    # It binds ranks to cores by itself, and yields while waiting when they outnumber the cores.
    _mpiexec("openmpi", "--allow-run-as-root --oversubscribe"),
    _missing_peer("openmpi"),
)
MPICH = Entrant(
    "mpich",
    "MPICH",
    ("mpi.Mpi",),
    _mpiexec("mpich", _HYDRA_LOCAL, when_cores_suffice="-bind-to core"),
    _missing_peer("mpich"),
)
INTEL_MPI = Entrant(
    "intelmpi",
    "Intel MPI",
    ("mpi.Mpi",),
    _mpiexec("intelmpi", _HYDRA_LOCAL),
    _missing_peer("intelmpi"),
    environment={"I_MPI_ROOT": str(peers.environment_of("intelmpi")), "I_MPI_FABRICS": "shm"},
)
GLOO = Entrant(
    "gloo", "Gloo", ("gloo.Gloo",), _process_per_rank, _missing_modules("torch"), trains=True
)
HOROVOD = Entrant(
    "horovod",
    "Horovod",
    ("horovod_api.HorovodTorchApi", "horovod.torch"),
    # Unbound, as horovodrun leaves it: each rank has a second, communicating thread.
    _mpiexec("horovod", _HYDRA_LOCAL),
    _missing_peer("horovod"),
    trains=True,
    # An inherited path could put Roundel's `horovod` aliases in the real one's place.
    environment={"PYTHONPATH": "", "PYTHONNOUSERSITE": "1"},
)

ENTRANTS = [ROUNDEL, ROUNDEL_NUMPY, OPEN_MPI, MPICH, INTEL_MPI, GLOO, HOROVOD]
