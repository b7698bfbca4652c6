"""The calls that take no tensor."""

from typing import Any

from roundel import _core
from roundel.runtime.process_sets import GLOBAL_KEY, ProcessSet, global_process_set
from roundel.runtime.state import current


def poll(handle: int) -> bool:
    """Whether the operation has finished or failed, so that `synchronize` will not wait."""
    entry = current().handles.get(handle)
    if entry is None:
        raise ValueError(f"Handle {handle!r} is unknown, or has been synchronized already.")
    return entry[0].poll()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous operation and return its result. A used handle gives None."""
    handles = current().handles
    entry = handles.pop(handle, None)
    if entry is None:
        return None
    operation, finish, result = entry
    try:
        operation.wait()
    except BaseException:
        # Interrupted rather than failed: the program may wait for it again.
        if not operation.poll():
            handles[handle] = entry
        raise
    return result if finish is None else finish(operation)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return once all members have called this. Pending operations stay pending."""
    runtime = current()
    runtime.engine.submit(True, runtime.sets.key_of(process_set), [], [], _core.BARRIER)


def join(device: int = -1) -> int:
    """Say that this rank has run out of work, and wait until all have. Returns the last to join.

    Meanwhile it adds nothing to the others' allreduces; Average still divides by the full size.
    `device` is accepted for Horovod programs: no stand-in tensors are made, so none is needed.
    """
    return current().engine.submit(True, GLOBAL_KEY, [], [], _core.JOIN).last_rank()
