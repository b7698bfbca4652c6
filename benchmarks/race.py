"""The race for one row: check every lane's result, then let the lanes take turns."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from benchmarks.job import EntrantError, Job
from benchmarks.results import Timings
from benchmarks.rows import Lane

T = TypeVar("T")


def rotated(items: Sequence[T], steps: int) -> list[T]:
    steps %= len(items)
    return [*items[steps:], *items[:steps]]


def _prepare(job: Job, lane: Lane) -> None:
    digests = job.ask("prepare", lane=lane.title, workload=lane.workload, options=lane.options)
    if len(set(digests)) > 1:
        raise EntrantError(f"{lane.title} gave a wrong result: it differs between the ranks")


def _turn(job: Job, lane: Lane, calls: int) -> float:
    """Seconds per call on the slowest rank."""
    seconds: list[float] = job.ask("time", lane=lane.title, calls=calls)
    return max(seconds) / calls


def _calls_per_turn(job: Job, lane: Lane, turn_seconds: float) -> int:
    """Found by trial turns, which are also the warm-up."""
    calls = 1
    while True:
        # The better of two, or one hiccup would leave this lane with too short turns.
        per_call = min(_turn(job, lane, calls), _turn(job, lane, calls))
        if per_call * calls >= turn_seconds / 10:
            return max(1, round(turn_seconds / per_call))
        calls *= 8


def race(
    lanes: Sequence[Lane], jobs: Mapping[str, Job], rounds: int, turn_seconds: float
) -> list[Timings]:
    """`jobs` is keyed by entrant."""
    calls = {}
    for lane in lanes:
        _prepare(jobs[lane.entrant.key], lane)
        calls[lane.title] = _calls_per_turn(jobs[lane.entrant.key], lane, turn_seconds)
    seconds: dict[str, list[float]] = {lane.title: [] for lane in lanes}
    for round_index in range(rounds):
        for lane in rotated(lanes, round_index):
            seconds[lane.title].append(_turn(jobs[lane.entrant.key], lane, calls[lane.title]))
    for key in {lane.entrant.key for lane in lanes}:
        jobs[key].ask("release")
    return [
        Timings(lane.title, seconds[lane.title], calls[lane.title], lane.baseline) for lane in lanes
    ]
