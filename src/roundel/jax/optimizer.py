"""An optax transformation whose gradients cover all ranks."""

import inspect
import weakref
from types import CodeType
from typing import Any

import jax

from roundel.compression import NoneCompressor
from roundel.exchange import Options, Reduced
from roundel.jax.exchange import JaxExchange
from roundel.jax.nesting import IS_IN_CACHE_KEY, is_reduced_in, reduced_in
from roundel.reduce_ops import Average
from roundel.runtime.process_sets import ProcessSet, global_process_set

# By a wrapper's `init` or `update`, that of the transformation which it wraps.
_wrapped: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


def DistributedOptimizer(
    optimizer: Any,
    *,
    compression: Any = NoneCompressor,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Wrap an optax transformation so that `update` first reduces the gradients over the ranks.

    Wrap the whole of it, so that clipping and checks for overflow see the same gradients on every
    rank. The state is the wrapped transformation's own, and extra arguments are passed on.

    Args:
        optimizer: A `GradientTransformation` or a `MultiSteps`. Wrapping a result again replaces
            its options. A wrapper of the same set deeper inside, as in a chain, averages.
        compression: How gradients travel.
        op: How they are combined.
        gradient_predivide_factor: Divide by this before the sum, and by that much less after it.
        process_set: The ranks that train together. Others keep their own gradients.
    """
    import optax  # Here, because the collectives work without it.

    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not all(callable(getattr(optimizer, part, None)) for part in ("init", "update")):
        raise TypeError(
            f"Expected an optax transformation, such as optax.adam(1e-3), not {optimizer!r}."
        )
    if (unwrapped := _unwrapped(optimizer.update)) is not optimizer.update:
        optimizer = optax.GradientTransformationExtraArgs(_unwrapped(optimizer.init), unwrapped)
    inner = optax.with_extra_args_support(optimizer)
    exchange = JaxExchange(
        Options(compression, op, gradient_predivide_factor, process_set=process_set)
    )

    nestings: set[bool] = set()

    def init(params: Any) -> Any:
        # It would skip the reduction on the one rank that overflowed, and put that out of step.
        if _is_called_from(optax.apply_if_finite(inner, 0).init.__code__):
            raise ValueError(
                "apply_if_finite would decide on each rank's own gradients. Nest them the other "
                "way: DistributedOptimizer(optax.apply_if_finite(optimizer, ...))."
            )
        if IS_IN_CACHE_KEY:
            return inner.init(params)
        # Checked here, because `update` is not called when JAX reuses its trace.
        is_nested = is_reduced_in(process_set)
        if op != Average and nestings - {is_nested}:
            raise ValueError(
                "This DistributedOptimizer is used both alone and inside another. JAX "
                f"{jax.__version__} cannot tell these apart under jit, and would apply `op` twice "
                "or not at all. Make a wrapper for each use, or install JAX 0.7.2 or later."
            )
        nestings.add(is_nested)
        with reduced_in(process_set):
            return inner.init(params)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        gradients, structure = jax.tree.flatten(updates)
        history = Reduced.PROBABLY if is_reduced_in(process_set) else Reduced.NO
        reduced = exchange.reduce(gradients, gradients, "gradients", [history] * len(gradients))
        layout: object  # JAX's stubs hide that layouts can be compared.
        leaves, layout = jax.tree_util.tree_flatten_with_path(params)
        if layout == structure:
            names = [f"params{jax.tree_util.keystr(path)}" for path, _ in leaves]
            reduced = exchange.watch_arrays(
                reduced, [leaf for _, leaf in leaves], names, "gradients"
            )
        with reduced_in(process_set):
            return inner.update(jax.tree.unflatten(structure, reduced), state, params, **extra_args)

    _wrapped[init], _wrapped[update] = inner.init, inner.update
    return optax.GradientTransformationExtraArgs(init, update)


def _unwrapped(function: Any) -> Any:
    return _wrapped.get(function, function) if inspect.isfunction(function) else function


def _is_called_from(code: CodeType) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None
