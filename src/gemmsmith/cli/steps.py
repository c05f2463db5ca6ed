"""Find the ladder's steps by the names that users give, and copy, print or run them."""

from __future__ import annotations

import difflib
import inspect
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gemmsmith import backends
from gemmsmith.backends.device import H200, MODELS, Device
from gemmsmith.bench.ladder.entry import FP16_SUMS, Entry
from gemmsmith.bench.ladder.footprint import add_footprints
from gemmsmith.bench.ladder.published import published_tables
from gemmsmith.bench.ladder.simulation import simulate as simulate_step
from gemmsmith.bench.provenance import new_report
from gemmsmith.bench.report import Report, read_report
from gemmsmith.cli.gpu import model
from gemmsmith.cli.measurement import why_no_peer
from gemmsmith.cli.options import parse_params
from gemmsmith.cli.output import note, print_tables
from gemmsmith.ladder import FAMILIES, STEPS, Step, step_named
from gemmsmith.ladder.own_step import OwnStep, load_step, starting_text


def is_file(name: str | None) -> bool:
    return name is not None and name.endswith(".py")


def steps_named(name: str | None) -> list[Step]:
    if name is None:
        return list(STEPS.values())
    if is_file(name):
        return [load_step(Path(name))]
    if name in FAMILIES:
        return FAMILIES[name].steps
    return [step_named(name)]


def enter(name: str | None, device: Device, params: Sequence[str], fp16_sums: bool = False) -> list[Entry]:
    """With no name, enter the steps that the device can run. A student's step comes after its parent."""
    steps = [step for step in steps_named(name) if name or step.family.runs_on(device)]
    fields = {step: vars(step.params()) for step in steps}
    pins = parse_params(params, [x for x in fields[steps[0]] if all(x in own for own in fields.values())])
    entries = [Entry(step, device, pins) for step in steps]
    if fp16_sums:
        able = [step for step in steps if FP16_SUMS.keys() <= fields[step].keys()]
        if not able:
            raise ValueError("--fp16-sums is for steps with the param sum_bits, and none of these has it.")
        if FP16_SUMS.keys() <= pins.keys():
            raise ValueError("--fp16-sums sets sum_bits itself. Leave that out of --params.")
        entries += [Entry(step, device, pins | FP16_SUMS) for step in able]
    if isinstance(own := steps[0], OwnStep):
        entries.insert(0, Entry(own.parent, device, {}))
    return entries


def start_copy(name: str | None, path: Path) -> None:
    step, *others = steps_named(name)
    if others:
        raise ValueError("--copy copies one step. Name one, such as fma.naive.")
    if not is_file(path.name):
        raise ValueError(f"--copy is {path}. End its name with .py.")
    if path.exists():
        raise ValueError(f"{path} already exists. Choose another name, or delete it first.")
    with path.open("x", encoding="utf-8") as file:
        file.write(starting_text(step))
    print(
        f"{path} is a copy of {step.full_name}. Edit it, and run `gemmsmith ladder {shlex.quote(str(path))}`."
    )


def place(simulate: str | None, *, needs_gpu: bool) -> tuple[Device, str | None]:
    """Return the GPU and its vendor's library, or else the device to simulate and None."""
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


def run(entries: Sequence[Entry], peer: str | None, sizes: Sequence[int], resources: bool) -> Report:
    device = entries[0].device
    report = new_report(device, simulated=peer is None)
    if peer or resources:
        note(f"Compiling for {device.name}.")
        add_footprints(entries, note)
    if peer:
        from gemmsmith.bench.ladder.runner import measure

        measure(entries, sizes, peer, note)
    else:
        for done, entry in enumerate(entries, 1):
            note(f"[{done}/{len(entries)}] {entry.label}")
            simulate_step(entry)
    return replace(report, peer=peer, steps=[entry.result for entry in entries])


def read(path: Path, name: str | None) -> Report:
    wanted = {(step.family.name, step.name) for step in steps_named(name)}
    report = read_report(path)
    results = [x for x in report.steps if name is None or (x.family, x.name) in wanted]
    if not results:
        raise ValueError(f"{path} has no results for {name or 'any step'}.")
    return replace(report, steps=results)


def print_opening(entry: Entry) -> None:
    step = entry.step
    params = ",".join(f"{name}={value}" for name, value in entry.result.params.items())
    after = f", after {step.parent.name}" if step.parent else ""
    print(f"{step.full_name}{after}: {inspect.getdoc(step.module)}\n\nParams: {params}\n")
    if isinstance(step, OwnStep):
        print(_diff(step) or f"{step.name} is still the same as {step.parent.full_name}.\n")


def print_published(report: Report) -> None:
    print_tables(list(published_tables(report.steps)))


def print_diffs(name: str | None) -> None:
    """Print each step's changes to its parent. Every line of a family's first step is new."""
    for step in steps_named(name):
        sys.stdout.write(_diff(step))


def _diff(step: Step) -> str:
    (old, old_path), (new, new_path) = _file(step.parent), _file(step)
    return "".join(difflib.unified_diff(old, new, old_path, new_path))


def _file(step: Step | None) -> tuple[list[str], str]:
    if step is None:
        return [], "/dev/null"
    path = step.name if isinstance(step, OwnStep) else f"{step.family.name}/{step.name}.py"
    return [f"{line}\n" for line in step.source.splitlines()], path


def print_source(name: str | None, architecture: str | None, params: Sequence[str]) -> None:
    if len(steps_named(name)) > 1:
        raise ValueError("--source prints one step. Name one, such as fma.naive.")
    try:
        device = model("--arch", architecture) if architecture else backends.gpus()[0]
    except backends.NoGpuError:
        device = H200
    entry = enter(name, device, params)[-1]
    print(backends.source_of(entry.program, device.architecture))
