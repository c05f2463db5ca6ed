"""The two steps of a mixture-of-experts layer that aren't products: choosing experts and sorting by expert.

Each runs as one kernel, or on the CPU as NumPy that picks the same experts and gives the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays import Description, Library, library_of
from gemmsmith.backends.interface import Backend, Launch
from gemmsmith.core.view import View
from gemmsmith.kernels.copies import expert_sort, top_experts
from gemmsmith.lang import F32, I32, DType
from gemmsmith.lang.types import Array
from gemmsmith.planner.launches import within
from gemmsmith.runtime.context import MOST_PLANS, backend_for, current
from gemmsmith.runtime.on_numpy import array_at

Outline = tuple[tuple[int, ...], DType]  # a result's shape and type
# A plan takes the address of the step's array, and returns the results and their addresses.
StepPlan = Callable[[int], tuple[tuple[Any, ...], tuple[int, ...]]]


class Step(NamedTuple):
    """Each function takes the step's one array, and then its settings. The last two also take its results."""

    results: Callable[..., list[Outline]]
    launch: Callable[..., Launch]
    on_numpy: Callable[..., None]


def _sort_on_numpy(ids: Array, groups: int, results: Sequence[Array]) -> None:
    offsets, tokens, rows, choices = results
    flat, places = np.where((ids >= 0) & (ids < groups), ids, groups).ravel(), np.arange(ids.size)
    order = np.lexsort((places % expert_sort.THREADS, flat))
    offsets[:] = np.bincount(flat, minlength=groups)[:groups].cumsum()
    choices[:] = np.where(flat[order] < groups, order, -1)
    tokens[:] = choices // max(1, ids.shape[1])
    rows.reshape(-1)[order] = np.where(choices >= 0, places, -1)


def _sort_results(ids: Any, groups: int) -> list[Outline]:
    tokens, top = ids.shape
    return [(shape, I32) for shape in ((groups,), (tokens * top,), (tokens, top), (tokens * top,))]


def _route_on_numpy(logits: Array, top: int, renormalize: bool, results: Sequence[Array]) -> None:
    (experts, weights), logits = results, logits.astype(F32)
    experts[:] = np.lexsort((-logits, ~np.isnan(logits)))[:, :top]
    chosen = np.take_along_axis(logits, experts, 1)
    with np.errstate(all="ignore"):
        terms = np.exp((chosen if renormalize else logits) - chosen[:, :1])
        weights[:] = np.exp(chosen - chosen[:, :1]) / terms.sum(1, keepdims=True)


def _route_results(dtypes: Sequence[DType], logits: Any, top: int, renormalize: bool) -> list[Outline]:
    return [((logits.shape[0], top), dtype) for dtype in dtypes]


@cache
def _routing(*dtypes: DType) -> Step:
    return Step(partial(_route_results, dtypes), top_experts.launch, _route_on_numpy)


SORT = Step(_sort_results, expert_sort.launch, _sort_on_numpy)
ROUTE = _routing(I32, F32)


def sort_by_expert(ids: Any, groups: int, max_sms: int | None) -> tuple[Any, ...]:
    """Give each choice among `ids`, [t, top], a row, so that an expert's rows lie together. Return:

    - each expert's end row, [g]
    - each row's token, [t * top]
    - each choice's row, [t, top]
    - each row's place among the ids, [t * top]

    The choices of no expert have the last rows, and -1 in the last three arrays.
    """
    return _run(SORT, ids, (groups,), max_sms)


def route(logits: Any, top: int, renormalize: bool, max_sms: int | None) -> tuple[Any, ...]:
    """Return the experts and their weights, for logits of [t, g]."""
    return _run(ROUTE, logits, (top, renormalize), max_sms)


def route_as(logits: Any, top: int, renormalize: bool, *dtypes: DType) -> tuple[Any, ...]:
    """Return those two results in other types."""
    return _run(_routing(*dtypes), logits, (top, renormalize), None)


def _run(step: Step, x: Any, settings: tuple[Any, ...], max_sms: int | None) -> tuple[Any, ...]:
    library = library_of(type(x))
    x, address, description = library.inspect(x)
    return plan_of(step, library, description, settings, max_sms)(address)[0]


def plan_of(*key: Any) -> StepPlan:
    """Return the plan for a step, a library, an array's description, the settings and `max_sms`."""
    context = current.get()
    if (plan := context.shortcuts.get(key)) is None:
        if len(context.shortcuts) >= MOST_PLANS:
            context.shortcuts.clear()
        plan = context.shortcuts[key] = _bound(context.simulator, *key)
    return plan


def _bound(
    simulator: Backend | None,
    step: Step,
    library: Library,
    description: Description,
    settings: tuple[Any, ...],
    max_sms: int | None,
) -> StepPlan:
    given = View.of(library, description)
    outlines = enumerate(step.results(given, *settings), start=1)
    results = [View.row_major(*outline, given.device, slot).region for slot, outline in outlines]
    allocators = [library.allocator(x.shape, x.dtype, given.device) for x in results]
    stream = library.stream_getter(given.device)

    def on_numpy(values: Sequence[Any], stream: int, /) -> None:
        x, *outs = (array_at(y, values[y.slot]) for y in (given.region, *results))
        step.on_numpy(x, *settings, outs)

    start = on_numpy
    if backend := backend_for(given.device, simulator):
        launch = step.launch(given.region, *settings, results)
        start = backend.bind([launch if max_sms is None else within(launch, max_sms)])

    def run(address: int) -> tuple[tuple[Any, ...], tuple[int, ...]]:
        arrays, addresses = zip(*[allocate() for allocate in allocators], strict=True)
        start([address, *addresses], stream())
        return arrays, addresses

    return run
