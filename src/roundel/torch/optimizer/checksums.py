"""Notices edits through `.data` and by `GradScaler`, which leave a tensor's version alone."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_SMALL = 1024  # Elements that cost no more to read than a sample does to take.
_SAMPLES_PER_AXIS = 16
_PRIME = (1 << 61) - 1
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(gradient: Tensor | None) -> int:
    """Even for a tensor, odd for None."""
    if gradient is None:
        return 1
    gradient = gradient.detach()
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        return checksum(gradient.indices()) + checksum(gradient.values())
    # An integer sum is fast and exact, whatever its order and threads. But it wraps around, and so
    # misses a change to every sign or exponent of a round number of elements. A sample shows those.
    words = _words(gradient)
    total = int(words.sum(dtype=words.dtype)) if words.numel() > _SMALL else 0
    return (total + _crc(_sample(words))) % _PRIME * 2


@dataclass(frozen=True)
class Seal:
    """The checksum of enough of a gradient to show whether it has been scaled."""

    sampled: bool
    value: int

    def intact(self, gradient: Tensor) -> bool:
        return _crc(_sample(gradient) if self.sampled else gradient) == self.value


def seal_one(gradients: Sequence[Tensor]) -> tuple[int, Seal] | None:
    """The position and seal of the dense gradient that best betrays an edit of them all.

    That is the cheapest to read, except that zeros look the same after scaling.
    """
    by_size = sorted(range(len(gradients)), key=lambda position: gradients[position].numel())
    for sampled in (True, False):
        for position in by_size:
            values = _sample(gradients[position]) if sampled else gradients[position]
            if values.any():
                return position, Seal(sampled, _crc(values))
    return None


def _words(values: Tensor) -> Tensor:
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.view(_WORDS[values.element_size()])


def _crc(values: Tensor) -> int:
    return zlib.crc32(_words(values).numpy(force=True).tobytes())


def _sample(gradient: Tensor) -> Tensor:
    if gradient.numel() <= _SMALL:
        return gradient
    strides = (max(1, length // _SAMPLES_PER_AXIS) for length in gradient.shape)
    return gradient.detach()[tuple(slice(None, None, stride) for stride in strides)]
