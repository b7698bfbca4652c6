"""A `tf.GradientTape` whose gradients cover all ranks."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from roundel.compression import NoneCompressor
from roundel.exchange import Groups, Options, chosen_groups
from roundel.reduce_ops import Average
from roundel.runtime.process_sets import ProcessSet, global_process_set
from roundel.tensorflow.exchange import TensorFlowExchange

Pairs = list[tuple[Any, Any]]


class DistributedTape(tf.GradientTape):
    """It shares all of the wrapped tape's state, so either can be entered, left or asked."""

    __slots__ = ("_exchange", "_wrapped")

    def __init__(self, wrapped: tf.GradientTape, exchange: TensorFlowExchange) -> None:
        if not isinstance(wrapped, tf.GradientTape):
            raise TypeError(f"Expected a tf.GradientTape, not {type(wrapped)}.")
        self.__dict__ = vars(wrapped)  # type: ignore[misc]  # The base class has one.
        # Wrapping again replaces the options. It does not reduce twice.
        self._wrapped: Any = wrapped._wrapped if isinstance(wrapped, DistributedTape) else wrapped
        self._exchange = exchange

    def register_local_source(self, source: Any) -> None:
        """Do not reduce this variable's gradient."""
        self._exchange.register_local(source)

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """The reduced gradients, in the structure of `sources`. None must be None on all ranks.

        With `use_generic_names`, name scopes may differ between the ranks.
        """
        variables = tf.nest.flatten(sources)
        # Through the class, because a program may have patched `gradient` in the shared state.
        local = type(self._wrapped).gradient(
            self._wrapped, target, variables, output_gradients, unconnected_gradients
        )
        # Some gradients need no batch. A step that fails for want of one must not send them.
        losses = [loss for loss in tf.nest.flatten(target) if tf.is_symbolic_tensor(loss)]
        with tf.control_dependencies(losses):
            reduced = self._allreduce_grads(local, variables, use_generic_names)
        self._exchange.remember(reduced, variables)
        return tf.nest.pack_sequence_as(sources, reduced)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[Pairs, Pairs]:
        """`(variable, gradient)` pairs: those of the local sources, and those of the others."""
        variables = tf.nest.flatten(sources)
        gradients = self.gradient(
            target, variables, output_gradients, use_generic_names=use_generic_names
        )
        identities = self._exchange.local_identities()
        local: Pairs = []
        shared: Pairs = []
        for pair in zip(variables, gradients, strict=True):
            (local if self._exchange.identity(pair[0]) in identities else shared).append(pair)
        return local, shared

    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's own."""
        return self._wrapped.jacobian(*args, **kwargs)

    def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's own."""
        return self._wrapped.batch_jacobian(*args, **kwargs)

    def _allreduce_grads(
        self, grads: list[Any], vars: list[Any], use_generic_names: bool = False
    ) -> list[Any]:
        return self._exchange.with_generic_names(use_generic_names).reduce(grads, vars, "gradients")


def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> DistributedTape:
    """Wrap a tape, before or after it has recorded, so that `gradient` reduces over the ranks.

    Args:
        gradtape: The tape.
        device_dense: Where to place the reductions of dense gradients.
        device_sparse: The same for `IndexedSlices`.
        compression: How dense gradients travel.
        sparse_as_dense: Convert `IndexedSlices` to dense tensors first.
        op: How gradients are combined.
        gradient_predivide_factor: Divide by this before the sum, and by that much less after it.
        num_groups: Deprecated; use `groups`.
        groups: How many buckets to form, or lists of variables that each make one.
        process_set: The ranks to reduce over. On the others, gradients stay as they are.
        scale_local_gradients: Divide the gradients of local sources by the set's size.
    """
    options = Options(
        compression,
        op,
        gradient_predivide_factor,
        chosen_groups(groups, num_groups),
        process_set,
        sparse_as_dense,
        scale_local_gradients,
    )
    return DistributedTape(gradtape, TensorFlowExchange(options, device_dense, device_sparse))


def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Iterable[Any] | Any = None,
    scale_local_gradients: bool = True,
) -> DistributedTape:
    """`DistributedGradientTape` that does not reduce the gradients of `local_layers`."""
    tape = DistributedGradientTape(
        gradtape,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        groups=chosen_groups(groups, num_groups),
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    tape._exchange.register_local_layers(local_layers)
    return tape
