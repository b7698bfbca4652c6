"""What this build can do, as the questions that Horovod programs ask."""

from roundel.runtime import state


def gloo_built() -> bool:
    """True: Roundel's own transport fills Gloo's role, that of running without MPI."""
    return True


def gloo_enabled() -> bool:
    """True, as for `gloo_built`."""
    return True


def mpi_built() -> bool:
    return False


def mpi_enabled() -> bool:
    return False


def mpi_threads_supported() -> bool:
    raise ValueError("MPI is not in use. Check mpi_enabled() first.")


def nccl_built() -> int:
    """NCCL's version code, or 0 without NCCL."""
    return 0


def cuda_built() -> bool:
    return False


def rocm_built() -> bool:
    return False


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    """Refused: this release records no timeline."""
    state.current()
    raise NotImplementedError(
        f"This release records no timeline, so {file_path!r} would stay empty. Remove the call, "
        "or use the framework's profiler."
    )


def stop_timeline() -> None:
    """Does nothing, since no timeline can be running."""
    state.current()
