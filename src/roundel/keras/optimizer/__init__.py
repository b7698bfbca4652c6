"""Wraps Keras' optimizers.

`wrapping` makes a subclass of the program's optimizer class, with the methods of `keras3` or
`keras2` in front. `common` holds what those two share.
"""

from typing import Any

from roundel.compression import NoneCompressor
from roundel.exchange import Groups, Options, checked_passes, chosen_groups
from roundel.keras.optimizer.common import DEFAULT_NAME, Recipe
from roundel.keras.optimizer.wrapping import distribute
from roundel.reduce_ops import Average, Sum
from roundel.runtime.process_sets import ProcessSet, global_process_set


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Return an optimizer like `optimizer` that steps on the gradients of all ranks.

    Args:
        optimizer: Shares its settings and state with the result. Use the result.
        name: What errors and stall reports call its operations.
        device_dense: Where TensorFlow places the reductions of dense gradients.
        device_sparse: The same for `IndexedSlices`.
        compression: How dense gradients travel.
        sparse_as_dense: Convert sparse gradients to dense ones first.
        gradient_predivide_factor: An average divides by this before the sum, and less after it.
        op: `Average` or `Sum`.
        backward_passes_per_step: Gradients add up locally, and every so many are applied.
        average_aggregated_gradients: Divide their sum by that number.
        num_groups: Deprecated; use `groups`.
        groups: On TensorFlow, how many buckets to form, or lists of variables that each make one.
        process_set: The ranks to reduce over. On the others the optimizer is local.
        scale_local_gradients: Divide the gradients of local variables by the set's size.
    """
    if op not in (Average, Sum):
        raise ValueError(f"A Keras optimizer takes op=Average or op=Sum, not op={op}.")
    options = Options(
        compression,
        op,
        gradient_predivide_factor if op == Average else 1.0,
        chosen_groups(groups, num_groups),
        process_set,
        sparse_as_dense,
        scale_local_gradients,
    )
    passes = checked_passes(backward_passes_per_step)
    recipe = Recipe(
        options,
        name or DEFAULT_NAME,
        device_dense,
        device_sparse,
        passes,
        average_aggregated_gradients,
    )
    return distribute(optimizer, recipe)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """`DistributedOptimizer` that leaves `local_layers`, a layer or several, to each rank."""
    wrapped = DistributedOptimizer(
        optimizer,
        name,
        device_dense,
        device_sparse,
        compression,
        sparse_as_dense,
        gradient_predivide_factor,
        op,
        backward_passes_per_step,
        average_aggregated_gradients,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    wrapped._reducer.exchange.register_local_layers(local_layers)
    return wrapped
