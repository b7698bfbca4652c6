"""Decides which tensors travel together. Every rank must reach the same answer alone."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def split_list(l: Sequence[Item], n: int) -> list[Sequence[Item]]:  # noqa: E741 (Horovod's name)
    """Cut `l` into `n` consecutive slices, of which the first `len(l) % n` are one longer."""
    length, longer = divmod(len(l), n)
    starts = [part * length + min(part, longer) for part in range(n + 1)]
    return [l[starts[part] : starts[part + 1]] for part in range(n)]


def plan_buckets(
    sizes: Sequence[int], limit: int, groups: Sequence[Sequence[int]] = ()
) -> list[list[int]]:
    """Partition the indices of `sizes` (bytes, in the model's order) into buckets.

    Each non-empty group is a bucket as it stands. The other tensors are packed from last to
    first, the order in which backward produces gradients, into buckets of at most `limit` bytes.
    A larger tensor has a bucket to itself.
    """
    buckets = [list(group) for group in groups if group]
    grouped = {index for group in groups for index in group}
    room = -1
    for index in reversed(range(len(sizes))):
        if index in grouped:
            continue
        if sizes[index] > room:
            buckets.append([])
            room = limit
        buckets[-1].append(index)
        room -= sizes[index]
    return buckets
