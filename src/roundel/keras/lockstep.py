"""Keeps the ranks in step through `fit`.

The ranks meet before and after the batches of each epoch, and when `fit` ends. A rank whose batches
are done joins first, so that one with more of them is not left waiting for its gradients.
"""

import enum
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from roundel import objects
from roundel.collectives import join
from roundel.errors import MismatchError
from roundel.keras import editions
from roundel.keras.callback_base import Callback, Logs
from roundel.keras.state import SharedState, distributed_optimizers_of, optimizers_of
from roundel.runtime import state

Result = TypeVar("Result")

# TensorFlow and JAX hand on the text of the engine's errors, but not their class.
_REFUSED_BY_JOIN = "a joined rank takes part only in"
_EVEN_OUT = "Give every rank equally many batches, for example with steps_per_epoch."


class _Place(enum.Enum):
    EPOCH_BEGINS = enum.auto()
    BATCHES_DONE = enum.auto()
    NEEDS_PEERS = enum.auto()  # Its next batch has an operation that a joined rank cannot serve.
    FIT_ENDS = enum.auto()


def is_wanted(model: Any, callbacks: Sequence[Any]) -> bool:
    """Whether all ranks of the job are in this `fit`. Only then can they join."""
    if not state.is_initialized() or state.size() == 1:
        return False
    if optimizers := distributed_optimizers_of(model):
        sets = [optimizer._recipe.options.process_set for optimizer in optimizers]
        return all(members.size() == state.size() for members in sets)
    return any(isinstance(each, Callback) and each._is_collective for each in callbacks)


class Lockstep(Callback):
    """It comes first among the callbacks, so the others see ranks that agree."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        super().__init__()
        self._supports_tf_logs = True
        self._companions = [each for each in callbacks if isinstance(each, Callback)]
        self._epoch = 0
        self._batches = 0
        self._in_batches = False

    def supervise(self, fit: Callable[[], Result]) -> Result:
        try:
            result = fit()
        except Exception as error:
            if self._in_batches and _REFUSED_BY_JOIN in str(error):
                self._finish_batches(_Place.NEEDS_PEERS)
            raise
        if distributed_optimizers_of(self.model):
            self._warn_of_drift()
        return result

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._go_on_together(_Place.EPOCH_BEGINS)
        self._epoch, self._batches, self._in_batches = epoch + 1, 0, True

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1

    def on_test_begin(self, logs: Logs = None) -> None:
        self._finish_batches(_Place.BATCHES_DONE)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._finish_batches(_Place.BATCHES_DONE)

    def on_train_end(self, logs: Logs = None) -> None:
        self._go_on_together(_Place.FIT_ENDS)

    def _go_on_together(self, place: _Place) -> None:
        places = objects.allgather_object(place, "keras.fit")
        if len(set(places)) > 1:
            raise MismatchError(
                f"fit ended after epoch {self._epoch} on {_ranks_at(places, _Place.FIT_ENDS)}, but "
                f"goes on on {_ranks_at(places, _Place.EPOCH_BEGINS)}. Give all ranks the same "
                "epochs, and put MetricAverageCallback before EarlyStopping so that they decide "
                "alike."
            )

    def _finish_batches(self, place: _Place) -> None:
        if not self._in_batches:
            return
        self._in_batches = False
        # Reading the counts also waits for a step that JAX has only dispatched so far.
        steps = [] if place is _Place.NEEDS_PEERS else self._steps_taken()
        join()
        reports = objects.allgather_object((place, (self._batches, steps)), "keras.batches")
        places, progress = zip(*reports, strict=True)
        if _Place.NEEDS_PEERS in places:
            raise MismatchError(
                f"Epoch {self._epoch} ran out of batches on "
                f"{_ranks_at(places, _Place.BATCHES_DONE)}, and the others cannot go on alone, "
                f"since they have sparse gradients or other data to exchange. {_EVEN_OUT}"
            )
        if min(progress) != max(progress):
            self._catch_up([r for r, each in enumerate(progress) if each == max(progress)])

    def _steps_taken(self) -> list[int]:
        edition = editions.of(self.model)
        inner = map(edition.innermost, optimizers_of(self.model))
        counts = [getattr(optimizer, "_iterations", None) for optimizer in inner]
        return [0 if count is None else int(edition.read(count)) for count in counts]

    def _catch_up(self, leaders: list[int]) -> None:
        uneven = f"By the end of epoch {self._epoch}, {_listed(leaders)} had taken more steps"
        # Otherwise nothing here knows which variables are local.
        if not distributed_optimizers_of(self.model):
            raise MismatchError(f"{uneven} than the others. {_EVEN_OUT}")
        self._shared_state().broadcast(leaders[0])
        _warn(
            f"{uneven} than the others, which added zeros to those and now have the weights of "
            f"rank {leaders[0]}. {_EVEN_OUT}"
        )

    def _warn_of_drift(self) -> None:
        checksum = 0
        for value in self._shared_state().trainable_values():
            checksum = zlib.crc32(np.asarray(value).tobytes(), checksum)
        checksums = objects.allgather_object(checksum, "keras.checksum")
        if drifted := [r for r, each in enumerate(checksums) if each != checksums[0]]:
            _warn(
                f"After fit, the weights on {_listed(drifted)} differ from those on rank 0. Pass "
                "BroadcastGlobalVariablesCallback, and put MetricAverageCallback before callbacks "
                "that act on metrics, such as ReduceLROnPlateau and EarlyStopping."
            )

    def _shared_state(self) -> SharedState:
        local = [variable for each in self._companions for variable in each._local_variables]
        return SharedState(self.model, local)


def _warn(message: str) -> None:
    if state.rank() == 0:
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _ranks_at(places: Sequence[_Place], place: _Place) -> str:
    return _listed([rank for rank, each in enumerate(places) if each is place])


def _listed(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
