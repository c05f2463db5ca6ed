"""One output of an expression, without the steps that only its other outputs need."""

from __future__ import annotations

from functools import lru_cache

from gemmsmith.expression.form import Expression, Step, parse


@lru_cache(maxsize=1024)
def _steps_by_name(expression: Expression) -> dict[str, Step]:
    return {step.target: step for step in parse(expression.text).written}


def _names_behind(expression: Expression, output: int) -> set[str]:
    """Return every step and operand that an output depends on."""
    steps, waiting, found = _steps_by_name(expression), [parse(expression.text).results[output]], set[str]()
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += steps[name].operands if name in steps else ()
    return found


def accumulators_behind(expression: Expression, output: int) -> list[int]:
    accs = parse(expression.text).accs
    return sorted(accs[name] for name in _names_behind(expression, output) if name in accs)


def only_output(expression: Expression, output: int) -> tuple[Expression, list[int]]:
    """Return an expression for an output that reads one accumulator, and the places of the arrays it reads.

    It takes all the same numbers.
    """
    parsed, steps = parse(expression.text), _steps_by_name(expression)
    names = _names_behind(expression, output)
    arrays = sorted(parsed.arrays[name] for name in names if name in parsed.arrays)
    targets = sorted(names & steps.keys(), key=lambda name: int(name[1:]))
    renamed = {name: f"t{i}" for i, name in enumerate(targets)}
    renamed |= {f"array{place}": f"array{i}" for i, place in enumerate(arrays)}
    renamed |= {name: "acc0" for name in names if name in parsed.accs}
    unused = [name for name in parsed.numbers if name not in names]
    statements = [["unused", *unused]] if unused else []
    statements += [[name, "=", steps[name].operation, *steps[name].operands] for name in targets]
    statements.append(["return", parsed.results[output]])
    return Expression("; ".join(" ".join(renamed.get(x, x) for x in words) for words in statements)), arrays
