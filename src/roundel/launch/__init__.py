"""Start and supervise jobs. Nothing here imports a framework."""

from roundel.launch.api import run

__all__ = ["run"]
