"""What a run measured, and the statistics that are taken from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, quantiles


@dataclass(frozen=True)
class Timings:
    lane: str
    seconds: list[float]  # Per call, one for each round.
    calls_per_turn: int
    baseline: str | None = None


@dataclass(frozen=True)
class RowResult:
    suite: str
    name: str
    timings: list[Timings]

    def seconds_of(self, lane: str | None) -> list[float] | None:
        return next((timings.seconds for timings in self.timings if timings.lane == lane), None)

    def ratio(self, lane: str | None, to: str) -> "Spread | None":
        """The time of `lane` over that of `to`, or None unless both ran."""
        numerators, denominators = self.seconds_of(lane), self.seconds_of(to)
        return paired_ratio(numerators, denominators) if numerators and denominators else None


@dataclass(frozen=True)
class Results:
    machine: str
    ranks: int
    rounds: int
    versions: dict[str, dict[str, str]]  # By entrant, then by package.
    absent: dict[str, str]  # By entrant: what to do about it.
    rows: list[RowResult]


@dataclass(frozen=True)
class Spread:
    lower_quartile: float
    median: float
    upper_quartile: float


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Spread:
    """Divide round by round, so that a slow spell of the machine cancels out."""
    ratios = [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]
    lower, _, upper = quantiles(ratios, n=4, method="inclusive")
    return Spread(lower, median(ratios), upper)
