"""Registers the core's ops with TensorFlow. All that is private to TensorFlow is used here."""

from typing import Any

import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.python import _pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.framework import _pywrap_python_op_gen, op_def_registry

from roundel import _core

COLLECTIVE = "RoundelCollective"
QUERY = "RoundelQuery"


def _load() -> dict[str, Any]:
    """As `tf.load_op_library` does, TensorFlow writes the functions that call the ops."""
    _core.register_tensorflow_ops(_pywrap_tfe.__file__)
    ops = op_def_pb2.OpList(op=[op_def_registry.get(name) for name in (COLLECTIVE, QUERY)])
    functions: dict[str, Any] = {"__name__": __name__}
    exec(_pywrap_python_op_gen.GetPythonWrappers(ops.SerializeToString()), functions)
    return functions


_functions = _load()
collective_op = _functions["roundel_collective"]
query_op = _functions["roundel_query"]

# Our code has no Python control flow on tensors, and converting it would only slow each trace.
autograph_config.CONVERSION_RULES = (
    autograph_config.DoNotConvert("roundel"),
    *autograph_config.CONVERSION_RULES,
)


def run_independently(op: tf.Operation) -> None:
    """`tf.function` runs stateful ops in program order. Ranks whose orders differ would hang."""
    if (manager := getattr(op.graph, "experimental_acd_manager", None)) is not None:
        manager.run_independently(op)


def is_compiling_with_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None
