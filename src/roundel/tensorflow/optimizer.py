"""Wraps the optimizers of `tf.compat.v1.train`, and hands Keras' on."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from roundel.compression import NoneCompressor
from roundel.exchange import Groups, Options, checked_passes, chosen_groups
from roundel.reduce_ops import Adasum, Average
from roundel.runtime.process_sets import ProcessSet, global_process_set
from roundel.tensorflow.accumulation import Accumulator, Tally
from roundel.tensorflow.exchange import TensorFlowExchange

Pairs = Iterable[tuple[Any, Any]]


class _Wrapper(tf.compat.v1.train.Optimizer):
    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, exchange: TensorFlowExchange
    ) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer = optimizer
        self._exchange = exchange

    def register_local_var(self, var: Any) -> None:
        """Do not reduce this variable's gradient."""
        self._exchange.register_local(var)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Pairs:
        return list(self._optimizer.compute_gradients(*args, **kwargs))

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot_names(*args, **kwargs)

    def variables(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.variables(*args, **kwargs)

    def _trackable_children(self, *args: Any, **kwargs: Any) -> Any:
        return {**super()._trackable_children(*args, **kwargs), "optimizer": self._optimizer}


class _ReducingOptimizer(_Wrapper):
    """Reduces in `compute_gradients`, so that a program clips what all ranks agree on."""

    _agg_helper: Accumulator | None = None
    _due: tf.Tensor | None = (
        None  # Whether the last gradients that were computed are to be applied.
    )
    _has_reduced = False

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Pairs:
        gradients, variables = _unzipped(super().compute_gradients(*args, **kwargs))
        gradients = self._combine(gradients, variables, None)
        self._has_reduced = True
        return list(zip(gradients, variables, strict=True))

    def apply_gradients(
        self, grads_and_vars: Pairs, global_step: Any = None, name: str | None = None
    ) -> Any:
        gradients, variables = _unzipped(grads_and_vars)
        if not self._has_reduced:  # They come from `tf.gradients` or a tape.
            history = self._exchange.history(gradients, variables)
            gradients = self._combine(gradients, variables, history)
        pairs = list(zip(gradients, variables, strict=True))
        if self._due is None:
            return self._optimizer.apply_gradients(pairs, global_step=global_step, name=name)

        def apply() -> tf.Operation:
            return tf.group(self._optimizer.apply_gradients(pairs))

        with tf.control_dependencies([tf.cond(self._due, apply, tf.no_op)]):
            steps = [] if global_step is None else [global_step.assign_add(1)]
            return tf.group(steps, name=name)

    def _combine(self, gradients: list[Any], variables: list[Any], history: Any) -> list[Any]:
        def reduce(sums: list[Any]) -> list[Any]:
            return self._exchange.reduce(sums, variables, "gradients", history)

        if self._agg_helper is None:
            return reduce(gradients)
        self._due, gradients = self._agg_helper.add(gradients, variables, reduce)
        return gradients


class _AdasumOptimizer(_Wrapper):
    """Steps on local gradients, and every k-th step combines what the weights have changed by."""

    def __init__(self, passes: int, *args: Any) -> None:
        super().__init__(*args)
        self._passes = passes
        self._steps: Tally | None = None
        self._starts: dict[int, Tally] = {}

    def apply_gradients(
        self, grads_and_vars: Pairs, global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        local = self._exchange.local_identities()
        variables = [
            v for g, v in pairs if g is not None and self._exchange.identity(v) not in local
        ]
        starts = [self._start_of(variable) for variable in variables]
        self._steps = self._steps or Tally([], tf.int32, "adasum_steps")
        count = self._steps.count_to(self._passes)

        def remember() -> tf.Operation:
            return tf.group([s.assign(v) for s, v in zip(starts, variables, strict=True)])

        def combine() -> tf.Operation:
            changes = [v.read_value() - s for s, v in zip(starts, variables, strict=True)]
            combined = self._exchange.reduce(changes, variables, "changes")
            triples = zip(variables, starts, combined, strict=True)
            return tf.group([v.assign(s + change) for v, s, change in triples])

        with tf.control_dependencies(
            [tf.cond(tf.equal(count, 1 % self._passes), remember, tf.no_op)]
        ):
            stepped = self._optimizer.apply_gradients(pairs, global_step=global_step)
        with tf.control_dependencies([stepped]):
            return tf.group(tf.cond(tf.equal(count, 0), combine, tf.no_op), name=name)

    def _start_of(self, variable: Any) -> tf.Variable:
        identity = self._exchange.identity(variable)
        if identity not in self._starts:
            self._starts[identity] = Tally(variable.shape, variable.dtype, "delta_start")
        return self._starts[identity].variable


def _unzipped(pairs: Pairs) -> tuple[list[Any], list[Any]]:
    listed = list(pairs)
    return [gradient for gradient, _ in listed], [variable for _, variable in listed]


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wrap a v1 or a Keras optimizer so that it steps on the gradients of all ranks.

    It takes the arguments of `DistributedGradientTape`, and:

    Args:
        backward_passes_per_step: Gradients add up locally, and every so many are applied.
        average_aggregated_gradients: Divide their sum by that number.
        op: For a v1 optimizer also `Adasum`, which combines weight changes instead of gradients.
    """
    passes = checked_passes(backward_passes_per_step)
    options = Options(
        compression,
        op,
        gradient_predivide_factor,
        chosen_groups(groups, num_groups),
        process_set,
        sparse_as_dense,
        scale_local_gradients,
    )
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        from roundel import keras  # Here, because that package builds on this one.

        return keras.DistributedOptimizer(
            optimizer,
            name=name,
            device_dense=device_dense,
            device_sparse=device_sparse,
            backward_passes_per_step=passes,
            average_aggregated_gradients=average_aggregated_gradients,
            **vars(options),
        )
    exchange = TensorFlowExchange(options, device_dense, device_sparse)
    if op == Adasum:
        if average_aggregated_gradients:
            raise ValueError(
                "op=Adasum adds up no gradients. Leave out average_aggregated_gradients."
            )
        return _AdasumOptimizer(passes, optimizer, name, use_locking, exchange)
    wrapper = _ReducingOptimizer(optimizer, name, use_locking, exchange)
    if passes > 1:
        wrapper._agg_helper = Accumulator(exchange, passes, average_aggregated_gradients)
    return wrapper
