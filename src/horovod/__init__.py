"""Roundel under Horovod's names, for existing programs. New ones import `roundel`."""

from horovod.runner import run
from roundel._version import HOROVOD_VERSION

__all__ = ["__version__", "run"]
__version__ = HOROVOD_VERSION
