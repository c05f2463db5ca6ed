"""Runs the chosen measurements on this machine's GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from gemmsmith.backends.device import Device
from gemmsmith.bench.dense import measure
from gemmsmith.bench.overheads import measure_overheads
from gemmsmith.bench.report import Report
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.tables import figure

Progress = Callable[[str], None]


def add_rows(
    report: Report,
    device: Device,
    shapes: Sequence[Shape],
    dtypes: Sequence[str],
    modes: Sequence[str],
    progress: Progress,
) -> None:
    # Each mode has a pass of its own, so that no burst figure follows a sustained load.
    work = list(itertools.product(modes, dtypes, shapes))
    for done, (mode, dtype, shape) in enumerate(work, 1):
        row = measure(shape, dtype, mode, device.l2_bytes)
        report.rows.append(row)
        outcome = f"{figure(row.speed.us)} us, ratio {row.speed.ratio:.3f}" if row.speed else row.problem
        progress(f"[{done}/{len(work)}] {shape.label} {dtype} {mode}: {outcome}")


def add_overheads(report: Report, dtypes: Sequence[str], progress: Progress) -> None:
    for dtype in dtypes:
        for overhead in measure_overheads(dtype):
            report.overheads.append(overhead)
            progress(f"[overheads] {overhead.title}, {dtype}: {figure(overhead.value)} {overhead.unit}")
