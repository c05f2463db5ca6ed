"""Replay an expression, on NumPy arrays or in a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.components.expression.form import Expression
from gemmsmith.components.expression.operations import OPERATIONS
from gemmsmith.components.expression.promotion import Typed, assign_types
from gemmsmith.lang import Value
from gemmsmith.lang.types import Array


def evaluate(expression: Expression, acc: Array, arrays: Sequence[Array], numbers: Sequence[float]) -> Array:
    """The expression's value, in `acc`'s shape. It may be `acc` itself, but never one of `arrays`."""
    typed, inputs = _bind(expression, acc, arrays, numbers)
    steps, result = typed.parsed.steps, typed.parsed.result
    for name in typed.parsed.arrays:
        _check_broadcast(inputs[name].shape, acc.shape)
    last_use = {name: step.target for step in steps for name in step.operands if name != result}
    with np.errstate(all="ignore"):
        values = {name: np.asarray(x, typed.dtypes[name]) for name, x in inputs.items()}
        for (target, operation, operands), dtypes in zip(steps, typed.operand_dtypes, strict=True):
            converted = (np.asarray(values[x], dtype) for x, dtype in zip(operands, dtypes, strict=True))
            values[target] = np.asarray(OPERATIONS[operation].on_arrays(*converted))
            # Each of these may be as large as the product.
            values = {name: x for name, x in values.items() if last_use.get(name) != target}
    if values[result].shape == acc.shape and result not in typed.parsed.arrays:
        return values[result]
    return np.broadcast_to(values[result], acc.shape).copy()


def replay(expression: Expression, acc: Value, arrays: Sequence[Value], numbers: Sequence[Value]) -> Value:
    """The expression's value for one element, in the kernel being traced. It is not yet rounded.

    `arrays` are elements in their arrays' own types, and `numbers` have the types of `number_dtypes`.
    """
    typed, inputs = _bind(expression, acc, arrays, numbers)
    values: dict[str, Value] = {name: x.to(typed.dtypes[name]) for name, x in inputs.items()}
    for (target, operation, operands), dtypes in zip(typed.parsed.steps, typed.operand_dtypes, strict=True):
        converted = [values[x].to(dtype) for x, dtype in zip(operands, dtypes, strict=True)]
        values[target] = OPERATIONS[operation].in_kernel(*converted)
    return values[typed.parsed.result]


def _bind(
    expression: Expression, acc: Any, arrays: Sequence[Any], numbers: Sequence[Any]
) -> tuple[Typed, dict[str, Any]]:
    """The expression's types, and the operands that it uses, by name."""
    typed = assign_types(expression.text, acc.dtype, tuple(x.dtype for x in arrays))
    if len(numbers) != len(typed.parsed.numbers):
        raise ValueError(
            f"{expression.text!r} needs {len(typed.parsed.numbers)} numbers and was given {len(numbers)}. "
            "Pass the recording's numbers."
        )
    used = {name: arrays[place] for name, place in typed.parsed.arrays.items()}
    return typed, {"acc0": acc, **used, **dict(zip(typed.parsed.numbers, numbers, strict=True))}


def _check_broadcast(shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"the epilogue's array of shape {shape} doesn't broadcast to the product's shape {target}. "
            "Reshape it: one value for each row is `v[:, None]`."
        )
