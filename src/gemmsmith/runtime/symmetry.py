"""Notice, from a call's addresses, that it multiplies a matrix by its own transpose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from gemmsmith.core.call import Spec
from gemmsmith.core.view import View
from gemmsmith.lowering.symmetry import twins_of
from gemmsmith.runtime.binding import BoundPlan


def unless_symmetric(
    plan: BoundPlan, symmetric: Callable[[], BoundPlan], spec: Spec, views: Sequence[View]
) -> BoundPlan:
    """Return a bound plan that runs `plan`, or the one from `symmetric` for a matrix times its transpose.

    Most calls' shapes or strides rule that out, and they get `plan` itself.
    """
    if not (twins := twins_of(spec, views)):
        return plan
    (first, second), symmetric = twins.arrays[0], cache(symmetric)

    def run(arrays: Any, addresses: list[Any], numbers: Sequence[Any]) -> Any:
        if addresses[first] == addresses[second] and twins.hold(addresses, numbers):
            return symmetric()(arrays, addresses, numbers)
        return plan(arrays, addresses, numbers)

    return run
