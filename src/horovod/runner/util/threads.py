import contextlib
import threading
from collections.abc import Callable


def in_thread(
    target: Callable[..., object],
    args: tuple[object, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """Start `target(*args)` in a new thread. `silent` hides what it raises."""
    if not isinstance(args, tuple):
        raise ValueError(f"args must be a tuple, not {type(args)}. For one argument, pass (arg,).")

    def call() -> None:
        with contextlib.suppress(Exception) if silent else contextlib.nullcontext():
            target(*args)

    thread = threading.Thread(target=call, name=name, daemon=daemon)
    thread.start()
    return thread
