"""Roundel under Horovod's names, for existing programs. New ones import `roundel`."""

import roundel
from horovod.runner import run

__all__ = ["__version__", "run"]

# Programs compare this with Horovod's releases, some of them as text.
__version__ = f"0.28.1+roundel.{roundel.__version__}"
