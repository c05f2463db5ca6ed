"""Sort the tokens' choices of experts by expert: by a kernel, or by NumPy in the same order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays import Description, Library, library_of
from gemmsmith.backends.interface import Backend, Launcher, Region
from gemmsmith.core.view import View
from gemmsmith.kernels.copies import expert_sort
from gemmsmith.lang import I32
from gemmsmith.planner.launches import within
from gemmsmith.runtime.context import MOST_PLANS, backend_for, current
from gemmsmith.runtime.on_numpy import array_at


class Sorted(NamedTuple):
    """Each choice has one row, and an expert's rows lie together. Those that choose no expert come last."""

    offsets: Any  # [g], each expert's end row
    tokens: Any  # [t * top], each row's token, or -1 if it has no expert
    rows: Any  # [t, top], each choice's row, or -1 likewise
    choices: Any  # [t * top], each row's place among the ids, or -1 likewise


def shapes_of(ids: Any, groups: int) -> list[tuple[int, ...]]:
    tokens, top = ids.shape
    return [(groups,), (tokens * top,), (tokens, top), (tokens * top,)]


def sort_by_expert(ids: Any, groups: int, max_sms: int | None) -> Sorted:
    """`ids` is [t, top], of int32 or int64."""
    context, library = current.get(), library_of(type(ids))
    ids, address, description = library.inspect(ids)
    key = library, description, groups, max_sms
    if (plan := context.shortcuts.get(key)) is None:
        if len(context.shortcuts) >= MOST_PLANS:
            context.shortcuts.clear()
        plan = context.shortcuts[key] = _bound(context.simulator, *key)
    return plan(address)  # type: ignore[no-any-return]


def _bound(
    simulator: Backend | None, library: Library, description: Description, groups: int, max_sms: int | None
) -> Callable[[int], Sorted]:
    ids = View.of(library, description)
    shapes = enumerate(shapes_of(ids, groups), start=1)
    results = [View.row_major(shape, I32, ids.device, slot).region for slot, shape in shapes]
    allocators = [library.allocator(x.shape, I32, ids.device) for x in results]
    start: Launcher = partial(_on_numpy, ids.region, results)
    if backend := backend_for(ids.device, simulator):
        launch = expert_sort.launch(ids.region, groups, results)
        start = backend.bind([launch if max_sms is None else within(launch, max_sms)])
    stream = library.stream_getter(ids.device)

    def run(address: int) -> Sorted:
        arrays, addresses = zip(*[allocate() for allocate in allocators], strict=True)
        start([address, *addresses], stream())
        return Sorted(*arrays)

    return run


def _on_numpy(given: Region, results: Sequence[Region], values: Sequence[Any], stream: int) -> None:
    ids, offsets, tokens, rows, choices = (array_at(x, values[x.slot]) for x in (given, *results))
    flat, groups, places = ids.ravel(), len(offsets), np.arange(ids.size)
    flat = np.where((flat >= 0) & (flat < groups), flat, groups)
    order = np.lexsort((places % expert_sort.THREADS, flat))
    offsets[:] = np.bincount(flat, minlength=groups)[:groups].cumsum()
    choices[:] = np.where(flat[order] < groups, order, -1)
    tokens[:] = choices // max(1, ids.shape[1])
    rows.reshape(-1)[order] = np.where(choices >= 0, places, -1)
