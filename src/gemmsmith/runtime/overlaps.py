"""Find out which of a step's arrays could share memory, so that a call only has to compare addresses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.interface import Launcher, Region
from gemmsmith.core.call import Operand, Spec, leaves
from gemmsmith.core.view import View
from gemmsmith.formats.structures import LoweredFormat
from gemmsmith.lowering.program import Product
from gemmsmith.planner.launches import Overlap
from gemmsmith.runtime.on_numpy import array_at

_ANYWHERE = 2**60  # an address for arrays that are never read


class _Pair(NamedTuple):
    """Two arrays. Their byte ranges overlap if the second's address minus the first's is in (low, high)."""

    first: Region
    second: Region
    low: int
    high: int

    @classmethod
    def of(cls, x: Region, y: Region) -> _Pair:
        (start, stop), (y_start, y_stop) = x.extent, y.extent
        if start == stop or y_start == y_stop:
            return cls(x, y, 0, 0)
        return cls(x, y, start - y_stop, stop - y_start)


def written_slots(spec: Spec) -> tuple[int, ...]:
    """Return the slots of the arrays that the call writes."""
    return *(slot for out in spec.outs for slot in _holding_elements(out)), *_tile_writes(spec)


def guarded(step: Product, launcher_for: Callable[[Overlap], Launcher]) -> Launcher:
    """Return a launcher that first checks whether an out overlaps another array.

    It then runs the plan for that kind of overlap, or raises an error if no plan is safe.
    """
    spec, apart = step.spec, launcher_for("none")
    if not (spec.outs or spec.tile_epilogue):
        return apart
    launcher_for = cache(launcher_for)
    regions = [x.region._replace(slot=slot) for slot, x in enumerate(step.views)]
    outs = [slot for out in spec.outs for slot in _holding_elements(out)]
    unread = [] if spec.options.reads_operands else [slot for x in spec.operands for slot in leaves(x)]
    # An array at an out's own address, with its strides, is safe: each element is read, and then written.
    result = step.problem.result
    in_place = {
        (x.slot, out.slot)
        for x in result.operands
        for out in result.outs
        if (x.dtype, x.strides) == (out.dtype, out.strides) and not (x.indexing or out.indexing)
    }
    # A hazard has the slots of an input and an out, the range of address differences at which they overlap,
    # and whether a difference of 0 is safe.
    hazards = [
        (x.slot, out, *_Pair.of(x, regions[out])[2:], (x.slot, out) in in_place)
        for out in outs
        for x in regions
        if x.slot not in outs and x.slot not in unread
    ]
    # These must never overlap: two outs, an out and its own tables, or an array that a tile epilogue writes
    # and any other array.
    tables = [slot for out in spec.outs for slot in leaves(out) if slot not in outs]
    slots = [(x, y) for i, x in enumerate(outs) for y in (*outs[:i], *tables)]
    slots += [(x, y) for x in _tile_writes(spec) for y in range(len(regions)) if x != y]
    clashes = [_Pair.of(regions[x], regions[y]) for x, y in slots]

    def launch(values: Sequence[Any], stream: int) -> None:
        if clashes:
            _refuse(clashes, values)
        chosen = apart
        for slot, out, low, high, is_in_place in hazards:
            if low < values[out] - values[slot] < high:
                if values[out] != values[slot] or not is_in_place:
                    chosen = launcher_for("any")
                    break
                chosen = launcher_for("in place")
        chosen(values, stream)

    return launch


def unless_outs_overlap(
    plan: Callable[..., Any], otherwise: Callable[[], Callable[..., Any]], spec: Spec, views: Sequence[View]
) -> Callable[..., Any]:
    """Return a bound plan that runs `plan`, or the one from `otherwise` if an out overlaps any input."""
    outs = [views[slot].region for slot in written_slots(spec)]
    hazards = [_Pair.of(x.region, out) for out in outs for x in views if x.region not in outs]
    clashes = [_Pair.of(x, y) for i, x in enumerate(outs) for y in outs[:i]]

    def run(arrays: Any, addresses: list[Any], numbers: Sequence[Any]) -> Any:
        _refuse(clashes, addresses)
        overlaps = any(low < addresses[y.slot] - addresses[x.slot] < high for x, y, low, high in hazards)
        return (otherwise() if overlaps else plan)(arrays, addresses, numbers)

    return run


def _holding_elements(x: Any) -> Iterator[int]:
    """Yield the slots of a matrix's data and of its second part, and not those of its tables and scales."""
    if type(x) is not Operand:
        yield from () if x is None else (x,)
        return
    yield from _holding_elements(x.data)
    if x.encoding and isinstance(x.encoding.kind, LoweredFormat):
        for part in x.encoding.arrays:
            yield from _holding_elements(part)


def _tile_writes(spec: Spec) -> tuple[int, ...]:
    tile = spec.tile_epilogue
    return tile.arrays[tile.kind.reads :] if tile else ()


def _refuse(clashes: Sequence[_Pair], addresses: Sequence[int]) -> None:
    for x, y, low, high in clashes:
        distance = addresses[y.slot] - addresses[x.slot]
        if low < distance < high and _share_memory(x, y, distance):
            raise ValueError(
                "an out shares memory with another out, an array of its Layout's index or its Codebook's "
                "table or scales, or one of a tile epilogue's `writes` with any other array. Give it memory "
                "of its own."
            )


@lru_cache(maxsize=256)
def _share_memory(x: Region, y: Region, distance: int) -> bool:
    return np.shares_memory(array_at(x, _ANYWHERE), array_at(y, _ANYWHERE + distance))
