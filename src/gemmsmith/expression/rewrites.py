"""Rewrites of one expression into another.

They don't call the user's function, and keep the numbers' order.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from gemmsmith.expression.form import POSITION, Expression, Parsed, parse
from gemmsmith.expression.recording import Recording, record_on
from gemmsmith.expression.traced import Tape, Traced, active, apply


class Writer(Tape):
    """A tape for writing a new expression. Python numbers become literals on it."""

    def __init__(self) -> None:
        super().__init__(0)
        self.declared: list[str] = []

    def name(self, x: Any) -> str:
        return super().name(x) if type(x) is Traced else f"#{x!r}"

    def operand(self, name: str) -> Traced:
        return Traced(self, name)

    def number(self, kind: type) -> Traced:
        """Declare the new expression's next number, and return it."""
        self.declared.append(f"{kind.__name__}{len(self.declared)}")
        return self.operand(self.declared[-1])

    def widened(self, kind: str, place: int, is_pair: Sequence[bool]) -> tuple[Traced, Traced | None]:
        """Return an accumulator's or array's parts, after each one marked in `is_pair` has become two."""
        first = place + sum(is_pair[:place])
        return self.operand(f"{kind}{first}"), self.operand(f"{kind}{first + 1}") if is_pair[place] else None

    def fixed(self, parsed: Parsed) -> dict[str, Any]:
        """Return the positions and literals, which every rewrite keeps."""
        return {name: self.operand(name) for name in (*POSITION, *parsed.literals)}

    def same_operands(self, parsed: Parsed) -> dict[str, Any]:
        """Return all the operands, for a rewrite that keeps them. This declares the numbers."""
        values = self.fixed(parsed) | {name: self.operand(name) for name in (*parsed.accs, *parsed.arrays)}
        return values | {name: self.number(kind) for name, kind in parsed.numbers.items()}

    def written(self, function: Callable[[], Any]) -> Expression:
        text = record_on(self, function, 0).expression.text
        words = set(text.replace(";", "").removesuffix(",").split(" "))
        unused = [name for name in self.declared if name not in words]
        return Expression(f"unused {' '.join(unused)}; {text}" if unused else text)


def pairs(writer: Writer, parsed: Parsed, accs: bool, arrays: Sequence[bool]) -> dict[str, Any]:
    """Return each operand except the numbers as a pair, whose second part is None if it has only one."""
    if (last := max(parsed.arrays.values(), default=-1)) >= len(arrays):
        raise ValueError(f"the expression reads {last + 1} arrays, and {len(arrays)} were described")
    return {
        **{name: (x, None) for name, x in writer.fixed(parsed).items()},
        **{name: writer.widened("acc", i, [accs] * (i + 1)) for name, i in parsed.accs.items()},
        **{name: writer.widened("array", i, arrays) for name, i in parsed.arrays.items()},
    }


def walk(parsed: Parsed, values: dict[str, Any], rule: Callable[..., Any]) -> list[Any]:
    """Apply `rule(operation, *operands)` to each step, with variants kept, and return the results."""
    for target, operation, operands in parsed.written:
        values[target] = rule(operation, *(values[name] for name in operands))
    return [values[name] for name in parsed.results]


def zero_like(x: Traced) -> Traced:
    return apply("where", False, x, False)


@lru_cache(maxsize=1024)
def composed(outer: Expression, inner: Expression, inner_arrays: int) -> Expression:
    """Return `outer` applied to `inner`'s outputs, which keep their own types.

    The result takes `inner`'s accumulators. Its arrays are the `inner_arrays` that `inner` takes, then
    `outer`'s, and its numbers are `inner`'s, then `outer`'s.
    """
    writer, first, second = Writer(), parse(inner.text), parse(outer.text)
    if (last := max(second.accs.values(), default=-1)) >= inner.outputs:
        raise ValueError(f"the function needs {last + 1} accumulators, and there are {inner.outputs}")

    def results(parsed: Parsed, accs: dict[str, Traced], arrays_before: int) -> list[Traced]:
        arrays = {name: writer.operand(f"array{arrays_before + i}") for name, i in parsed.arrays.items()}
        numbers = {name: writer.number(kind) for name, kind in parsed.numbers.items()}
        return walk(parsed, writer.fixed(parsed) | accs | arrays | numbers, apply)

    def both() -> Any:
        middle = results(first, {name: writer.operand(name) for name in first.accs}, 0)
        outputs = results(second, {name: middle[i] for name, i in second.accs.items()}, inner_arrays)
        return tuple(outputs) if outer.returns_tuple else outputs[0]

    return writer.written(both)


