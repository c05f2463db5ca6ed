"""An expression's text, and its parser.

    t0 = multiply acc0 float0; t1 = add t0 array0; t2 = relu t1; return t2

`acc0` is the first accumulator and `array0` the first array operand. `row` and `column` are the element's
position. Numbers are counted together and named for their Python type: `float0`, `int1`, `bool2`,
`complex3`. A literal, such as `#0.5`, is a number whose value is part of the text. Numbers that no step
needs are listed first, as in `unused float1; ...`. A tuple is `return t2 t3`, or `return t2,` with one item.
An operation with a dot, such as `add.bias`, is one of the `VARIANTS` in `operations`, or a reduction.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from gemmsmith.expression.operations import CASTS, OPERATIONS, REDUCTIONS, base_of
from gemmsmith.lang import DType

POSITION = ("row", "column")


class Expression(NamedTuple):
    """A pure elementwise function. It holds no operand, so it is the same whatever their values."""

    text: str

    @property
    def outputs(self) -> int:
        return self.text.rpartition("return")[2].count(" ")

    @property
    def returns_tuple(self) -> bool:
        return self.text.endswith(",") or self.outputs > 1

    @property
    def uses_position(self) -> bool:
        return any(map(self.uses, POSITION))

    @property
    def has_complex_values(self) -> bool:
        """Whether the expression reads a complex number, or casts to a complex type."""
        parsed = parse(self.text)
        casts = (CASTS.get(step.operation) for step in parsed.steps)
        return complex in parsed.numbers.values() or any(x is not None and x.kind == "c" for x in casts)

    def uses(self, operand: str) -> bool:
        return operand in parse(self.text).operands

    @property
    def casts(self) -> tuple[DType | None, ...]:
        """For each output, the type that its last step casts to, or None if that step isn't a cast.

        A cast to a float also counts through the reductions that keep a float's type.
        """
        return parse(self.text).casts


IDENTITY = Expression("return acc0")


class Step(NamedTuple):
    target: str
    operation: str
    operands: tuple[str, ...]


class Parsed(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[str, ...]
    accs: dict[str, int]  # the index of each accumulator that is used
    arrays: dict[str, int]  # the index of each array that is used
    numbers: dict[str, type]  # the type of every number, in order
    literals: dict[str, float]
    casts: tuple[DType | None, ...]
    operands: frozenset[str]  # every name that a step or a result reads
    written: tuple[Step, ...]  # the steps with their variants, where `steps` has only base operations


NUMBER_TYPES: dict[str, type] = {"bool": bool, "int": int, "float": float, "complex": complex}
_OPERAND = re.compile(r"(acc|array|bool|int|float|complex)(0|[1-9][0-9]*)")
_REDUCTION = re.compile(rf"({'|'.join(REDUCTIONS)})\.-?[0-9]+(\.keepdims)?")
_LITERAL = re.compile(r"#(?:(True|False)|(-?[0-9]+)|(-?(?:inf|nan|[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)))")


def _last_cast(name: str, steps: dict[str, Step]) -> DType | None:
    if name not in steps:
        return None
    _, operation, operands = steps[name]
    if base_of(operation) in REDUCTIONS and not operation.startswith("arg"):
        cast = _last_cast(operands[0], steps)
        return cast if cast is not None and cast.kind not in "biu" and cast.itemsize > 1 else None
    return CASTS.get(operation)


@lru_cache(maxsize=1024)
def parse(text: str) -> Parsed:
    def malformed(cause: str) -> ValueError:
        return ValueError(f"{text!r} is not an expression: {cause}. Use the text of one that `record` gave.")

    steps: dict[str, Step] = {}
    places: dict[str, dict[str, int]] = {kind: {} for kind in ("acc", "array", *NUMBER_TYPES)}
    literals: dict[str, float] = {}

    def use(name: str) -> str:
        if match := _OPERAND.fullmatch(name):
            places[match[1]][name] = int(match[2])
        elif match := _LITERAL.fullmatch(name):
            literals[name] = (
                match[1] == "True" if match[1] else int(match[2]) if match[2] else float(match[3])
            )
        elif name not in steps and name not in POSITION:
            raise malformed(f"{name!r} is not an operand or an earlier step")
        return name

    *statements, last = (statement.split(" ") for statement in text.removesuffix(",").split("; "))
    if statements and statements[0][0] == "unused":
        for name in statements.pop(0)[1:]:
            use(name)
    for words in statements:
        target = f"t{len(steps)}"
        name = (
            words[2] if len(words) > 2 and words[:2] == [target, "="] and words[2] not in REDUCTIONS else ""
        )
        operation = OPERATIONS.get(base_of(name) if _REDUCTION.fullmatch(name) else name)
        if operation is None or len(words) != 3 + operation.arity:
            raise malformed(f"{' '.join(words)!r} is not `{target} =` and an operation with its operands")
        steps[target] = Step(target, words[2], tuple(map(use, words[3:])))
    if len(last) < 2 or last[0] != "return":
        raise malformed("it doesn't end with `return` and names")
    results = tuple(map(use, last[1:]))
    numbered = sorted((place, name, kind) for kind in NUMBER_TYPES for name, place in places[kind].items())
    if [place for place, _, _ in numbered] != list(range(len(numbered))):
        raise malformed("its numbers aren't counted from 0")
    numbers = {name: NUMBER_TYPES[kind] for _, name, kind in numbered}
    casts = tuple(_last_cast(name, steps) for name in results)
    bases = tuple(
        Step(target, base_of(operation), operands) for target, operation, operands in steps.values()
    )
    used = frozenset(results).union(*(step.operands for step in bases))
    return Parsed(
        bases, results, places["acc"], places["array"], numbers, literals, casts, used, tuple(steps.values())
    )
