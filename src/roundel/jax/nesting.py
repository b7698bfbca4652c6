"""Tells an optimizer's wrapper which wrappers around it have reduced its gradients already.

The answer decides what is traced, so it has to be part of the key of jit's cache. Otherwise a
jitted wrapper that is used both alone and inside another would sum twice, or not at all.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax

from roundel.runtime.process_sets import ProcessSet


class _UnkeyedContext:
    """For JAX before 0.7.2, which lets nobody add to that key."""

    def __init__(self, default: object) -> None:
        self._variable = ContextVar("reduced_in", default=default)

    @property
    def value(self) -> object:
        return self._variable.get()

    @contextlib.contextmanager
    def __call__(self, value: object) -> Iterator[None]:
        token = self._variable.set(value)
        try:
            yield
        finally:
            self._variable.reset(token)


_sets: Any = getattr(jax, "make_user_context", _UnkeyedContext)(())
IS_IN_CACHE_KEY = not isinstance(_sets, _UnkeyedContext)


def is_reduced_in(process_set: ProcessSet) -> bool:
    return process_set in _sets.value


@contextlib.contextmanager
def reduced_in(process_set: ProcessSet) -> Iterator[None]:
    with _sets((*_sets.value, process_set)):
        yield
