"""The types that PyTorch gives under autocast when an epilogue is written as separate operations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from gemmsmith.expression.form import POSITION, Expression, parse
from gemmsmith.expression.integer_outputs import integer_outputs
from gemmsmith.expression.operations import CASTS, OPERATIONS, REDUCTIONS, base_of
from gemmsmith.expression.promotion import result_dtypes
from gemmsmith.lang import BOOL, F32, F64, I64, DType
from gemmsmith.lang.types import BYTE_FLOATS

# CUDA's autocast runs these in float32. `square` calls `pow`, and `number / x` calls `reciprocal`.
_FLOAT32_ON_CUDA = {
    "arccos", "arcsin", "cosh", "exp", "expm1", "log", "log10", "log1p", "log2", "power", "reciprocal",
    "rsqrt", "sinh", "softplus", "square", "tan", "sqrt.pow", "where.pow", "sum", "logsumexp",
}  # fmt: skip
_TYPED_AS_FIRST_OPERAND = "add.bias", "multiply.scale", "scaled"
_NUMBER, _ZERO_DIMENSIONAL, _TENSOR = range(3)


class _Value(NamedTuple):
    priority: int  # among floats, only those of the highest priority decide the type
    dtype: DType  # I64 stands for every integer type


@lru_cache(maxsize=1024)
def autocast_dtypes(
    expression: Expression, product: DType, arrays: tuple[tuple[DType, int], ...], *, on_cuda: bool
) -> tuple[DType, ...]:
    """Return each output's type, given the bare product's type, and each array's type and number of axes.

    An output of integers or booleans gets its type as it does outside autocast.
    """
    parsed = parse(expression.text)
    constants = parsed.numbers | {name: type(x) for name, x in parsed.literals.items()}
    values = {
        name: _Value(_NUMBER, {bool: BOOL, int: I64}.get(kind, F32)) for name, kind in constants.items()
    }
    values |= dict.fromkeys(POSITION, _Value(_NUMBER, I64))
    values |= dict.fromkeys(parsed.accs, _Value(_TENSOR, product))
    for name, place in parsed.arrays.items():
        dtype, axes = arrays[place]
        values[name] = _Value(_TENSOR if axes else _ZERO_DIMENSIONAL, _category(dtype))
    for target, operation, operands in parsed.written:
        given = [values[name] for name in operands]
        operation = base_of(operation) if base_of(operation) in REDUCTIONS else operation
        priority, dtype = values[target] = _result(operation, given)
        is_reciprocal = operation == "divide" and operands[0] in constants
        if on_cuda and (operation in _FLOAT32_ON_CUDA or is_reciprocal) and _is_float(dtype) and dtype != F64:
            values[target] = _Value(priority, F32)
    found = (values[name] for name in parsed.results)
    floats = (x.dtype if _is_wide_float(x.dtype) and x.priority != _NUMBER else product for x in found)
    integers = integer_outputs(expression, F32, [dtype for dtype, _ in arrays])
    unasked = (x.dtype if x else dtype for x, dtype in zip(integers, floats, strict=True))
    return tuple(dtype if cast is None else cast for dtype, cast in zip(unasked, parsed.casts, strict=True))


def _is_float(dtype: DType) -> bool:
    return dtype.kind not in "biu"


def _is_wide_float(dtype: DType) -> bool:
    return _is_float(dtype) and dtype not in BYTE_FLOATS


def _category(dtype: DType) -> DType:
    return I64 if dtype.kind in "iu" else dtype


def _result(operation: str, given: Sequence[_Value]) -> _Value:
    if operation in _TYPED_AS_FIRST_OPERAND:
        return given[0]
    priority, base = max(x.priority for x in given), base_of(operation)
    if base in CASTS:
        return _Value(priority, _category(CASTS[base]))
    if (kind := _kind_of_result(base, tuple(x.dtype for x in given))) != "f":
        return _Value(priority, BOOL if kind == "b" else I64)
    floats = [x for x in given[base == "where" :] if _is_wide_float(x.dtype)]
    highest = max((x.priority for x in floats), default=_NUMBER)
    dtypes = [x.dtype for x in floats if x.priority == highest] or [F32]
    return _Value(priority, reduce(_wider, dtypes))


def _wider(x: DType, y: DType) -> DType:
    return x if x == y else F64 if F64 in (x, y) else F32


@lru_cache(maxsize=1024)
def _kind_of_result(operation: str, dtypes: tuple[DType, ...]) -> str:
    operands = " ".join(f"array{i}" for i in range(OPERATIONS[operation].arity))
    operation += ".-1" * (operation in REDUCTIONS)
    return result_dtypes(Expression(f"t0 = {operation} {operands}; return t0"), F32, dtypes)[0].kind
