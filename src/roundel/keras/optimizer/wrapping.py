"""Gives an optimizer a subclass of its own class, which Keras saves as if it were that class."""

import copy
import importlib
from typing import Any

from roundel.keras import editions
from roundel.keras.editions import Edition
from roundel.keras.optimizer.common import Distributed, Recipe, Reducer

# Clients recognise a wrapped optimizer by the start of this.
_MODULE = "horovod._keras"


def distribute(optimizer: Any, recipe: Recipe) -> Any:
    """A new object on the same attributes. Wrapping again replaces the recipe."""
    edition = editions.of(optimizer)
    if not edition.is_optimizer(optimizer):
        raise TypeError(
            f"Expected a Keras optimizer, not {optimizer!r}. Create it first, as in "
            "keras.optimizers.Adam(). Other frameworks' optimizers have a DistributedOptimizer in "
            "their own module."
        )
    if edition.scales_loss(optimizer):
        attribute = "_optimizer" if edition.is_keras_2 else "inner_optimizer"
        vars(optimizer)[attribute] = distribute(optimizer.inner_optimizer, recipe)
        adopt_scaler(optimizer)
        optimizer._reducer.front = optimizer
        return optimizer
    refuse_wrapped_parts(optimizer)
    methods = _methods_of(edition)

    def blank(cls: Any, *args: Any, **kwargs: Any) -> Any:
        # Also for `from_config`, so that an optimizer cloned through its class still reduces.
        instance = object.__new__(cls)
        object.__setattr__(instance, "_reducer", Reducer(recipe, edition.backend, instance))
        return instance

    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        self._plain_methods().__init__(*args, **kwargs)
        methods.prepare(self)

    # The slot keeps the reducer out of the attributes that the original shares.
    members = {"__slots__": ("_reducer",), "__new__": blank, "__init__": initialize}
    wrapped = blank(_subclass(optimizer, methods.Stepper, recipe, __module__=_MODULE, **members))
    object.__setattr__(wrapped, "__dict__", vars(optimizer))
    methods.prepare(wrapped)
    return wrapped


def adopt_scaler(scaler: Any) -> None:
    """Change a `LossScaleOptimizer` in place, to work with the wrapped optimizer inside it."""
    adopted = _subclass(
        scaler,
        _methods_of(editions.of(scaler)).Scaler,
        scaler.inner_optimizer._recipe,
        # Keras 2's are not public, so a file finds them by their class's module.
        __module__=_plain_class(scaler).__module__,
        _reducer=property(lambda self: self.inner_optimizer._reducer),
    )
    object.__setattr__(scaler, "__class__", adopted)
    vars(scaler)["__module__"] = _MODULE


def refuse_wrapped_parts(optimizer: Any) -> None:
    if any(isinstance(part, Distributed) for part in getattr(optimizer, "optimizers", ())):
        raise ValueError(
            f"The optimizers in this {type(optimizer).__name__} are distributed. Leave them plain, "
            "and pass the whole to DistributedOptimizer."
        )


def _methods_of(edition: Edition) -> Any:
    return importlib.import_module(f"{__package__}.keras{2 if edition.is_keras_2 else 3}")


def _plain_class(optimizer: Any) -> type:
    return optimizer._plain if isinstance(optimizer, Distributed) else type(optimizer)


def _unwrapped(optimizer: Any) -> Any:
    plain = object.__new__(optimizer._plain)
    vars(plain).update(vars(optimizer))
    return plain


# The plain class makes the copy, in its own way, and that is wrapped again.
_COPYING = {
    "__copy__": lambda self: distribute(copy.copy(_unwrapped(self)), self._recipe),
    "__deepcopy__": lambda self, memo: distribute(
        copy.deepcopy(_unwrapped(self), memo), self._recipe
    ),
    "__reduce__": lambda self: (distribute, (_unwrapped(self), self._recipe)),
}


def _subclass(optimizer: Any, front: type, recipe: Recipe, **members: Any) -> type:
    edition, plain = editions.of(optimizer), _plain_class(optimizer)
    members |= {"__doc__": plain.__doc__, "_plain": plain, "_recipe": recipe, **_COPYING}
    wrapped = type(plain.__name__, (front, plain), members)
    _methods_of(edition).save_as_plain(wrapped, plain)
    utils = edition.keras.utils
    name = utils.get_registered_name(plain)
    if ">" in name:
        # The registry maps both ways. Only the way from class to name is to change.
        registry = utils.get_custom_objects()
        registered = registry.pop(name, plain)
        utils.register_keras_serializable(*name.rsplit(">", 1))(wrapped)
        registry[name] = registered
    return wrapped
