"""Rough instruction counts of users' functions, which serve only to choose between kernels."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from gemmsmith.expression import Expression
from gemmsmith.expression.form import parse

_FREE = ("element", "view", "convert", "load_", "store_", "negative", "positive")
_SLOW = (
    *("exp", "log", "sin", "cos", "tan", "arc", "erf", "pow", "sqrt", "rsqrt", "cbrt", "hypot", "reciprocal"),
    *("divide", "floor_divide", "remainder", "fmod", "gelu", "silu", "sigmoid", "softplus", "normal_cdf"),
)
# A MUFU instruction counts as several.
_QUICK = {"gelu": 11, "normal_cdf": 10, "gelu_tanh": 7, "silu": 12, "sigmoid": 12}
_OTHERS = {"flushed_exp": 4}


def instructions(operations: Iterable[str]) -> int:
    """Estimate the instructions that these steps of an expression or a kernel take."""
    return sum(
        20 if x.startswith(_SLOW) and not x.startswith("logical") else _OTHERS.get(x, not x.startswith(_FREE))
        for x in operations
    )


@lru_cache(maxsize=1024)
def of_expression(expression: Expression, *, is_narrow: bool = False, in_rows: tuple[str, ...] = ()) -> int:
    """Estimate an expression's instructions. A 16-bit result (`is_narrow`) uses the fast activations.

    Steps that read only numbers and the arrays `in_rows` are free, since a row's elements share them.
    """
    parsed, names = parse(expression.text), []
    shared = {*in_rows, *parsed.numbers, *parsed.literals}
    for step in parsed.steps:
        if shared.issuperset(step.operands):
            shared.add(step.target)
        else:
            names.append(step.operation)
    return sum(_QUICK[x] if is_narrow and x in _QUICK else instructions([x]) for x in names)
