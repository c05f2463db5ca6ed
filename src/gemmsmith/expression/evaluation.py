"""Evaluation of an expression, on NumPy arrays or in a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gemmsmith.expression.form import POSITION, Expression, parse
from gemmsmith.expression.operations import CASTS, OPERATIONS
from gemmsmith.expression.promotion import Typed, assign_types
from gemmsmith.lang import F32, I32, I64, DType, Value, apply_wrapping, lift
from gemmsmith.lang.types import NARROW_FLOATS, Array

# For each operation, these are the operands in which a small error stays small and decides no branch.
_BENIGN = {
    **dict.fromkeys(("add", "subtract", "multiply", "maximum", "minimum"), (0, 1)),
    **dict.fromkeys(("negative", "positive", "relu", "divide"), (0,)),
    "where": (1, 2),
}


def evaluate(
    expression: Expression,
    accs: Sequence[Array],
    arrays: Sequence[Array],
    numbers: Sequence[complex],
    position: tuple[Array, Array] | None = None,
) -> list[Array]:
    """Return the outputs, in the shape of `accs`, or of `position` if there are no accumulators.

    An output may share memory with an accumulator, but never with another output, a position or an array.
    """
    typed, values = _bind(expression, accs, arrays, numbers, position)
    steps, results = typed.parsed.steps, typed.parsed.results
    shape = np.broadcast_shapes(*(np.shape(x) for x in (accs if len(accs) else position or ())))
    for name in typed.parsed.arrays:
        _check_broadcast(values[name].shape, shape)
    last_use = {name: step.target for step in steps for name in step.operands}
    last_use |= dict.fromkeys(results, "return")
    with np.errstate(all="ignore"):
        values |= {
            x: np.asarray(values[x], typed.dtypes[x]) for x in (*typed.parsed.accs, *typed.parsed.arrays)
        }
        for (target, operation, operands), dtypes in zip(steps, typed.operand_dtypes, strict=True):
            converted = (np.asarray(values[x], dtype) for x, dtype in zip(operands, dtypes, strict=True))
            values[target] = np.asarray(OPERATIONS[operation].on_arrays(*converted))
            # Free each value after its last use, since it may be as large as the product.
            for name in operands:
                if last_use.get(name) == target:
                    values.pop(name, None)
        outputs, taken = list[Array](), {id(_owner(x)) for x in (*arrays, *(position or ()))}
        for name, dtype in zip(results, typed.result_dtypes, strict=True):
            x = np.asarray(values[name], dtype)
            is_own = id(_owner(x)) not in taken and x.shape == shape
            outputs.append(x if is_own else np.broadcast_to(x, shape).copy())
            taken.add(id(_owner(outputs[-1])))
    return outputs


def _owner(x: Array) -> Array:
    """Return the array that `x` is a view of, or else `x`."""
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x


def replay(
    expression: Expression,
    accs: Sequence[Value],
    arrays: Sequence[Value],
    numbers: Sequence[Value],
    position: tuple[Value, Value] | None = None,
    rounded_to: Sequence[DType] = (),
    offsets: tuple[int, int] = (0, 0),
) -> list[Value]:
    """Compute one element's outputs in the kernel being traced, without their last rounding.

    `arrays` are elements in their arrays' own types, and `numbers` have the types of `number_dtypes`.
    `rounded_to` is the type that each output will be rounded to, which may allow approximate activations.
    `offsets` are the constant parts of `position`, by which it differs from the thread's other elements'.
    """
    typed, values = _bind(expression, accs, arrays, numbers, position)
    tolerant, redundant = _shortcuts(expression.text, tuple(rounded_to))
    # Integers stay narrow until a step needs them, since converting 64 bits to a float is slower.
    floats = (x for x in (*typed.parsed.accs, *typed.parsed.arrays) if typed.dtypes[x].kind not in "iu")
    values |= {x: values[x].to(typed.dtypes[x]) for x in floats}

    def read(name: str, dtype: DType) -> Value:
        x = values[name]
        return x.to(dtype) if isinstance(x, Value) else lift(x, dtype)

    for (target, name, operands), dtypes in zip(typed.parsed.steps, typed.operand_dtypes, strict=True):
        if name == "subtract" and set(operands) == set(POSITION):  # this fits in the positions' own 32 bits
            values[target] = values[operands[0]] - values[operands[1]]
            continue
        if name in ("equal", "not_equal") and dtypes == (I64, I64) and operands[0] in POSITION:
            place, other = values[operands[0]], values[operands[1]]
            if isinstance(other, Value) and other.dtype in (I32, I64):
                # The elements then share one difference, and no register holds each one's position.
                offset = offsets[POSITION.index(operands[0])]
                distance = apply_wrapping("subtract", other, (place - offset).to(other.dtype))
                values[target] = apply_wrapping(name, distance, lift(offset, other.dtype))
                continue
        operation = OPERATIONS[name]
        converted = [read(x, dtype) for x, dtype in zip(operands, dtypes, strict=True)]
        if target in redundant and dtypes == (F32,):
            values[target] = converted[0]
        elif target in tolerant and dtypes == (F32,) and operation.approximate:
            values[target] = operation.approximate(*converted)
        else:
            values[target] = operation.in_kernel(*converted)
    return [read(x, dtype) for x, dtype in zip(typed.parsed.results, typed.result_dtypes, strict=True)]


@lru_cache(maxsize=1024)
def _shortcuts(text: str, rounded_to: tuple[DType, ...]) -> tuple[set[str], set[str]]:
    """Return the steps that may be approximate, and the casts that the last rounding makes redundant."""
    if not rounded_to:
        return set(), set()
    parsed = parse(text)
    outputs = list(zip(parsed.results, rounded_to, strict=True))
    read = {name for step in parsed.steps for name in step.operands}
    exact = {name for name, dtype in outputs if dtype not in NARROW_FLOATS}
    redundant, roundings = set(), dict[str, set[DType]]()
    for name, dtype in outputs:
        roundings.setdefault(name, set()).add(dtype)
    for target, operation, operands in reversed(parsed.steps):
        benign = () if target in exact else _BENIGN.get(operation, ())
        if operation in CASTS and target not in read:
            cast = CASTS[operation]
            if cast in NARROW_FLOATS or (cast.kind == "f" and target not in exact):
                benign = (0,)
            if cast in NARROW_FLOATS and roundings.get(target, set()) <= {cast}:
                redundant.add(target)
        exact |= {name for place, name in enumerate(operands) if place not in benign}
    return {step.target for step in parsed.steps} - exact, redundant


def _bind(
    expression: Expression,
    accs: Sequence[Any],
    arrays: Sequence[Any],
    numbers: Sequence[Any],
    position: tuple[Any, Any] | None,
) -> tuple[Typed, dict[str, Any]]:
    """Return the expression's types, and the values of its operands by name."""
    text = expression.text
    typed = assign_types(text, accs[0].dtype if len(accs) else I64, tuple(x.dtype for x in arrays))
    parsed = typed.parsed
    if len(numbers) != len(parsed.numbers):
        raise ValueError(
            f"{text!r} needs {len(parsed.numbers)} numbers and was given {len(numbers)}. "
            "Pass the recording's numbers."
        )
    if (last := max(parsed.accs.values(), default=-1)) >= len(accs):
        raise ValueError(f"{text!r} needs {last + 1} accumulators and was given {len(accs)}")
    if position is None and expression.uses_position:
        raise TypeError("`gs.row()` and `gs.column()` have no meaning in this function. Close over an array.")
    return typed, {
        **{name: accs[place] for name, place in parsed.accs.items()},
        **{name: arrays[place] for name, place in parsed.arrays.items()},
        **dict(zip(parsed.numbers, numbers, strict=True)),
        **dict(zip(POSITION, position or (), strict=False)),
        **parsed.literals,
    }


def _check_broadcast(shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"the function's array of shape {shape} doesn't broadcast to the shape of its values, {target}. "
            "Reshape it: one value for each row is `v[:, None]`."
        )
