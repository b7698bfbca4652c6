"""Draw the manual's plot from the results that `python -m benchmarks --json FILE` has saved."""

import argparse
import json
from pathlib import Path
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.entrants import GLOO, HOROVOD, MPIS, ROUNDEL, ROUNDEL_GROUP, TRAINING
from benchmarks.results import RowResult, Timings
from benchmarks.rows import DDP, SIZES, sharded


def _draw_allreduce(axes: Axes, rows: list[RowResult]) -> None:
    rows = [row for row in rows if row.suite == "allreduce" and row.name in SIZES]
    for entrant in (ROUNDEL, *MPIS, GLOO, HOROVOD):
        turns = {SIZES[row.name]: row.seconds_of(entrant.title) for row in rows}
        if micros := {size: median(seconds) * 1e6 for size, seconds in turns.items() if seconds}:
            width = 3 if entrant is ROUNDEL else 1
            axes.loglog(micros.keys(), micros.values(), ".-", label=entrant.title, linewidth=width)
    axes.set_xticks(list(SIZES.values()), list(SIZES))
    axes.set(title="Allreduce (lower is better)", ylabel="µs")
    axes.minorticks_off()
    axes.legend(loc="lower right", ncols=2, fontsize="small", columnspacing=0.8, handlelength=1.2)


def _draw_training(axes: Axes, rows: list[RowResult]) -> None:
    lanes = [sharded(ROUNDEL.title), ROUNDEL.title, ROUNDEL_GROUP.title]
    lanes += [sharded(DDP), DDP, HOROVOD.title]
    for row in (row for row in rows if row.suite == TRAINING):
        baselines = {timings.lane: timings.baseline for timings in row.timings}
        for lane in lanes:
            if spread := row.ratio(baselines.get(lane), to=lane):
                colour = "C0" if ROUNDEL.title in lane else "darkgray"
                bars = axes.barh(f"{row.name}: {lane}", spread.median, color=colour)
                axes.bar_label(bars, fmt="{:.0%}", padding=-32, color="white")
    axes.axvline(1, color="black", linewidth=0.5)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(title="Scaling efficiency (higher is better)")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plots", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    rows = [
        RowResult(row["suite"], row["name"], [Timings(**timings) for timings in row["timings"]])
        for row in json.loads(options.results.read_text())["rows"]
    ]
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_allreduce(left, rows)
    _draw_training(right, rows)
    figure.savefig(options.image, dpi=100)


if __name__ == "__main__":
    main()
