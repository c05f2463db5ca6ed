"""Bind one step of a Program, to kernels or to NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from gemmsmith.arrays import CPU, Library, is_complex
from gemmsmith.backends.device import MODELS, Device
from gemmsmith.backends.interface import Backend, Launch, Launcher
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem
from gemmsmith.kernels import round_up
from gemmsmith.kernels.copies import activations, mirror, permute
from gemmsmith.lowering.batch_axes import for_kernels
from gemmsmith.lowering.program import Copy, Mirror, Product, Quantize
from gemmsmith.planner.interleaved import interleaved_pair
from gemmsmith.planner.joint import JointPlan
from gemmsmith.planner.launches import Launches, Overlap, Recipe, within
from gemmsmith.planner.schedule import best_plan
from gemmsmith.planner.winners import gpu_label
from gemmsmith.runtime import on_numpy, overlaps

FALLBACK_GPU = MODELS["sm_90"]  # is simulated for CPU arrays whose product only a kernel can compute
_NO_PINS = Params()
_SCRATCH_ALIGNMENT = 256  # bytes


def needs_kernel(problem: Problem) -> bool:
    """Return whether NumPy can't compute it: it has kernel-language code, or fixes the summation order."""
    return problem.result.tile is not None or problem.operator.on_arrays is None or problem.batch_invariant


def plan_of(step: Product, gpu: Device, label: str | None, overlap: Overlap = "none") -> Launches:
    """Choose the step's kernels. `label` names the GPU among the tuner's saved winners."""
    problem, params = for_kernels(step.problem), step.spec.options.params
    if step.more_problems:
        return JointPlan([problem, *map(for_kernels, step.more_problems)], gpu, params or _NO_PINS, overlap)
    if isinstance(params, Recipe):
        return params.launches(problem, gpu, overlap, label)
    return best_plan(problem, gpu, params or _NO_PINS, overlap, label)


def bind_step(
    step: Product | Copy | Mirror | Quantize, library: Library, backend: Backend | None, *, waits: bool
) -> Launcher:
    """Return the step's launcher. Unless `waits` is true, other kernels may run while its own compile."""
    if isinstance(step, Copy):
        return _bind_copy(*step, backend)
    if isinstance(step, Mirror):
        if backend is None:
            return on_numpy.bind_mirror(step.target.region, conjugates=step.conjugates)
        return backend.bind([mirroring_launch(step)])
    if isinstance(step, Quantize):
        if backend is None:
            return on_numpy.bind_quantize([x.region for x in step.views], step.span)
        return backend.bind([quantizing_launch(step)])
    if backend is not None:
        return _bind_kernels(step, library, backend, waits)
    if needs_kernel(step.problem):
        return _bind_own_simulator(step, library)
    launch = on_numpy.bind(step.problems)  # it reads all its inputs before it writes
    return overlaps.guarded(step, lambda overlap: launch)


def quantizing_launch(step: Quantize) -> Launch:
    source, codes, scales = (x._replace(slot=slot) for slot, x in enumerate(step.views))
    launch = activations.launch(source, codes, scales, step.span)
    return within(launch, step.max_sms) if step.max_sms else launch


def mirroring_launch(step: Mirror) -> Launch:
    x = step.target
    matrix = Matrix(
        0, x.dtype, (1, *x.shape)[len(x.shape) > 2 :], (0, *x.strides)[len(x.shape) > 2 :], x.alignment
    )
    launch = mirror.launch(matrix, 1 + is_complex(x.dtype), conjugates=step.conjugates)
    return within(launch, step.max_sms) if step.max_sms else launch


def _bind_copy(source: Any, target: Any, backend: Backend | None) -> Launcher:
    if backend is None:
        return on_numpy.bind_copy(source.region._replace(slot=0), target.region._replace(slot=1))
    axes = [permute.Axis(*x) for x in zip(source.shape, source.strides, target.strides, strict=True)]
    return backend.bind([permute.launch(axes, source.dtype.itemsize, (source.alignment, target.alignment))])


def _bind_own_simulator(step: Product, library: Library) -> Launcher:
    from gemmsmith.backends.simulator import Simulator

    simulator = Simulator(FALLBACK_GPU)
    launch = _bind_kernels(step, library, simulator, True)

    def forget_and_launch(values: Sequence[Any], stream: int) -> None:
        simulator.launches.clear()
        launch(values, stream)

    return forget_and_launch


def _bind_kernels(step: Product, library: Library, backend: Backend, waits: bool) -> Launcher:
    launch = overlaps.guarded(step, partial(_launcher, step, library, backend, waits))
    if pair := interleaved_pair(step.problem):
        launch = _if_interleaved(pair, launch, lambda: _bind_with_copies(step, library, backend, waits))
    first = len(step.views)
    limits = [(first + i, np.iinfo(x)) for i, x in enumerate(step.number_dtypes) if x.kind in "iu"]
    return _with_range_checks(launch, limits) if limits else launch


def _bind_with_copies(step: Product, library: Library, backend: Backend, waits: bool) -> Launcher:
    params = replace(step.spec.options.params or _NO_PINS, pack=True)
    step = step._replace(spec=step.spec.with_options(params=params))
    return overlaps.guarded(step, partial(_launcher, step, library, backend, waits))


def _if_interleaved(pair: Sequence[Matrix], launch: Launcher, bind_other: Callable[[], Launcher]) -> Launcher:
    """Return a launcher that runs `launch` if the two stacks are interleaved, and another plan if not.

    `launch` reads both stacks through the first one's address, so each call must check the addresses.
    """
    (even, odd), other = pair, cache(bind_other)

    def check_and_launch(values: Sequence[Any], stream: int) -> None:
        are_neighbours = values[odd.slot] - values[even.slot] == even.dtype.itemsize
        (launch if are_neighbours else other())(values, stream)

    return check_and_launch


def _launcher(step: Product, library: Library, backend: Backend, waits: bool, overlap: Overlap) -> Launcher:
    if tile := step.problem.result.tile:
        tile.function.check_unchanged()
    gpu, device, count = backend.device, step.views[-1].device, step.problem.value_count
    plan = plan_of(step, gpu, gpu_label(gpu, simulated=device == CPU), overlap)

    def replan() -> Launcher:
        """Plan for another CUDA context, which may have other SMs and need other scratch memory."""
        other = _launcher(step, library, backend, waits, overlap)
        return lambda values, stream: other(values[:count], stream)

    launch = backend.bind(plan.launches, replan, None if waits else plan)
    if not plan.scratch_bytes:
        return launch
    *offsets, size = accumulate([round_up(x or 1, _SCRATCH_ALIGNMENT) for x in plan.scratch_bytes], initial=0)
    allocate = library.step_allocator(size, device)

    def allocate_and_launch(values: Sequence[Any], stream: int) -> None:
        _memory, address = allocate()  # it is kept until the kernels are in the stream
        launch([*values, *[address + x for x in offsets]], stream)

    return allocate_and_launch


def _with_range_checks(launch: Launcher, limits: Sequence[tuple[int, Any]]) -> Callable[..., None]:
    """Return a launcher that first checks the range of each integer argument.

    A kernel would otherwise silently keep only the low bits of a large integer.
    """
    ranges = [(slot, x.min, x.max, x.dtype) for slot, x in limits]

    def check_and_launch(values: Sequence[Any], stream: int) -> None:
        for slot, low, high, dtype in ranges:
            if not low <= values[slot] <= high:
                raise OverflowError(f"Python integer {values[slot]} out of bounds for {dtype}")
        launch(values, stream)

    return check_and_launch
