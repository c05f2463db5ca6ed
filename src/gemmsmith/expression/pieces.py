"""Parts of an expression that can run separately."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gemmsmith.expression.form import Expression, Parsed, Step, parse


class Piece(NamedTuple):
    """Part of an expression, with the indices that its operands have in the original."""

    expression: Expression
    accs: Sequence[int]
    arrays: Sequence[int]
    numbers: Sequence[int]


def pieces(expression: Expression, outputs_each: int) -> list[Piece] | None:
    """Return pieces with that many outputs, or None if together they would repeat most of the work."""
    parsed = parse(expression.text)
    found, steps_left = [], 2 * len(parsed.steps) + 8 * len(parsed.results)
    for start in range(0, len(parsed.results), outputs_each):
        found.append(piece_for(parsed, parsed.results[start : start + outputs_each], {}, keeps_accs=False))
        if (steps_left := steps_left - found[-1].expression.text.count(";")) < 0:
            return None
    return found


def steps_for(results: Sequence[str], steps: dict[str, Step]) -> list[Step]:
    """Return those of the steps that the results depend on, in order."""
    needed, waiting = set(), list(results)
    while waiting:
        if (name := waiting.pop()) in steps and name not in needed:
            needed.add(name)
            waiting += steps[name].operands
    return [steps[name] for name in sorted(needed, key=lambda name: int(name[1:]))]


def piece_for(
    parsed: Parsed, results: Sequence[str], inputs: Mapping[str, int], *, keeps_accs: bool = True
) -> Piece:
    """Return the steps that `results` need. The values named in `inputs` become its first arrays.

    Its operands are numbered as they are first read, so that equal pieces have equal text.
    """
    steps = steps_for(results, {x.target: x for x in parsed.written if x.target not in inputs})
    names = {name: f"array{i}" for name, i in inputs.items()}
    names |= {x.target: f"t{i}" for i, x in enumerate(steps)}
    read = dict.fromkeys([*(name for step in steps for name in step.operands), *results])
    numbers, indices = {name: i for i, name in enumerate(parsed.numbers)}, []
    kinds = ({} if keeps_accs else parsed.accs, 0), (parsed.arrays, len(set(inputs.values()))), (numbers, 0)
    for places, first in kinds:
        own = [name for name in read if name in places]
        names |= {name: f"{name.rstrip('0123456789')}{i}" for i, name in enumerate(own, first)}
        indices.append([places[name] for name in own])
    lines = [[names[x.target], "=", x.operation, *(names.get(y, y) for y in x.operands)] for x in steps]
    lines.append(["return", *(names.get(x, x) for x in results)])
    return Piece(Expression("; ".join(map(" ".join, lines)) + "," * (len(results) == 1)), *indices)
