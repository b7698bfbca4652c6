from functools import partial
from typing import TYPE_CHECKING

from horovod._unreleased import refuse_attribute
from horovod.torch import compression as compression
from horovod.torch import functions as functions
from horovod.torch import mpi_ops as mpi_ops
from horovod.torch import optimizer as optimizer
from horovod.torch import sync_batch_norm as sync_batch_norm
from roundel.torch import *

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.
    __getattr__ = partial(refuse_attribute, __name__)
