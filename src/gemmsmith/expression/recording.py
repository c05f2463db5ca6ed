"""Record a Python function as an Expression and its operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gemmsmith.expression import diagnostics
from gemmsmith.expression.form import NUMBER_TYPES, Expression
from gemmsmith.expression.limits import check_length
from gemmsmith.expression.reductions import misuse_in
from gemmsmith.expression.traced import Tape, Traced, active


class Recording(NamedTuple):
    expression: Expression
    arrays: tuple[Any, ...]  # the closed-over arrays in order of first use, numbered after the parameters
    numbers: tuple[Any, ...]  # one for each use: a Python number, or a deferred one while PyTorch traces


_MOST_TEXTS = 4096
_WITHOUT_DEAD_CODE: dict[str, Expression] = {}  # expressions known to have no dead code, by their text
_new_tuple = tuple.__new__  # twice as quick as a NamedTuple's constructor


def record(function: Callable[..., Any], extra: int = 0, accumulators: int = 1) -> Recording:
    """Record `function` by calling it once. It takes the accumulators, then `extra` arrays."""
    recording = record_on(Tape(extra), function, accumulators)
    check_length(text := recording.expression.text)
    if misuse_in(text):
        tape = Tape(extra)
        tape.statements = diagnostics.Checked()
        record_on(tape, function, accumulators)  # raises the error at the user's line
    return recording


def record_on(tape: Tape, function: Callable[..., Any], accumulators: int) -> Recording:
    if accumulators == 1:
        parameters = [Traced(tape, "acc0")]
    elif accumulators == 2:
        parameters = [Traced(tape, "acc0"), Traced(tape, "acc1")]
    else:
        parameters = _parameters(tape, "acc", accumulators)
    if tape.extra:
        parameters += _parameters(tape, "array", tape.extra)
    outer = active.tape
    active.tape = tape
    try:
        result = function(*parameters)
    except (AttributeError, TypeError) as error:
        diagnostics.explain(error, function, accumulators, tape.extra)
        raise
    finally:
        active.tape = outer

    statements = tape.statements
    if type(result) is Traced and result.tape is tape:
        statements.append(f"return {result.name}")
    else:
        statements.append(_return_statement(tape, result))
    text = "; ".join(statements)
    if (expression := _WITHOUT_DEAD_CODE.get(text)) is None:
        if (pruned := _pruned(tape)) is not None:
            return pruned
        if len(_WITHOUT_DEAD_CODE) >= _MOST_TEXTS:
            _WITHOUT_DEAD_CODE.clear()
        expression = _WITHOUT_DEAD_CODE[text] = Expression(text)
    return _new_tuple(Recording, (expression, tuple(tape.arrays), tuple(tape.numbers)))


def _parameters(tape: Tape, kind: str, count: int) -> list[Traced]:
    return [Traced(tape, f"{kind}{place}") for place in range(count)]


def _return_statement(tape: Tape, result: Any) -> str:
    is_tuple, names = isinstance(result, tuple), []
    for x in result if is_tuple and len(result) else (result,):
        if x is None:
            raise TypeError(
                "a traced function must return a value, and this one returned None. Add a `return`."
            )
        if isinstance(x, (tuple, list)):
            raise TypeError("a traced function returns one value, or a flat tuple of them: `return x, y`.")
        names.append(tape.name(x))
    return f"return {' '.join(names)}{',' if is_tuple and len(names) == 1 else ''}"


def _pruned(tape: Tape) -> Recording | None:
    """Return the recording without the statements that no result needs, or None if there are none."""
    *statements, last = tape.statements
    results = last.removesuffix(",").split(" ")[1:]
    needed, steps = set(results), []
    for statement in reversed(statements):
        target, _, operation, *operands = statement.split(" ")
        if target in needed:
            needed.update(operands)
            steps.append((target, operation, operands))
    if len(steps) == len(statements):
        return None
    kept = Tape(tape.extra)
    names: dict[str, str] = {}

    def renamed(name: str) -> str:
        kind = name.rstrip("0123456789")
        if name not in names:
            if kind == "array" and 0 <= (place := int(name[len(kind) :]) - tape.extra) < len(tape.arrays):
                names[name] = kept.name(tape.arrays[place])
            elif kind in NUMBER_TYPES and (place := int(name[len(kind) :])) < len(tape.numbers):
                names[name] = kept.deferred_number(NUMBER_TYPES[kind], tape.numbers[place]).name
        return names.get(name, name)

    for place, (target, operation, operands) in enumerate(reversed(steps)):
        kept.statements.append(" ".join([f"t{place}", "=", operation, *map(renamed, operands)]))
        names[target] = f"t{place}"
    kept.statements.append(" ".join(["return", *map(renamed, results)]) + "," * last.endswith(","))
    return Recording(Expression("; ".join(kept.statements)), tuple(kept.arrays), tuple(kept.numbers))


def line_of_array(
    function: Callable[..., Any], place: int, extra: int = 0, accumulators: int = 1
) -> str | None:
    """Return where the user's code first uses an array, as "file:line: source". This is slow.

    `place` is the array's number in the text, which counts the `extra` parameters first.
    """
    tape = Tape(extra)
    statements = tape.statements = diagnostics.Located()
    arrays = record_on(tape, function, accumulators).arrays
    if not 0 <= place < extra + len(arrays):
        return None
    name = f"array{place}" if place < extra else tape.name(arrays[place - extra])
    for statement, line in zip(statements, statements.lines, strict=True):
        if name in statement.split(" ") and not statement.startswith("return"):
            return line
    return diagnostics.definition(function)  # the function returns the array unchanged
