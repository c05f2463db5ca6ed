"""The kernels that a product needs at other Ms, which its first call compiles beside its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence

from gemmsmith.core.gathers import row_gather
from gemmsmith.core.problem import Problem
from gemmsmith.lang import Program
from gemmsmith.planner.launches import Launches
from gemmsmith.planner.products import FIRST_POINTS, with_rows

# Besides the Ms that the cost model tells apart, these meet each family of kernels and each width of vector.
_OTHER_ROWS = 1, 2, 4, 9, 12, 16, 17, 18, 20, 24, 32, 65, 128, 192, 256, 2**16


def programs_for_other_rows(
    problems: Sequence[Problem], plan_of: Callable[[Sequence[Problem]], Launches]
) -> list[Program]:
    """Plan the problems at one M for each combination of choices. Return the programs, or their stand-ins."""
    if any(
        (x.a.indexing and not row_gather(x.a)) or any(y.indexing for y in x.result.outs) for x in problems
    ):
        return []  # M is part of a format or a layout
    programs, rows, planned = list[Program](), list(_OTHER_ROWS), set[int]()
    kinds: dict[Hashable, list[Hashable]] = {}
    while rows:
        for m in rows:
            with contextlib.suppress(ValueError):  # a call with that M would be refused
                plan = plan_of([with_rows(x, m) for x in problems])
                programs += [(plan.stand_in(i) or x).program for i, x in enumerate(plan.launches)]
                for key, kind_at in plan.kinds.items():
                    if key not in kinds and m > 1:
                        kinds[key] = [kind_at(x) for x in FIRST_POINTS]
        planned.update(rows)
        examples = dict(zip(zip(*kinds.values(), strict=True), FIRST_POINTS, strict=False)).values()
        rows = sorted({x for m in examples for x in (m - 1, m)} - planned)
    return list(dict.fromkeys(programs))
