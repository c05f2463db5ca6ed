"""An expression's text, and its parser.

    t0 = multiply acc0 float0; t1 = add t0 array0; t2 = relu t1; return t2

`acc0` is the accumulator and `array0` the first array operand. Numbers are counted together and named
for their Python type: `float0`, `int1`, `bool2`. Each number is used once.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from gemmsmith.components.expression.operations import OPERATIONS


@dataclass(frozen=True)
class Expression:
    """A pure elementwise function. It holds no operand, so it is the same whatever their values."""

    text: str


IDENTITY = Expression("return acc0")


class Step(NamedTuple):
    target: str
    operation: str
    operands: tuple[str, ...]


class Parsed(NamedTuple):
    steps: tuple[Step, ...]
    result: str
    arrays: dict[str, int]  # the place of each array that is used
    numbers: dict[str, type]  # in the order of their places


_NUMBER_TYPES: dict[str, type] = {"bool": bool, "int": int, "float": float}
_OPERAND = re.compile(r"(array|bool|int|float)(0|[1-9][0-9]*)")


@lru_cache(maxsize=1024)
def parse(text: str) -> Parsed:
    def malformed(cause: str) -> ValueError:
        return ValueError(f"{text!r} is not an expression: {cause}. Use the text of one that `record` gave.")

    steps: list[Step] = []
    arrays: dict[str, int] = {}
    numbers: dict[str, type] = {}
    assigned = {"acc0"}

    def use(name: str) -> str:
        match = _OPERAND.fullmatch(name)
        if match and match[1] == "array":
            arrays[name] = int(match[2])
        elif match and int(match[2]) == len(numbers):
            numbers[name] = _NUMBER_TYPES[match[1]]
        elif name not in assigned:
            raise malformed(f"{name!r} is not an array, an earlier step or the next number")
        return name

    *statements, last = (statement.split(" ") for statement in text.split("; "))
    for words in statements:
        target = f"t{len(steps)}"
        operation = OPERATIONS.get(words[2]) if len(words) > 2 and words[:2] == [target, "="] else None
        if operation is None or len(words) != 3 + operation.arity:
            raise malformed(f"{' '.join(words)!r} is not `{target} =` and an operation with its operands")
        steps.append(Step(target, words[2], tuple(map(use, words[3:]))))
        assigned.add(target)
    if len(last) != 2 or last[0] != "return":
        raise malformed("it doesn't end with `return` and one name")
    return Parsed(tuple(steps), use(last[1]), arrays, numbers)
