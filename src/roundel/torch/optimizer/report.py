"""What a rank tells its peers in a round, and what follows from all the reports together."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from roundel.errors import MismatchError
from roundel.reduce_ops import Max
from roundel.runtime import state
from roundel.runtime.process_sets import ProcessSet
from roundel.torch import ops
from roundel.torch.optimizer.cohort import Cohort
from roundel.torch.optimizer.slot import Slot

# A report has these flags for each parameter of a cohort. They are plain integers, as an enum's
# operators would be most of the cost of a round.
WANTED = 1 << 0  # This rank has a local part and asks for it to be reduced.
SPARSE = 1 << 1  # Its local part is sparse.
LAUNCHED = 1 << 2  # It has launched the parameter's bucket.
AGAIN = 1 << 3  # Backward has added more since then.
CONSUMED = 1 << 4  # The bucket holds this rank's only copy, so its result cannot be dropped.
SPOILED = 1 << 5  # What this rank launched is no longer its gradient.
REWRITTEN = 1 << 6  # Between two backward passes, it edited or zeroed the reduced part.
KEPT = 1 << 7  # It has a reduced part that it did not edit between passes.
AWAITED = 1 << 8  # It is in backward, so has yet to edit the gradient that this round gives it.
PREMATURE = 1 << 9  # It is past backward, and has edited its local part.
RETIRED = 1 << 10  # No optimizer holds the parameter any more.
FREED = 1 << 11  # The parameter itself is gone.
_BITS = 1 << np.arange(FREED.bit_length())

Report = dict[Cohort, list[int]]


def history_flag(slot: Slot, reduced: Tensor | None, in_backward: bool) -> int:
    """REWRITTEN, KEPT or neither, for a gradient that was reduced since the last meeting."""
    if in_backward:
        return KEPT if reduced is not None and slot.unchanged(reduced) else REWRITTEN
    if reduced is None:
        return 0
    # A rank that is ahead of its peers takes their gradient in the end, which is right unless it
    # has a share of its own to lose, or they have skipped the step because of an overflow.
    values = _values(reduced)
    return KEPT if (values.any() if slot.contributed else not values.isfinite().all()) else 0


def is_premature(slot: Slot, local: Tensor, read_snapshot: bool = True) -> bool:
    """Whether the program has edited what backward left, other than by zeroing it."""
    if not slot.dirty or slot.aside is not None:
        return False
    return slot.is_edited(local, read_snapshot) and bool(_values(local).any())


def _values(gradient: Tensor) -> Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def agree_on_cohorts(
    mine: Sequence[Cohort], known: Mapping[int, Cohort], process_set: ProcessSet
) -> list[Cohort]:
    """The cohorts that any rank is concerned with. Only allreduces serve when a rank has joined."""
    agreed: list[Cohort] = []
    keys = {cohort.key for cohort in mine}
    lacking = 0
    while True:
        message = torch.tensor([max(keys, default=0), lacking], device="cpu")
        ops.allreduce_(message, name="gradients.cohorts", op=Max, process_set=process_set)
        key, lacking = message.tolist()
        if lacking:
            whose = f" that holds {agreed[-1].names[0]!r}" if agreed else ""
            raise MismatchError(
                f"Rank {lacking - 1} has no DistributedOptimizer like the one{whose} whose "
                "gradients another rank is reducing. On every rank, wrap the same optimizers "
                "equally often, with the same parameters (names, order, shapes and types), "
                "`groups` and `op`. To start over in these processes, drop the optimizers that "
                "differ, leave the `except` block, whose traceback holds them, and then call "
                "shutdown() and init()."
            )
        if not key:
            return agreed
        keys.discard(key)
        cohort = known.get(key)
        if cohort is None:
            lacking = state.rank() + 1
            agreed.clear()
        else:
            agreed.append(cohort)


def combine(report: Report, process_set: ProcessSet) -> tuple[Report, MismatchError | None]:
    """The flags that any rank has set, and the error to raise once the round is over."""
    if not report:
        return {}, None
    flags = np.array([flag for row in report.values() for flag in row])
    # One rank that set each flag, plus one, so that an error can name it.
    setters = ((flags[:, None] & _BITS) != 0).astype(np.int32) * (state.rank() + 1)
    ops.allreduce_(
        torch.from_numpy(setters), name="gradients.report", op=Max, process_set=process_set
    )
    combined: Report = {}
    error = None
    start = 0
    for cohort in report:
        rows = setters[start : start + len(cohort.slots)]
        start += len(rows)
        combined[cohort] = ((rows > 0) @ _BITS).tolist()
        for name, union, row in zip(cohort.names, combined[cohort], rows, strict=True):
            if union & FREED and union & (WANTED | LAUNCHED):
                raise MismatchError(
                    f"Rank {_setter(row, FREED)} has freed the parameter {name!r}, whose gradient "
                    "another rank is reducing. Keep a model on every rank while any rank trains it."
                )
            if error is None and union & (SPOILED | REWRITTEN | PREMATURE):
                error = _conflict(name, union, row)
    return combined, error


def _setter(row: np.ndarray, flag: int) -> int:
    return int(row[flag.bit_length() - 1]) - 1


def _conflict(name: str, union: int, row: np.ndarray) -> MismatchError | None:
    """Why the ranks' gradients of this parameter cannot add up to that of one process, if so."""
    if union & RETIRED:
        return None
    if union & SPOILED and union & CONSUMED:
        return MismatchError(
            f"Backward failed on rank {_setter(row, SPOILED)} after it had sent the gradient of "
            f"{name!r}, which rank {_setter(row, CONSUMED)} has now received. Call zero_grad() and "
            "repeat the step on every rank, or set ROUNDEL_WAIT_IN_BACKWARD=0."
        )
    if union & REWRITTEN and union & KEPT:
        return MismatchError(
            f"Rank {_setter(row, REWRITTEN)} zeroed or edited the reduced gradient of {name!r} and "
            f"ran backward again, but rank {_setter(row, KEPT)} did not. When ranks run different "
            "backward passes, zero gradients before the first, and call optimizer.synchronize() on "
            "every rank before clipping or GradScaler; or set ROUNDEL_WAIT_IN_BACKWARD=0."
        )
    if union & PREMATURE and union & AWAITED:
        return MismatchError(
            f"Rank {_setter(row, PREMATURE)} edited the gradient of {name!r} before it was "
            "reduced, having run fewer than backward_passes_per_step passes, unlike rank "
            f"{_setter(row, AWAITED)}. Call optimizer.synchronize() on every rank before editing."
        )
    return None
