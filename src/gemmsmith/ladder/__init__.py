"""From the naive kernel to the library's own, one idea at a time.

`STEPS["fma.naive"](a, b, c, alpha=2, beta=3)` sets c to alpha * a @ b + beta * c.
"""

from __future__ import annotations

from gemmsmith.ladder import ampere, fma, hopper, weights
from gemmsmith.ladder.step import Family, Step

__all__ = ["FAMILIES", "STEPS", "Family", "Step", "step_named"]

FAMILIES = {family.name: family for family in (fma.FAMILY, ampere.FAMILY, hopper.FAMILY, weights.FAMILY)}
STEPS = {step.full_name: step for family in FAMILIES.values() for step in family.steps}


def step_named(name: str) -> Step:
    """Return the step with this full name, or with this short name if only one family has it."""
    found = [step for step in STEPS.values() if name in (step.full_name, step.name)]
    if len(found) > 1:
        raise ValueError(f"{name!r} could be {' or '.join(step.full_name for step in found)}.")
    if not found:
        known = "; ".join(f"{x.name} ({', '.join(x.parents)})" for x in FAMILIES.values())
        raise ValueError(f"There is no step {name!r}. The families and their steps are {known}.")
    return found[0]
