"""Record a Python function as an Expression and its operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gemmsmith.components.expression.form import Expression
from gemmsmith.components.expression.traced import Number, Tape, Traced, active


class Recording(NamedTuple):
    expression: Expression
    arrays: tuple[Any, ...]  # those closed over, by first use; the text counts them after the parameters
    numbers: tuple[Number, ...]  # one for each use


def record(function: Callable[..., Any], extra: int = 0) -> Recording:
    """Call `function(acc, *parameters)` once, with `extra` parameters that stand for the first arrays."""
    if not callable(function):
        raise TypeError(f"an epilogue is a function, such as `gs.relu` or a lambda, not {function!r}")
    tape = Tape(extra)
    parameters = [Traced(tape, "acc0", 0)]
    for place in range(extra):
        parameters.append(Traced(tape, f"array{place}", 0))
    outer = active.tape
    active.tape = tape
    try:
        result = function(*parameters)
    finally:
        active.tape = outer

    if result is None or type(result) is tuple:
        mistake = "None. Add a `return`" if result is None else "a tuple. Make one call for each output"
        raise TypeError(f"an epilogue must return one value, and this one returned {mistake}.")
    name = tape.name(result)
    needs = result.needs if type(result) is Traced else 0
    if needs + 1 != 1 << len(tape.statements):
        tape, name = _pruned(tape, name, needs)
    tape.statements.append(f"return {name}")
    return Recording(Expression("; ".join(tape.statements)), tuple(tape.arrays), tuple(tape.numbers))


def _pruned(tape: Tape, result: str, needs: int) -> tuple[Tape, str]:
    """A tape with only the statements in `needs` and their operands, and the result's name on it."""
    kept = Tape(tape.extra)
    meanings: dict[str, Any] = {f"array{tape.extra + i}": x for i, x in enumerate(tape.arrays)}
    meanings.update({f"{type(x).__name__}{i}": x for i, x in enumerate(tape.numbers)})

    def renamed(name: str) -> str:
        return kept.name(meanings[name]) if name in meanings else name

    for place, statement in enumerate(tape.statements):
        if needs >> place & 1:
            old, _, operation, *operands = statement.split(" ")
            new = f"t{len(kept.statements)}"
            kept.statements.append(" ".join([new, "=", operation] + [renamed(name) for name in operands]))
            meanings[old] = Traced(kept, new, 0)
    return kept, renamed(result)
