"""Runs the ladder's steps on the GPU or in the simulator, and shows the report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gemmsmith import backends
from gemmsmith.backends.device import H200, MODELS, Device
from gemmsmith.bench import page
from gemmsmith.bench.ladder import simulating, tables
from gemmsmith.bench.ladder.entry import Entry
from gemmsmith.bench.ladder.footprint import add_footprints
from gemmsmith.bench.ladder.report import Report, read_report
from gemmsmith.bench.origin import origin_of
from gemmsmith.bench.tables import printable, provenance
from gemmsmith.cli.files import write_bytes
from gemmsmith.cli.gpu import model
from gemmsmith.cli.output import json_text, note, print_json, print_tables
from gemmsmith.cli.racing import why_no_peer
from gemmsmith.cli.steps import steps_named

_LEGEND = """\
Each step was checked at a ragged size with alpha and beta, and counted on whole tiles at K = {k}.
Sector use: the bytes that threads ask for, over those of the sectors. Above 100%, threads share them.
Bytes/FLOP: from and to global memory, in whole sectors or by TMA.
Global, Shared, Conflicts: warps' requests to each memory, and extra passes over the banks, per MFLOP."""


def place(simulate: str | None, *, needs_gpu: bool) -> tuple[Device, str | None]:
    """The GPU and its vendor's library, or else the device to simulate and None."""
    if simulate is not None:
        return model("--simulate", simulate), None
    try:
        gpu = backends.gpus()[0]
    except backends.NoGpuError:
        reason, device = "No usable GPU (`gemmsmith info` says why).", H200
    else:
        if not (why := why_no_peer(*_vendor(gpu))):
            gpu = backends.gpus()[0]  # now that PyTorch is imported, it is of PyTorch's vendor
            return gpu, _vendor(gpu)[0]
        alike = next(x for x in MODELS.values() if (_vendor(x), x.warp_size) == (_vendor(gpu), gpu.warp_size))
        reason, device = why, MODELS.get(gpu.architecture, alike)
    if needs_gpu:
        raise RuntimeError(f"--sizes, --plot and --docs need times, from a GPU or from --from FILE. {reason}")
    note(f"{reason} The simulator checks the steps instead.")
    return device, None


def _vendor(device: Device) -> tuple[str, str]:
    return ("hipBLAS", "ROCm") if backends.is_amd(device.architecture) else ("cuBLAS", "CUDA")


def run(
    entries: Sequence[Entry], peer: str | None, sizes: Sequence[int], resources: bool, output: Path | None
) -> Report:
    device = entries[0].device
    origin = origin_of(device, simulated=peer is None)
    if peer or resources:
        note(f"Compiling for {device.name}.")
        add_footprints(entries, note)
    if peer:
        from gemmsmith.bench.ladder.racing import measure

        measure(entries, sizes, peer, note)
    else:
        for done, entry in enumerate(entries, 1):
            note(f"[{done}/{len(entries)}] {entry.label}")
            simulating.simulate(entry)
    results = [entry.result for entry in entries]
    report = Report(**vars(origin), architecture=device.architecture, peer=peer, steps=results)
    if output:
        write_bytes(output, json_text(report.as_dict()).encode())
    return report


def read(path: Path, name: str | None) -> Report:
    wanted = {(step.family.name, step.name) for step in steps_named(name)}
    report = read_report(path)
    results = [x for x in report.steps if name is None or (x.family, x.name) in wanted]
    if not results:
        raise ValueError(f"{path} has no results for {name or 'any step'}.")
    return replace(report, steps=results)


def show(report: Report, plot: Path | None, docs: Path | None, as_json: bool) -> None:
    if (plot or docs) and report.peer is None:
        raise ValueError("--plot and --docs need times, and this report is from the simulator.")
    if plot:
        from gemmsmith.bench.ladder.plot import plot as draw

        write_bytes(plot, draw(report, plot.suffix.lower()[1:]))
    if docs:
        text = page.page_with(docs, "ladder", [*provenance([report]), *tables.page_tables(report)], plot)
        write_bytes(docs, text.encode())
    if as_json:
        print_json(report.as_list())
    else:
        print_tables(tables.terminal_tables(report))
        print(printable(provenance([report])[0]) if report.peer else _LEGEND.format(k=simulating.COUNTED_K))
    for table in tables.problem_tables(report):
        raise RuntimeError(
            f"Steps that are wrong or failed: {len(table.rows)}. The first is {': '.join(table.rows[0])}"
        )
