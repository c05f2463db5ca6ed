"""The split of an expression with many outputs into smaller ones that can run separately."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith.expression.form import Expression, Parsed, Step, parse


class Piece(NamedTuple):
    """A smaller expression, with the indices that its outputs and operands have in the original."""

    expression: Expression
    outputs: Sequence[int]
    accs: Sequence[int]
    arrays: Sequence[int]
    numbers: Sequence[int]


def pieces(expression: Expression, outputs_each: int) -> list[Piece] | None:
    """Return pieces with that many outputs, or None if together they would repeat most of the work.

    A piece that reads no accumulator lists the first one, since an accumulator gives an expression its types.
    """
    parsed = parse(expression.text)
    steps, numbers = {x.target: x for x in parsed.written}, {x: i for i, x in enumerate(parsed.numbers)}
    found, steps_left = [], 2 * len(steps) + 8 * len(parsed.results)
    for start in range(0, len(parsed.results), outputs_each):
        outputs = range(start, min(start + outputs_each, len(parsed.results)))
        needed = steps_for([parsed.results[i] for i in outputs], steps)
        if (steps_left := steps_left - len(needed)) < 0:
            return None
        found.append(_piece(parsed, needed, outputs, numbers))
    return found


def steps_for(results: Sequence[str], steps: dict[str, Step]) -> list[Step]:
    """Return those of the steps that the results depend on, in order."""
    needed, waiting = set(), list(results)
    while waiting:
        if (name := waiting.pop()) in steps and name not in needed:
            needed.add(name)
            waiting += steps[name].operands
    return [steps[name] for name in sorted(needed, key=lambda name: int(name[1:]))]


def _piece(parsed: Parsed, steps: Sequence[Step], outputs: range, numbers: dict[str, int]) -> Piece:
    names = {step.target: f"t{i}" for i, step in enumerate(steps)}
    accs, arrays, used_numbers = list[int](), list[int](), list[int]()

    def renamed(name: str) -> str:
        for places, used in ((parsed.accs, accs), (parsed.arrays, arrays), (numbers, used_numbers)):
            if name in places and name not in names:
                names[name] = f"{name.rstrip('0123456789')}{len(used)}"
                used.append(places[name])
        return names.get(name, name)

    statements = [" ".join([names[x.target], "=", x.operation, *map(renamed, x.operands)]) for x in steps]
    statements.append(" ".join(["return", *(renamed(parsed.results[i]) for i in outputs)]))
    return Piece(Expression("; ".join(statements)), outputs, accs or [0], arrays, used_numbers)
