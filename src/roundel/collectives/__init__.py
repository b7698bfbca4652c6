"""The collectives, written once. A framework supplies only the conversions of `Adapter`."""

from roundel.collectives.control import barrier, join, poll, synchronize
from roundel.collectives.interface import Collectives

__all__ = ["Collectives", "barrier", "join", "poll", "synchronize"]
