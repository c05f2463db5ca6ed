"""Draws each family's TFLOP/s against the size, with a line for each step and one for the peer."""

from __future__ import annotations

from matplotlib import colormaps
from matplotlib.figure import Figure

from gemmsmith.bench.report import Report
from gemmsmith.bench.step_rows import grouped, sizes_of
from gemmsmith.bench.tables import printable


def ladder_figure(report: Report) -> Figure:
    groups = grouped(report.steps)
    figure = Figure(figsize=(8, 0.3 + 3.2 * len(groups)), layout="constrained")
    for index, (group, results) in enumerate(groups.items(), 1):
        axes, sizes = figure.add_subplot(len(groups), 1, index), sizes_of(results)
        peer: dict[int, float] = {}
        for rung, result in enumerate(results):
            speeds = {size: speed for size in sizes if (speed := result.speed(size))}
            peer |= {size: speed.peer_tflops for size, speed in speeds.items() if speed.peer_tflops}
            axes.plot(
                list(speeds),
                [speed.tflops for speed in speeds.values()],
                label=printable(result.name) + " (wrong or failed)" * bool(result.problem),
                color=colormaps["turbo"]((rung + 0.5) / len(results)),
                marker="osD^v"[rung % 5],
                markersize=4,
            )
        axes.plot(list(peer), list(peer.values()), "kx--", label=printable(str(report.peer)))
        axes.set_xscale("log", base=2)
        axes.minorticks_off()
        axes.set_xticks(sizes, map(str, sizes))
        axes.set_ylim(bottom=0)
        is_short = any(x.shape.m != x.shape.n for result in results for x in result.timings)
        axes.set(
            title=printable(f"{group}, on {report.card}"),
            xlabel="N = K" if is_short else "M = N = K",
            ylabel="TFLOP/s",
        )
        axes.grid(color="0.92")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)
    return figure
