"""Makes the ranks agree on gradients that the program has edited since they were reduced.

Clipping and unscaling do the same on every rank, which checksums confirm without moving a
gradient. Other edits depend on the rank, and a rank that received its gradients while already
waiting in `step` has missed the edits altogether.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from roundel.reduce_ops import Max, Sum
from roundel.runtime.process_sets import ProcessSet
from roundel.torch import ops
from roundel.torch.compression import Compression
from roundel.torch.optimizer.cohort import Method, digest
from roundel.torch.optimizer.slot import Slot
from roundel.torch.optimizer.transfer import ABSENT, agree_on_layouts, start_any

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(gradient: Tensor | None) -> int:
    """Even for a tensor, odd for None. An integer sum is exact, whatever its order and threads."""
    if gradient is None:
        return 1
    gradient = gradient.detach()
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        return checksum(gradient.indices()) + checksum(gradient.values())
    if gradient.is_complex():
        gradient = torch.view_as_real(gradient.resolve_conj())
    word = _WORDS[gradient.element_size()]
    return int(gradient.view(word).sum(dtype=word)) % (1 << 60) * 2


def fingerprint(slots: Sequence[Slot], thorough: bool) -> int:
    """A digest that differs between ranks if their gradients do.

    Unless `thorough`, it reads only the gradients that are known to be edited, and the smallest
    one. That one reveals a loop that edits them all through `.data`, which leaves no other trace.
    """
    sums = []
    smallest = None
    fewest = 0
    for slot in slots:
        gradient = slot.gradient
        if gradient is None or thorough or slot.suspect or not slot.unchanged(gradient):
            sums.append(checksum(gradient))
            continue
        sums.append(-1)
        elements = gradient.numel()
        if smallest is None or 0 < elements < fewest:
            smallest, fewest = gradient, elements
    return digest((sums, checksum(smallest)))


def reconcile(slots: Sequence[Slot], saw_edits: bool, process_set: ProcessSet) -> None:
    """Replace each gradient that differs by its mean over the ranks that `saw_edits`."""
    sums = torch.tensor([checksum(slot.gradient) for slot in slots])
    extremes = torch.stack([sums, -sums])
    ops.allreduce_(extremes, name="gradients.checksums", op=Max, process_set=process_set)
    differs = (extremes[0] != -extremes[1]).tolist()
    slots = [slot for slot, different in zip(slots, differs, strict=True) if different]
    if not slots:
        return

    counts = torch.tensor([saw_edits, 1])
    ops.allreduce_(counts, name="gradients.witnesses", op=Sum, process_set=process_set)
    witnesses, present = counts.tolist()
    if not witnesses:  # They have all joined since.
        saw_edits, witnesses = True, present
    method = Method(
        process_set, Sum, Compression.none, postscale=1 / witnesses, sparse_as_dense=True
    )
    name = "gradients.edited"
    parts = [slot.gradient if saw_edits else None for slot in slots]
    layouts = agree_on_layouts(name, parts, method)
    means = start_any(name, slots, parts, method)()
    for slot, layout, mean in zip(slots, layouts, means, strict=True):
        slot.gradient = None if layout == ABSENT else mean
