"""The collectives, written once. A framework supplies only the conversions of `Submitter`."""

from roundel.collectives.control import barrier, join, poll, synchronize
from roundel.collectives.interface import Collectives
from roundel.collectives.submitter import Call, LazyViewError

__all__ = ["Call", "Collectives", "LazyViewError", "barrier", "join", "poll", "synchronize"]
