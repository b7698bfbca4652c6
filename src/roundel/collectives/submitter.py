"""Carries a framework's tensors to the engine, and results back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from roundel import _core
from roundel.collectives.control import synchronize
from roundel.compression import NoneCompressor, wire_of
from roundel.reduce_ops import Sum
from roundel.runtime.process_sets import ProcessSet
from roundel.runtime.state import current

T = TypeVar("T")


class Call(NamedTuple):
    """A collective without its tensors and set: the last arguments of `Engine.submit`."""

    kind: int
    name: str | None
    grouped: bool = False
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    wire: str | None = None
    root: int = 0
    splits: Sequence[int] = ()


class LazyViewError(Exception):
    """The tensor's memory does not hold its values, so the core cannot write it."""


class Submitter(ABC, Generic[T]):
    @abstractmethod
    def export(self, tensor: T, writable: bool = False) -> object:
        """The tensor in a form that the core takes. May raise LazyViewError if `writable`."""

    @abstractmethod
    def empty_like(self, tensor: T) -> T: ...

    @abstractmethod
    def adopt(self, output: _core.Output, like: T) -> T:
        """A tensor of `like`'s type on the memory that the core allocated."""

    @abstractmethod
    def assign(self, target: T, values: T) -> None: ...

    @abstractmethod
    def from_counts(self, counts: list[int]) -> T:
        """An int32 vector."""

    def run(
        self, call: Call, process_set: ProcessSet, tensors: Sequence[T]
    ) -> tuple[list[T], list[int]]:
        """Block and return new tensors, with the rows that came from each member.

        A framework overrides this to make it differentiable.
        """
        operation, outputs = self._submit(True, call, process_set, tensors)
        rows = operation.received_rows() if call.kind in _RAGGED else []
        return outputs or self._adopt_all(operation, tensors), rows

    def run_compressed(
        self, call: Call, process_set: ProcessSet, tensors: Sequence[T], compression: Any
    ) -> list[T]:
        if compression is NoneCompressor or not tensors:
            return self.run(call, process_set, tensors)[0]
        if wire := wire_of(compression):
            return self.run(call._replace(wire=wire), process_set, tensors)[0]
        compressed, contexts = zip(*map(compression.compress, tensors), strict=True)
        results = self.run(call, process_set, compressed)[0]
        return list(map(compression.decompress, results, contexts))

    def start(self, call: Call, process_set: ProcessSet, tensors: Sequence[T]) -> int:
        """Return a handle whose result is new tensors."""
        operation, outputs = self._submit(False, call, process_set, tensors)

        def finish(done: _core.Handle) -> Any:
            results = outputs or self._adopt_all(done, tensors)
            if call.kind == _core.ALLTOALL:
                return results[0], self.from_counts(done.received_rows())
            return tuple(results) if call.grouped else results[0]

        return _new_handle(operation, finish, None)

    def run_in_place(self, call: Call, process_set: ProcessSet, tensors: tuple[T, ...]) -> None:
        try:
            _send(True, call, process_set, [self.export(t, True) for t in tensors], [])
        except LazyViewError:
            synchronize(self.start_in_place(call, process_set, tensors))

    def start_in_place(self, call: Call, process_set: ProcessSet, tensors: tuple[T, ...]) -> int:
        """Return a handle whose result is the tensors themselves."""
        result = tensors if call.grouped else tensors[0]
        try:
            exported = [self.export(tensor, True) for tensor in tensors]
        except LazyViewError:
            operation, outputs = self._submit(False, call, process_set, tensors)

            def write_back(_: _core.Handle) -> object:
                for tensor, output in zip(tensors, outputs, strict=True):
                    self.assign(tensor, output)
                return result

            return _new_handle(operation, write_back, None)
        return _new_handle(_send(False, call, process_set, exported, []), None, result)

    def _submit(
        self, blocking: bool, call: Call, process_set: ProcessSet, tensors: Sequence[T]
    ) -> tuple[_core.Handle, list[T]]:
        """Also returns the outputs, unless their size is known only after matching."""
        inputs = [self.export(tensor) for tensor in tensors]
        outputs = [self.empty_like(t) for t in tensors] if call.kind in _SAME_SHAPE else []
        exported = [self.export(output, True) for output in outputs]
        return _send(blocking, call, process_set, inputs, exported), outputs

    def _adopt_all(self, operation: _core.Handle, tensors: Sequence[T]) -> list[T]:
        return list(map(self.adopt, operation.outputs(), tensors))


_SAME_SHAPE = (_core.ALLREDUCE, _core.BROADCAST)
_RAGGED = (_core.ALLGATHER, _core.ALLTOALL)


def _send(
    blocking: bool, call: Call, process_set: ProcessSet, inputs: list[object], outputs: list[object]
) -> _core.Handle:
    runtime = current()
    key = runtime.sets.key_of(process_set)
    return runtime.engine.submit(blocking, key, inputs, outputs, *call)


def _new_handle(
    operation: _core.Handle, finish: Callable[[_core.Handle], Any] | None, result: object
) -> int:
    runtime = current()
    handle = next(runtime.handle_numbers)
    runtime.handles[handle] = (operation, finish, result)
    return handle
