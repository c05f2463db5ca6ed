"""The ladder's steps by the names that users give, and their text."""

from __future__ import annotations

import difflib
import inspect
import sys
from collections.abc import Sequence

from gemmsmith import backends
from gemmsmith.backends.device import H200, Device
from gemmsmith.bench.ladder.entry import FP16_SUMS, Entry
from gemmsmith.cli.gpu import model
from gemmsmith.cli.options import parse_params
from gemmsmith.ladder import FAMILIES, STEPS, Step, step_named


def steps_named(name: str | None) -> list[Step]:
    if name is None:
        return list(STEPS.values())
    if name in FAMILIES:
        return FAMILIES[name].steps
    return [step_named(name)]


def enter(name: str | None, device: Device, params: Sequence[str], fp16_sums: bool = False) -> list[Entry]:
    """With no name, the steps that the device can run."""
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
    return entries


def print_opening(entry: Entry) -> None:
    step = entry.step
    params = ",".join(f"{name}={value}" for name, value in entry.result.params.items())
    after = f", after {step.parent.name}" if step.parent else ""
    print(f"{step.full_name}{after}: {inspect.getdoc(step.module)}\n\nParams: {params}\n")


def print_diffs(name: str | None) -> None:
    """A family's first step is all new."""
    for step in steps_named(name):
        (old, old_path), (new, new_path) = _file(step.parent), _file(step)
        sys.stdout.writelines(difflib.unified_diff(old, new, old_path, new_path))


def _file(step: Step | None) -> tuple[list[str], str]:
    if step is None:
        return [], "/dev/null"
    return inspect.getsourcelines(step.module)[0], f"{step.family.name}/{step.name}.py"


def print_source(name: str | None, architecture: str | None, params: Sequence[str]) -> None:
    if len(steps_named(name)) > 1:
        raise ValueError("--source prints one step. Name one, such as fma.naive.")
    try:
        device = model("--arch", architecture) if architecture else backends.gpus()[0]
    except backends.NoGpuError:
        device = H200
    (entry,) = enter(name, device, params)
    print(backends.source_of(entry.program, device.architecture))