@lru_cache(maxsize=1024)
def with_scaled_accumulators(expression: Expression, arrays: int) -> Expression:
    """Return the expression with each accumulator first multiplied by two scales.

    The scales are new arrays, which follow the expression's own `arrays`.

    The first scale is for every accumulator, and then each has one of its own.
    """
    writer, parsed = Writer(), parse(expression.text)

    def outputs() -> Any:
        values = writer.same_operands(parsed)
        for name, i in parsed.accs.items():
            scales = (writer.operand(f"array{place}") for place in (arrays, arrays + 1 + i))
            values[name] = apply("scaled", values[name], *scales)
        found = walk(parsed, values, apply)
        return tuple(found) if expression.returns_tuple else found[0]

    return writer.written(outputs)


def as_function(recording: Recording) -> Callable[..., Any]:
    """Return a function of the accumulators that, when recorded, gives the same recording."""
    expression, arrays, numbers = recording
    parsed = parse(expression.text)

    def function(*accs: Any) -> Any:
        assert active.tape is not None
        values: dict[str, Any] = {name: Traced(active.tape, name) for name in POSITION}
        values |= parsed.literals | dict(zip(parsed.numbers, numbers, strict=True))
        for name, kind in parsed.numbers.items():
            if hasattr(values[name], "shape"):  # a tensor that holds a number must not become an array
                values[name] = active.tape.deferred_number(kind, values[name])
        values |= {name: accs[i] for name, i in parsed.accs.items()}
        results = walk(parsed, values | {name: arrays[i] for name, i in parsed.arrays.items()}, apply)
        return tuple(results) if expression.returns_tuple else results[0]

    return function


@lru_cache(maxsize=1024)
def with_weak_arrays(expression: Expression, is_weak: tuple[bool, ...]) -> Expression:
    """Return the expression with some arrays promoted like Python numbers, as JAX's weak scalars are."""
    writer, parsed = Writer(), parse(expression.text)

    def outputs() -> Any:
        values = writer.same_operands(parsed)
        values |= {x: apply("positive.weak", values[x]) for x, i in parsed.arrays.items() if is_weak[i]}
        found = walk(parsed, values, apply)
        return tuple(found) if expression.returns_tuple else found[0]

    return writer.written(outputs) if any(is_weak) else expression


@lru_cache(maxsize=1024)
def without_last_casts(expression: Expression, outputs: tuple[bool, ...]) -> Expression:
    """Return the expression without the final cast of each marked output."""
    parsed = parse(expression.text)
    sources = {step.target: step.operands[0] for step in parsed.steps}
    names = [sources[name] if is_cut else name for name, is_cut in zip(parsed.results, outputs, strict=True)]
    steps = expression.text.rpartition("return")[0]
    return Expression(f"{steps}return {' '.join(names)}{',' * expression.text.endswith(',')}")


def with_pytorch_slopes(expression: Expression) -> Expression:
    """Return the expression with the method `.clip` differentiated as PyTorch does it."""
    return Expression(expression.text.replace(".clip ", ".first "))


def with_acc_as_array(expression: Expression, place: int) -> Expression:
    return Expression(re.sub(r"\bacc0\b", f"array{place}", expression.text))


@lru_cache(maxsize=1024)
def with_positions_swapped(expression: Expression) -> Expression:
    """Return the same function of a matrix's elements, for the matrix's transpose."""
    names = {"row": "column", "column": "row"}
    return Expression(re.sub(r"\b(row|column)\b", lambda match: names[match[0]], expression.text))
