"""From the naive kernel to the library's own, one idea at a time.

`STEPS["fma.naive"](a, b, c, alpha=2, beta=3)` sets c to alpha * a @ b + beta * c.
"""

from __future__ import annotations

from gemmsmith.ladder import ampere, fma, hopper
from gemmsmith.ladder.step import Family, Step

__all__ = ["FAMILIES", "STEPS", "Family", "Step"]

FAMILIES = {family.name: family for family in (fma.FAMILY, ampere.FAMILY, hopper.FAMILY)}
STEPS = {step.full_name: step for family in FAMILIES.values() for step in family.steps}
