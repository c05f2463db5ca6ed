"""Type promotion for every value in an expression. NumPy and kernels both follow it, so they agree."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from gemmsmith.arrays import COMPLEX32
from gemmsmith.expression.form import POSITION, Expression, Parsed, parse
from gemmsmith.expression.integer_ranges import may_wrap
from gemmsmith.expression.operations import (
    BITWISE,
    CASTS,
    COMPARISONS,
    OPERATIONS,
    REDUCTIONS,
    ROUNDINGS,
    base_of,
)
from gemmsmith.lang import BOOL, F32, F64, I64, U64, DType

# A Python number is weakly typed: it takes the type of the other operand (NEP 50). So does a position, and
# anything computed only from positions and numbers.
_Type: TypeAlias = DType | type
_CLASSES: dict[str, type] = {"b": bool, "i": int, "f": float, "c": complex}


class Typed(NamedTuple):
    parsed: Parsed
    dtypes: dict[str, DType]  # for every name except literals; an array has the type that it widens to
    operand_dtypes: tuple[tuple[DType, ...], ...]  # for each step, what its operands are converted to
    result_dtypes: tuple[DType, ...]
    wide_integers: frozenset[str]  # the steps whose integer results are held in float64


def result_dtypes(
    expression: Expression, acc_dtype: DType, array_dtypes: Sequence[DType]
) -> tuple[DType, ...]:
    """Return each output's type before its last rounding. A cast to a narrow float gives F32."""
    return assign_types(expression.text, acc_dtype, tuple(array_dtypes)).result_dtypes


def number_dtypes(
    expression: Expression, acc_dtype: DType, array_dtypes: Sequence[DType]
) -> tuple[DType, ...]:
    """Return the type in which each number is used, or one that serves all of its uses."""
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
    dtypes = dict.fromkeys(parsed.accs, acc) | dict.fromkeys(POSITION, I64)
    dtypes |= {name: _widened(array_dtypes[i], acc) for name, i in parsed.arrays.items()}
    constants = parsed.numbers | {name: type(x) for name, x in parsed.literals.items()}
    weak: dict[str, type] = constants | dict.fromkeys(POSITION, int)
    unsigned = {name for name, i in parsed.arrays.items() if array_dtypes[i].kind == "u"}
    # An integer that might overflow every integer type is held in float64, as NumPy does for int64 + uint64.
    wide_integers, too_large = set[str](), may_wrap(parsed, array_dtypes)
    operand_dtypes = []
    for target, variant, operands in parsed.written:
        operation = base_of(variant)
        if variant == "positive.weak":
            weak[operands[0]] = _CLASSES[dtypes[operands[0]].kind]
        given: list[_Type] = [weak.get(name) or dtypes[name] for name in operands]
        if any(x is not int and x == U64 for x in given):
            given = [U64 if name in unsigned else x for name, x in zip(operands, given, strict=True)]
            if operation in COMPARISONS:  # a position may be negative
                pairs = zip(operands, given, strict=True)
                given = [I64 if x is int and name not in constants else x for name, x in pairs]
        keeps_integers = False
        if acc.kind in "fc":
            is_whole = [x in wide_integers or _kind(t) in "iu" for x, t in zip(operands, given, strict=True)]
            if _makes_floats(operation, given, is_whole):
                real = np.finfo(acc).dtype
                given = [
                    t if not whole else float if t is int else real
                    for t, whole in zip(given, is_whole, strict=True)
                ]
            else:
                keeps_integers = operation not in CASTS and any(is_whole[operation == "where" :])
                given = [F64] * len(given) if target in too_large else given
        if operation in CASTS or not all(name in weak for name in operands):
            *taken, dtypes[target] = _signature(operation, given)
        elif all(name in constants for name in operands) and operation != "where" and not keeps_integers:
            *taken, dtypes[target] = _signature(operation, [_alone(weak[name], acc) for name in operands])
        else:
            *taken, dtypes[target] = (_stored(x, acc) for x in _signature(operation, given))
            weak[target] = _CLASSES[dtypes[target].kind]
        if keeps_integers and dtypes[target] == F64:
            wide_integers.add(target)
        operand_dtypes.append(tuple(taken))
    results = tuple(_alone(constants[x], acc) if x in constants else dtypes[x] for x in parsed.results)
    uses: dict[str, set[DType]] = {name: set() for name in parsed.numbers}
    names = (*(step.operands for step in parsed.steps), parsed.results)
    for operands, types in zip(names, (*operand_dtypes, results), strict=True):
        for name, dtype in zip(operands, types, strict=True):
            if name in uses:
                uses[name].add(dtype)
    for name, wanted in uses.items():
        dtypes[name] = wanted.pop() if len(wanted) == 1 else _for_all(parsed.numbers[name], wanted)
    return Typed(parsed, dtypes, tuple(operand_dtypes), results, frozenset(wide_integers))


def widest_integer(expression: Expression, dtype: DType, array_dtypes: Sequence[DType]) -> DType:
    """Return an integer product's result type, widened so that a wider c, bias or array doesn't wrap."""
    parsed = parse(expression.text)
    weak = {parsed.arrays.get(x.operands[0]) for x in parsed.written if x.operation == "positive.weak"}
    common = np.result_type(
        dtype, *(x for i, x in enumerate(array_dtypes) if x.kind in "iu" and i not in weak)
    )
    if common.kind in "iu":
        return common
    return U64 if U64 in result_dtypes(expression, dtype, array_dtypes) else I64


def _kind(x: _Type) -> str:
    return np.dtype(x).kind


