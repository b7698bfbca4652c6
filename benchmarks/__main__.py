"""Race Roundel against MPI, Horovod and the frameworks' own ways, taking turns in one run.

Install the peers first with `python -m benchmarks.peers`. The report goes to stdout, as Markdown.
"""

import argparse
import json
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from benchmarks.entrants import ENTRANTS, Entrant
from benchmarks.job import EntrantError, running
from benchmarks.machine import describe_machine
from benchmarks.race import race
from benchmarks.report import render
from benchmarks.results import Results, RowResult
from benchmarks.rows import ROWS, SUITES, Row

DEFAULT_ROUNDS = 9
QUICK_ROUNDS = 3
QUICK_TURN_SHARE = 0.25


def _two_or_more(text: str) -> int:
    if not text.isdigit() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 2, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for flag, choices in {
        "--suites": list(SUITES),
        "--rows": list(dict.fromkeys(row.name for row in ROWS)),
        "--entrants": [entrant.key for entrant in ENTRANTS],
    }.items():
        summary = f"any of {', '.join(choices)} (default: all)"
        parser.add_argument(
            flag, nargs="+", choices=choices, default=choices, metavar="NAME", help=summary
        )
    parser.add_argument("--ranks", type=_two_or_more, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=_two_or_more, help=f"default: {DEFAULT_ROUNDS}")
    parser.add_argument(
        "--quick", action="store_true", help=f"{QUICK_ROUNDS} rounds of short turns: rough figures"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save every turn's time")
    return parser


def _run(rows: list[Row], entrants: list[Entrant], options: argparse.Namespace) -> Results:
    rounds = options.rounds or (QUICK_ROUNDS if options.quick else DEFAULT_ROUNDS)
    turn_share = QUICK_TURN_SHARE if options.quick else 1
    present = [entrant for entrant in entrants if not entrant.missing]
    lanes = {row: [lane for entrant in present for lane in row.lanes(entrant)] for row in rows}
    starters = {lane.entrant.key: lane.entrant for row in rows for lane in lanes[row]}
    started = time.monotonic()

    def announce(activity: str) -> None:
        print(f"[{time.monotonic() - started:4.0f} s] {activity}", file=sys.stderr, flush=True)

    with ExitStack() as cleanup:
        jobs = {}
        for entrant in starters.values():
            announce(f"starting {entrant.title}")
            jobs[entrant.key] = cleanup.enter_context(running(entrant, options.ranks))
        measured = []
        for number, row in enumerate(rows, 1):
            announce(f"row {number} of {len(rows)}: {row.suite} {row.name}")
            timings = race(lanes[row], jobs, rounds, row.turn_seconds * turn_share)
            measured.append(RowResult(row.suite, row.name, timings))
    announce("done")
    versions = {entrant.title: jobs[entrant.key].versions for entrant in present}
    absent = {entrant.title: entrant.missing for entrant in entrants if entrant.missing}
    return Results(describe_machine(), options.ranks, rounds, versions, absent, measured)


def _unwind_on_signals() -> None:
    """Frozen jobs cannot notice that we are gone, so every request to stop acts as Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    rows = [row for row in ROWS if row.suite in options.suites and row.name in options.rows]
    entrants = [e for e in ENTRANTS if e.key in options.entrants and any(r.lanes(e) for r in rows)]
    rows = [row for row in rows if any(row.lanes(e) for e in entrants if not e.missing)]
    for entrant in entrants:
        if entrant.missing:
            print(f"{entrant.title} is absent: {entrant.missing}", file=sys.stderr)
    if not rows:
        parser.error("no installed entrant has a row in this selection")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")

    _unwind_on_signals()
    try:
        results = _run(rows, entrants, options)
    except EntrantError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    print(render(results))
    if options.json:
        options.json.write_text(json.dumps(asdict(results), indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
