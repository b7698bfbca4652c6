"""Which rank is to blame for a failed job, and how to say so."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from roundel.runtime.rendezvous import name_ranks


@dataclass(frozen=True)
class Failure:
    rank: int
    pid: int
    returncode: int  # Negative for a signal, as in subprocess.
    followers: Sequence[int]  # The ranks that failed after it, before the job was stopped.
    stderr_tail: Sequence[str]

    @property
    def status(self) -> int:
        """As a shell reports it."""
        return self.returncode if self.returncode > 0 else 128 - self.returncode

    def describe(self) -> str:
        text = f"rank {self.rank} (pid {self.pid}) failed first: it {ending(self.returncode)}."
        if self.returncode == -signal.SIGKILL:
            text += " If nobody killed it, the system probably ran out of memory."
        if self.followers:
            text += f" Then {name_ranks(self.followers)} failed."
        if self.stderr_tail:
            text += " The end of its stderr:" + "".join(f"\n    {x}" for x in self.stderr_tail)
        return text


def ending(returncode: int) -> str:
    """Finish the sentence "rank 1 ..."."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"


def suspects(departures: Sequence[int], returncodes: Mapping[int, int]) -> list[int]:
    """The ranks that may have failed first, earliest first. Empty while none has failed.

    A rank with an uncaught exception leaves the job well before its interpreter has exited. Its
    peers fail as soon as it leaves, and may exit sooner. So the order of departure counts, and a
    rank that left before the first known failure is a suspect for as long as it runs. The last
    in the list is that known failure.
    """
    running = []
    for rank in departures:
        if rank not in returncodes:
            running.append(rank)
        elif returncodes[rank] != 0:
            return [*running, rank]
    return []