def _makes_floats(operation: str, given: Sequence[_Type], is_whole: Sequence[bool]) -> bool:
    """Return whether this step turns its integer operands into floats."""
    values = list(zip(given, is_whole, strict=True))[operation == "where" :]
    if operation in CASTS or operation.startswith("logical_") or not any(whole for _, whole in values):
        return False
    if operation in ("power", "reciprocal") or any(_kind(x) in "fc" and not whole for x, whole in values):
        return True
    return any(x.kind == "f" for x in _signature(operation, [I64] * len(given)))


def _for_all(kind: type, uses: set[DType]) -> DType:
    """Return a type from which a number converts to each of `uses` just as the Python number would."""
    return reduce(np.promote_types, uses) if len({x.kind for x in uses}) == 1 else np.dtype(kind)


def _computable(dtype: DType) -> DType:
    """Return `dtype`, or F32 for a narrower float. Most of ml_dtypes' floats have the kind "V"."""
    dtype = np.dtype(np.complex64 if dtype == COMPLEX32 else dtype)
    if dtype.kind not in "biufcV" or issubclass(dtype.type, np.void):
        raise TypeError(f"a traced function can't compute with an array of {dtype}. Make it a numeric type.")
    return F32 if dtype.kind in "fV" and dtype.itemsize < 4 else np.dtype(dtype.type)


def _widened(dtype: DType, acc: DType) -> DType:
    dtype = _computable(dtype)
    if dtype == BOOL:
        return dtype
    if dtype.kind not in "iu":
        return np.promote_types(dtype, np.finfo(acc).dtype) if acc.kind in "fc" else dtype
    common = np.promote_types(dtype, acc)
    return common if acc.kind in "biu" and common.kind in "iu" else U64 if dtype == U64 else I64


def _common(*types: _Type) -> DType:
    return np.result_type(*(t() if isinstance(t, type) else t for t in types))


def _alone(kind: type, acc: DType) -> DType:
    """Return the type of a number that is combined only with other numbers."""
    return BOOL if kind is bool else _common(np.finfo(acc).dtype if acc.kind == "c" else acc, kind)


def _stored(dtype: DType, acc: DType) -> DType:
    """Return the type in which positions and numbers combine: int64, or the accumulator's float type."""
    return I64 if dtype.kind in "iu" else _alone(_CLASSES[dtype.kind], acc)


def reduction_dtypes(kind: str, value: DType, acc: DType) -> tuple[DType, DType]:
    """Return the type in which values of the type `value` are reduced, and the type of the result."""
    if acc.kind in "fc" and value.kind in "iu" and kind in ("mean", "logsumexp"):
        value = np.finfo(acc).dtype
    return _reduction_signature(kind, value)


def _reduction_signature(kind: str, dtype: DType) -> tuple[DType, DType]:
    if dtype.kind == "c":
        raise TypeError(f"`{kind}` can't reduce {dtype}. Reduce `.real` and `.imag`, or `abs`, of the value.")
    if dtype.kind != "f" and kind in ("mean", "logsumexp"):
        dtype = F32 if dtype == BOOL else F64
    elif dtype.kind != "f" and kind == "sum":
        dtype = U64 if dtype.kind == "u" else I64
    return dtype, I64 if kind.startswith("arg") else dtype


def _signature(operation: str, given: list[_Type]) -> tuple[DType, ...]:
    """Return the types that NumPy converts the operands to, followed by the result's type."""
    if operation == "where":
        return BOOL, *[_common(*given[1:])] * 3
    if operation == "relu":
        return (_common(*given, int),) * 2
    if operation.startswith("logical_"):
        return (BOOL,) * (len(given) + 1)
    common = _common(*given)
    if operation in CASTS:
        if common.kind == "c" and CASTS[operation].kind != "c":
            raise TypeError(f"a cast to {CASTS[operation]} would drop an imaginary part. Take `.real` first.")
        return common, _computable(CASTS[operation])
    if operation in REDUCTIONS:
        return _reduction_signature(operation, common)
    if operation in ("real", "imag"):
        return common, np.finfo(common).dtype if common.kind == "c" else common
    if operation == "angle":
        common = _computable(_common(common, float))
        return common, np.finfo(common).dtype
    if operation in ROUNDINGS and common.kind in "biu":
        return common, common  # NumPy does this since 2.1
    if operation == "scaled":
        return (_common(common, float),) * 4
    if operation in COMPARISONS:
        # Uint64 and a signed type compare by value.
        if common == F64 and all(_kind(x) in "iu" for x in given):
            return *(I64 if _kind(x) == "i" else U64 for x in given), BOOL
        if common.kind in "iu" and common != U64 and any(t is int for t in given):
            common = I64  # NumPy compares with a Python int by value, even one that the type can't hold
        return common, common, BOOL
    if operation == "power" and common.kind in "biu":
        raise TypeError(
            "a traced function can raise integers only to a Python int from 0 to 16. "
            "Use a float exponent, or `1 << n` for a power of two."
        )
    try:
        ufunc = getattr(np, OPERATIONS[operation].typed_like or operation)
        signature = ufunc.resolve_dtypes((*[common] * len(given), None))
    except TypeError:
        if operation in BITWISE:
            remedy = "& | ^ ~ take booleans and integers, and bind tightly: write `(acc > 0) & (acc < 6)`."
        elif common == BOOL:
            remedy = "Use `~` or `^`, or make numbers with `gs.where(condition, 1, 0)`."
        elif operation.endswith("_shift"):
            remedy = "Shift integers, or multiply by a power of two."
        else:
            remedy = "Apply it to real values."
        raise TypeError(f"a traced function can't apply `{operation}` to {common}. {remedy}") from None
    return tuple(map(_computable, signature))
