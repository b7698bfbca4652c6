from functools import partial
from typing import TYPE_CHECKING

from horovod._unreleased import refuse_attribute
from horovod.tensorflow.keras import callbacks as callbacks
from roundel.keras import *

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.
    __getattr__ = partial(refuse_attribute, __name__)
