"""Ahead-of-time compilation of every kernel that the planner can choose for a product. It needs no GPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any

from gemmsmith import backends, lang
from gemmsmith.backends.cuda.probe import cluster_probe
from gemmsmith.backends.device import Device
from gemmsmith.core.call import Call, Options
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import View
from gemmsmith.expression import Recording, record
from gemmsmith.lowering.batch_axes import problem_of
from gemmsmith.planner.families import families_for, thin
from gemmsmith.planner.schedule import Plan
from gemmsmith.tuning.results import Progress
from gemmsmith.tuning.search import MOST_COMPILES
from gemmsmith.tuning.spaces import planned

# Kernels take sizes as arguments, and are specialised only on whether a dimension is 1, short, ragged or a
# multiple of the tile. These sizes cover those cases.
REPRESENTATIVE_SIZES = tuple(
    (m, n, k) for m in (1, 17, 65, 256) for n in (16, 80, 256) for k in (16, 48, 4096)
)

_PLUS_BIAS = record(lambda acc, bias: acc + bias, extra=1).expression


def programs_for(
    a: View, b: View, out_dtype: Any, precision: str | None, device: Device
) -> Iterator[lang.Program]:
    """Yield the product's kernels, with and without a bias.

    This includes every candidate, because different cards of one architecture choose different ones.
    """
    plain = Call(a, (b,), options=Options(out_dtype, precision=precision))
    bias = View.row_major(b.shape[-1:], problem_of(plain).result.out.dtype, a.device)
    for call in (plain, plain._replace(epilogue=Recording(_PLUS_BIAS, (bias,), ()))):
        problem = problem_of(call)
        for params in _candidates(problem, device):
            plan = Plan(problem, device, params)
            stand_ins = filter(None, map(plan.stand_in, range(len(plan.launches))))
            yield from (x.program for x in (*plan.launches, *stand_ins))


def _candidates(problem: Problem, device: Device) -> Iterator[Params]:
    """Yield the params of every family that is priced. Of those that share a kernel, one is enough."""
    general, *others = families_for(problem, device, Params())
    for family in general, *others:
        default = Plan(problem, device, Params(kernel=family.KERNELS[0] if others else None))
        found = planned(default, device, Params())
        yield from (
            {replace(x, lanes=None, split=min(x.split or 1, 2)): x for x in found}.values()
            if family is thin
            else found
        )


def fill_cache(
    programs: Iterable[lang.Program], architecture: str, progress: Callable[[Progress], object]
) -> int:
    """Compile the programs into the disk cache, and return how many distinct kernels there are."""
    distinct = {backends.source_of(x, architecture): x for x in dict.fromkeys(programs)}
    needed = list(distinct.values())
    if architecture == "sm_90":  # on Hopper, the back end loads this kernel to count the clusters that fit
        needed.append(cluster_probe())
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILES))
    try:
        compiles = [pool.submit(backends.machine_code, x, architecture) for x in needed]
        for done, finished in enumerate(as_completed(compiles), start=1):
            finished.result()
            progress(Progress("compiling", done, len(needed)))
    finally:
        pool.shutdown(cancel_futures=True)
    return len(needed)
