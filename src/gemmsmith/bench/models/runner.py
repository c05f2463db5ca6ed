"""The checks and timing of whole models.

Each section has a process of its own, so a fault stays inside it. The processes build and compile their
models at the same time, which is most of the work. Then they are timed one after the other.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from gemmsmith.bench.models.checks import fault, relative_error
from gemmsmith.bench.models.prompts import Prompts
from gemmsmith.bench.models.rows import ModelRow
from gemmsmith.bench.models.workloads import (
    BY_SECTION,
    ENABLED,
    MOST_QUANTIZED_ERROR,
    QUANTIZED,
    STOCK,
    Setup,
    Workload,
)
from gemmsmith.bench.races import peak_bytes
from gemmsmith.bench.recovery import Recovery
from gemmsmith.bench.rows import failure
from gemmsmith.timing.timer import Call, Contender, Loop, take_turns, warm_up
from gemmsmith.torch import enable

_workloads: dict[str, list[Workload]] = {}  # each worker process keeps its models here between tasks


def measure_models(
    sections: Sequence[str], setup: Setup, progress: Callable[[str], None]
) -> Iterator[ModelRow]:
    if not sections:
        return
    with ExitStack() as resources:
        runs: list[Prompts | _Section] = [
            Prompts(setup, resources) if name == "prompts" else _Section(name, setup, resources)
            for name in sections
        ]
        progress("Building and compiling the models.")
        began = time.monotonic()
        wait([future for run in runs for future in run.prepare()])
        progress(f"The models were ready in {time.monotonic() - began:.0f} s.")
        for run in runs:
            yield from run.rows()


class _Section:
    def __init__(self, name: str, setup: Setup, resources: ExitStack) -> None:
        self.name, self.setup = name, setup
        self.process = resources.enter_context(closing(Recovery(in_worker=True)))

    def prepare(self) -> list[Future[object]]:
        return [self.process.start(partial(_prepare, self.name, self.setup))]

    def rows(self) -> Iterator[ModelRow]:
        for index, workload in enumerate(BY_SECTION[self.name](self.setup)):
            try:
                yield from self.process.run(partial(_measure, self.name, self.setup, index))
            except Exception as error:  # the process died
                yield from (_failed(self.name, workload, x, failure(error)) for x in workload.variants)
        self.process.close()  # frees its memory on the GPU


def _workloads_of(section: str, setup: Setup) -> list[Workload]:
    if section not in _workloads:
        _workloads[section] = [
            replace(x, make=partial(_call_for, cache(x.make))) for x in BY_SECTION[section](setup)
        ]
    return _workloads[section]


def _call_for(make: Callable[[str], Call], variant: str) -> Call:
    return partial(_under_enable, make(STOCK)) if variant == ENABLED else make(variant)


def _under_enable(call: Call) -> Any:
    with enable():
        return call()


def _prepare(section: str, setup: Setup) -> None:
    """Build and compile the models.

    Whatever fails here, perhaps for lack of memory, is tried again in its row.
    """
    for workload in _workloads_of(section, setup):
        for variant in (STOCK, *workload.variants):
            with suppress(Exception), workload.context():
                workload.make(variant)()
    torch.cuda.empty_cache()


def _failed(section: str, workload: Workload, variant: str, problem: str) -> ModelRow:
    return ModelRow(section=section, name=workload.name, variant=variant, problem=problem)


def _measure(section: str, setup: Setup, index: int) -> list[ModelRow]:
    """Measure one workload. A variant that is wrong or raises fails only its own row."""
    workload = _workloads_of(section, setup)[index]
    repeats, rounds = (min(x, setup.most_repeats or x) for x in (workload.repeats, workload.rounds))
    bounds = {x: MOST_QUANTIZED_ERROR if x == QUANTIZED else workload.most_error for x in workload.variants}
    problems: dict[str, str | None] = dict.fromkeys(workload.variants)
    rows = {}
    try:
        with workload.context(), ExitStack() as resources:
            calls: dict[str, Call] = {STOCK: workload.make(STOCK)}
            expected, errors = calls[STOCK](), {}
            for variant in workload.variants:
                try:
                    errors[variant] = relative_error(workload.make(variant)(), expected)
                    problems[variant] = fault(errors[variant], bounds[variant])
                except Exception as error:
                    problems[variant] = failure(error)
                if not problems[variant]:
                    calls[variant] = workload.make(variant)
            warm_up(calls.values())
            peaks = {name: peak_bytes(call) for name, call in calls.items() if workload.measures_memory}
            loops = {STOCK: Loop(Contender(workload.clock, [calls.pop(STOCK)]), repeats, resources)}
            for variant, call in calls.items():
                try:
                    loops[variant] = Loop(Contender(workload.clock, [call]), repeats, resources)
                except Exception as error:  # it can't be captured
                    problems[variant] = failure(error)
            if ENABLED in loops:  # turning it on is slow, so that happens before the clock starts
                loops[ENABLED].replay = partial(_under_enable, loops[ENABLED].replay)
            times = {name: statistics.median(x) for name, x in take_turns(loops, rounds).items()}
            for variant in loops.keys() - {STOCK}:
                late_error = relative_error(loops[variant].last_result, loops[STOCK].last_result)
                problems[variant] = fault(late_error, bounds[variant], " while it was timed")
                rows[variant] = ModelRow(
                    section=section,
                    name=workload.name,
                    variant=variant,
                    relative_error=errors[variant],
                    us=times[variant],
                    peer_us=times[STOCK],
                    peak_bytes=peaks.get(variant),
                    peer_peak_bytes=peaks.get(STOCK),
                )
    except Exception as error:
        problems = {variant: problem or failure(error) for variant, problem in problems.items()}
    return [_failed(section, workload, x, problem) if problem else rows[x] for x, problem in problems.items()]
