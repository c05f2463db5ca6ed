"""Look at a call's arrays, find the plan for arrays like them, and run it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gemmsmith.arrays import Description, Library, library_of
from gemmsmith.core.call import Call, Spec
from gemmsmith.core.mixed_types import promotion_of
from gemmsmith.core.shapes import blame
from gemmsmith.runtime.context import Signature, current
from gemmsmith.runtime.overlaps import written_slots

_written = lru_cache(4096)(written_slots)


def run(spec: Spec, arrays: list[Any], numbers: Sequence[Any]) -> Any:
    """Return the result or the tuple of results, or None if the call has outs."""
    written = _written(spec) if spec.outs or spec.tile_epilogue else ()
    library, arrays, addresses, descriptions = inspect(arrays, written)
    is_alike = len(descriptions) == 2 and descriptions[0][0] is descriptions[1][0]
    if not is_alike and (promotion := promotion_of(spec, tuple([x[0] for x in descriptions]))):
        return run(promotion.spec, promotion.applied(arrays, _converted), numbers)
    plan = current.get().bound_plan(spec, library, descriptions)
    for slot in written:
        library.note_write(arrays[slot])
    return plan(arrays, addresses, numbers)


def signature_of(spec: Spec, arrays: list[Any]) -> Signature:
    library, arrays, _, descriptions = inspect(arrays, _written(spec))
    if promotion := promotion_of(spec, tuple([x[0] for x in descriptions])):
        return signature_of(promotion.spec, promotion.applied(arrays, _converted))
    return Signature(spec, library, descriptions)


def _converted(x: Any, dtype: Any) -> Any:
    if not hasattr(x, "astype"):
        raise TypeError(f"this product multiplies in {dtype}, and an operand is {x.dtype}. Convert it.")
    return x.astype(dtype)


def with_views(call: Call) -> Call:
    """Return the call with a View in place of each array."""
    spec, arrays, numbers = call.flatten()
    library, _, _, descriptions = inspect(arrays, _written(spec))
    return spec.bind(Signature(spec, library, descriptions).views, numbers)


def inspect(
    arrays: Sequence[Any], written: Sequence[int]
) -> tuple[Library, list[Any], list[int], tuple[Description, ...]]:
    """Return the library, arrays whose memory holds the values, their addresses, and their descriptions."""
    kind = type(arrays[0]) if arrays else np.ndarray  # gs.Zeros has no array
    library = library_of(kind)
    resolved, addresses, descriptions = [], [], []
    for slot, x in enumerate(arrays):
        if type(x) is not kind and (other := library_of(type(x))) is not library:
            names = f"{library.name}'s and {other.name}'s"
            reason = f"all the arrays must come from one library, and these are {names}. Convert them to a's."
            raise blame(TypeError(reason), slot)
        if slot in written:
            address, description = library.inspect_output(x)
        else:
            x, address, description = library.inspect(x)
        resolved.append(x)
        addresses.append(address)
        descriptions.append(description)
    return library, resolved, addresses, tuple(descriptions)
