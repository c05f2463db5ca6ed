"""Operands of different types are multiplied in their common type, by the rule of the caller's library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays import is_complex, numpy_dtype
from gemmsmith.core.arithmetic import go_together
from gemmsmith.core.call import Spec, formats_of, leaves
from gemmsmith.expression import Expression, Recording
from gemmsmith.expression.operations import CASTS
from gemmsmith.lang import DType

Rule = Callable[[DType, DType], DType]  # raises TypeError if there is no common type


class Promotion(NamedTuple):
    """The conversions that give the operands a common type.

    A dense, real operand is converted by a transform in `spec`, so a kernel can do that as it loads.
    """

    spec: Spec
    copies: tuple[tuple[int, DType], ...]  # the slot of each other array to convert, and its new type

    def applied(self, arrays: Sequence[Any], convert: Callable[[Any, DType], Any]) -> list[Any]:
        converted = list(arrays)
        for slot, dtype in self.copies:
            converted[slot] = convert(converted[slot], dtype)
        return converted


def cast_to(dtype: DType) -> Expression:
    return Expression(f"t0 = cast_{dtype.name} acc0; return t0")


@lru_cache(maxsize=4096)
def promotion_of(spec: Spec, dtypes: tuple[Any, ...], rule: Rule = np.promote_types) -> Promotion | None:
    """Return the call's Promotion, or None if it needs none or can't have one.

    If it can't, the usual checks then name what is wrong.
    """
    forms = [form for x in spec.operands for form in formats_of(x)]
    if any(spec.transforms) or not all(form.can_change_dtype for form in forms):
        return None
    slots, is_einsum = [next(leaves(x)) for x in spec.operands], spec.options.subscripts is not None
    try:
        common, *others = given = [numpy_dtype(dtypes[slot]) for slot in slots]
        if len(set(given)) == 1 or (len(given) == 2 and go_together(*given)):
            return None
        if not is_einsum and (len(set(others)) > 1 or go_together(*given[:2])):
            return None
        for dtype in others:
            common = rule(common, dtype)
    except TypeError:
        return None
    if f"cast_{common.name}" not in CASTS:
        return None
    if forms or is_einsum or is_complex(common):
        part = np.finfo(common).dtype if is_complex(common) and len(given) == 2 else common
        wanted = [common if is_complex(x) else part for x in given]  # a real operand needn't become complex
        copies = [(slot, new) for slot, old, new in zip(slots, given, wanted, strict=True) if old != new]
        return Promotion(spec, tuple(copies)) if copies else None
    cast = Recording(cast_to(common), (), ())
    of_a, of_b = (None if x == common else cast for x in given[:2])
    return Promotion(spec._replace(transform_a=of_a, transform_b=of_b), ())
