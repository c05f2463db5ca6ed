"""Runs the chosen measurements on this machine's GPU."""

from __future__ import annotations

import itertools
import platform
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib import metadata

import torch

import gemmsmith as gs
from gemmsmith.backends import cuda
from gemmsmith.backends.device import Device
from gemmsmith.bench.dense import measure
from gemmsmith.bench.overheads import measure_overheads
from gemmsmith.bench.report import Report
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.tables import figure

Progress = Callable[[str], None]


def new_report(device: Device) -> Report:
    cublas = {
        name: package.version
        for name in ("nvidia-cublas", f"nvidia-cublas-cu{str(torch.version.cuda).partition('.')[0]}")
        for package in metadata.distributions(name=name)
    }
    versions = {
        "gemmsmith": gs.__version__,
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        **cublas,
        **cuda.toolchain(),
    }
    return Report(card=device.name, date=datetime.now(UTC).isoformat(timespec="seconds"), versions=versions)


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
