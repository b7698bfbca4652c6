"""The compiled core. Private: it changes without notice."""

from collections.abc import Callable, Sequence
from typing import Any

ALLREDUCE: int
BROADCAST: int
ALLGATHER: int
ALLTOALL: int
REDUCESCATTER: int
BARRIER: int
JOIN: int
ADD_SET: int
REMOVE_SET: int

def simd_variants() -> list[str]: ...

class Output:
    @property
    def shape(self) -> list[int]: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...
    def to_dlpack(self) -> Any: ...

class Handle:
    def wait(self) -> None: ...
    def poll(self) -> bool: ...
    def is_held_up_by(self, set_key: int, name: str, /) -> bool: ...
    def outputs(self) -> list[Output]: ...
    def received_rows(self) -> list[int]: ...
    def last_rank(self) -> int: ...

class Engine:
    def __init__(
        self,
        rank: int,
        memory_fd: int,
        life_fds: Sequence[int],
        pids: Sequence[int],
        launcher_pid: int,
        crowded: bool,
        fusion_threshold: int,
        cache_capacity: int,
        stall_warning_seconds: float,
        stall_shutdown_seconds: float,
        peer_timeout_seconds: float,
        simd: str,
        single_copy: str,
        when_kept_waiting: Callable[[Handle], None],
    ) -> None: ...
    def submit(
        self,
        blocking: bool,
        set_key: int,
        inputs: list[object],
        outputs: list[object],
        kind: int,
        name: str | None = None,
        grouped: bool = False,
        op: int = ...,
        prescale: float = 1.0,
        postscale: float = 1.0,
        wire: str | None = None,
        subject: int = 0,
        numbers: Sequence[int] = (),
    ) -> Handle: ...
    def shut_down(self) -> None: ...
    def after_fork_in_child(self) -> None: ...
