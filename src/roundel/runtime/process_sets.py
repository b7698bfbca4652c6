"""Subsets of the ranks that run collectives among themselves."""

import operator
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from roundel import _core
from roundel.errors import MismatchError, NotInitializedError, UnregisteredSetError

GLOBAL_KEY = 0


class ProcessSet:
    """Some of the job's ranks. Register it through `init(process_sets=)` or `add_process_set`."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self.ranks: list[int] = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError(
                f"A ProcessSet takes an iterable of ranks, not {ranks_or_comm!r}. MPI "
                "communicators are not supported in this release."
            ) from None
        self.process_set_id: int | None = None
        self.mpi_comm: object = None

    def size(self) -> int | None:
        """How many members it has, or None while it is not registered."""
        return None if self.process_set_id is None else len(_registry().ranks_of(self))

    def rank(self) -> int | None:
        """This process's position among the members, or None while it is not registered."""
        if self.process_set_id is None:
            return None
        registry = _registry()
        ranks = registry.ranks_of(self)
        if registry.rank not in ranks:
            raise ValueError(f"Rank {registry.rank} is not in {self}. Check included() first.")
        return ranks.index(registry.rank)

    def included(self) -> bool:
        """Whether this process is a member."""
        return _registry().rank in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


@dataclass
class _Entry:
    ranks: list[int]
    objects: list[ProcessSet]


class SetRegistry:
    """The process sets of one generation. All ranks change it together, so ids agree."""

    active: "SetRegistry | None" = None

    def __init__(self, engine: _core.Engine, rank: int, size: int) -> None:
        self.rank = rank
        # Ids are reused, as programs expect. The engine's keys never are.
        self.keys: dict[int | None, int] = {0: GLOBAL_KEY}
        self._engine = engine
        self._size = size
        self._entries = {0: _Entry(list(range(size)), [])}
        self._free_ids: deque[int] = deque()
        self._last_key = GLOBAL_KEY
        global_process_set.ranks = list(range(size))
        SetRegistry.active = self

    def key_of(self, process_set: ProcessSet) -> int:
        if not isinstance(process_set, ProcessSet):
            raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}.")
        if process_set.process_set_id not in self.keys:
            raise UnregisteredSetError(
                f"{process_set} is not registered. Pass it to init(process_sets=...) or "
                "add_process_set() on every rank first."
            )
        return self.keys[process_set.process_set_id]

    def ranks_of(self, process_set: ProcessSet) -> list[int]:
        self.key_of(process_set)
        return self._entries[process_set.process_set_id or 0].ranks

    def add(self, process_set: ProcessSet) -> None:
        ranks = process_set.ranks
        objection = self._objection_to(ranks)
        # Even a refusal is agreed, so that a rank whose list differs leaves nobody waiting.
        self._agree(_core.ADD_SET, GLOBAL_KEY if objection else self._last_key + 1, ranks)
        if objection:
            raise ValueError(objection)
        self._last_key += 1
        set_id = self._free_ids.popleft() if self._free_ids else len(self._entries)
        self.keys[set_id] = self._last_key
        self._entries[set_id] = _Entry(list(ranks), [])
        self.bind(process_set)

    def bind(self, process_set: ProcessSet) -> bool:
        """Make the object stand for the registered set with its ranks, if there is one."""
        for set_id, entry in self._entries.items():
            if entry.ranks == process_set.ranks:
                process_set.process_set_id = set_id
                if process_set is not global_process_set:
                    entry.objects.append(process_set)
                return True
        return False

    def remove(self, process_set: ProcessSet) -> bool:
        set_id = process_set.process_set_id
        if not set_id or set_id not in self._entries:
            return False
        self._agree(_core.REMOVE_SET, self.keys[set_id], self._entries[set_id].ranks)
        self._forget(set_id)
        self._free_ids.append(set_id)
        return True

    def close(self) -> None:
        for set_id in list(self._entries):
            self._forget(set_id)
        global_process_set.ranks = []
        SetRegistry.active = None

    def _forget(self, set_id: int) -> None:
        del self.keys[set_id]
        for process_set in self._entries.pop(set_id).objects:
            process_set.process_set_id = None

    def _objection_to(self, ranks: list[int]) -> str | None:
        if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= self._size:
            return (
                f"A process set needs one or more distinct ranks from 0 to {self._size - 1}, "
                f"not {ranks}."
            )
        for set_id, entry in self._entries.items():
            if entry.ranks == ranks:
                existing = f"process set {set_id}" if set_id else "global_process_set"
                return f"Ranks {ranks} already form {existing}. Use that one."
        return None

    def _agree(self, kind: int, key: int, ranks: list[int]) -> None:
        try:
            self._engine.submit(True, GLOBAL_KEY, [], [], kind, subject=key, numbers=ranks)
        except MismatchError as error:
            raise ValueError(str(error)) from None


def _registry() -> SetRegistry:
    if SetRegistry.active is None:
        raise NotInitializedError
    return SetRegistry.active
