"""The type of every value in an expression. Both replays follow it, which is why they agree."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from gemmsmith.components.expression.form import Expression, Parsed, parse
from gemmsmith.components.expression.operations import BITWISE, COMPARISONS
from gemmsmith.lang import BOOL, F32, I64, U64, DType

# A Python number has only its class, and takes the type of what it meets (NEP 50).
_Type: TypeAlias = DType | type


class Typed(NamedTuple):
    parsed: Parsed
    dtypes: dict[str, DType]  # of each name; an array's is the one that it widens to
    operand_dtypes: tuple[tuple[DType, ...], ...]  # for each step, what its operands are converted to


def result_dtype(expression: Expression, acc_dtype: DType, array_dtypes: Sequence[DType]) -> DType:
    """The type of the expression's value, before it is rounded to the output's."""
    typed = assign_types(expression.text, acc_dtype, tuple(array_dtypes))
    return typed.dtypes[typed.parsed.result]


def number_dtypes(
    expression: Expression, acc_dtype: DType, array_dtypes: Sequence[DType]
) -> tuple[DType, ...]:
    """The type that each number has where it is used."""
    typed = assign_types(expression.text, acc_dtype, tuple(array_dtypes))
    return tuple(typed.dtypes[name] for name in typed.parsed.numbers)


@lru_cache(maxsize=1024)
def assign_types(text: str, acc_dtype: DType, array_dtypes: tuple[DType, ...]) -> Typed:
    parsed = parse(text)
    needed = max(parsed.arrays.values(), default=-1) + 1
    if needed > len(array_dtypes):
        raise ValueError(
            f"{text!r} needs {needed} arrays and was given {len(array_dtypes)}. "
            "Pass the extra parameters, then the recording's arrays."
        )
    acc = _computable(acc_dtype)
    dtypes = {"acc0": acc} | {name: _widened(array_dtypes[i], acc) for name, i in parsed.arrays.items()}
    operand_dtypes = []
    for target, operation, operands in parsed.steps:
        given = [parsed.numbers.get(name) or dtypes[name] for name in operands]
        if all(name in parsed.numbers for name in operands):
            given = [_alone(parsed.numbers[name], acc) for name in operands]
        *taken, dtypes[target] = _signature(operation, given)
        operand_dtypes.append(tuple(taken))
        dtypes |= {name: dtype for name, dtype in zip(operands, taken, strict=True) if name in parsed.numbers}
    if kind := parsed.numbers.get(parsed.result):
        dtypes[parsed.result] = _alone(kind, acc)
    return Typed(parsed, dtypes, tuple(operand_dtypes))


def _computable(dtype: DType) -> DType:
    """`dtype`, unless it is a float narrower than F32. Most of ml_dtypes' have the kind "V"."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "biufcV" or issubclass(dtype.type, np.void):
        raise TypeError(f"an epilogue can't compute with an array of {dtype}. Convert it to a numeric type.")
    return F32 if dtype.kind in "fV" and dtype.itemsize < 4 else np.dtype(dtype.type)


def _widened(dtype: DType, acc: DType) -> DType:
    dtype = _computable(dtype)
    if dtype == BOOL:
        return dtype
    if acc.kind in "fc":
        real = np.finfo(acc).dtype
        return real if dtype.kind in "iu" else np.promote_types(dtype, real)
    return np.promote_types(dtype, acc) if dtype.kind in "iu" else dtype


def _common(*types: _Type) -> DType:
    return np.result_type(*(t() if isinstance(t, type) else t for t in types))


def _alone(kind: type, acc: DType) -> DType:
    """The type of a number that meets nothing but other numbers."""
    return BOOL if kind is bool else _common(acc, kind)


def _signature(operation: str, given: list[_Type]) -> tuple[DType, ...]:
    """The types that NumPy converts the operands to, and then its result's."""
    if operation == "where":
        return BOOL, *[_common(*given[1:])] * 3
    if operation == "relu":
        return (_common(*given, int),) * 2
    common = _common(*given)
    if operation in COMPARISONS:
        if common.kind in "iu" and common != U64 and any(t is int for t in given):
            common = I64  # NumPy compares with a Python int by value, even one that the type can't hold
        return common, common, BOOL
    if operation == "power" and common.kind in "biu":
        raise TypeError(
            "an epilogue can raise integers only to the power 2. Multiply them, or use a float exponent."
        )
    try:
        signature = getattr(np, operation).resolve_dtypes((*[common] * len(given), None))
    except TypeError:
        if operation in BITWISE:
            remedy = "& | ^ ~ take booleans and integers, and bind tightly: write `(acc > 0) & (acc < 6)`."
        elif common == BOOL:
            remedy = "Use `~` or `^`, or make numbers with `gs.where(condition, 1, 0)`."
        else:
            remedy = "Apply it to real values."
        raise TypeError(f"an epilogue can't apply `{operation}` to {common}. {remedy}") from None
    return tuple(map(_computable, signature))
