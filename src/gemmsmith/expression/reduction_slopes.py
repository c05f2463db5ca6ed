"""The derivatives of reductions, as functions of one element.

A reduction's derivative gives each element a weight: 1 in a sum, its softmax in a logsumexp, and in a maximum
1 for the element that won. A cotangent is spread by those weights, and tangents are added up by them.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from gemmsmith.expression.cotangents import Reverse
from gemmsmith.expression.form import Expression, parse
from gemmsmith.expression.reductions import Reduction
from gemmsmith.expression.rewrites import Writer, walk
from gemmsmith.expression.traced import apply


class Weights(NamedTuple):
    """One reduction's weights. A mean reads one more number, and all but a sum and a mean one more array."""

    kind: str
    position: str  # "row" or "column", which counts along the reduced axis

    def applied(self, writer: Writer, x: Any, value: Any, arrays: list[Any]) -> Any:
        """Return `x` times the weight of the element `value`. This takes its array from `arrays`."""
        if self.kind == "sum":
            return x
        if self.kind == "mean":
            return x / writer.number(int)
        known = arrays.pop(0)
        if self.kind == "logsumexp":
            return x * apply("flushed_exp", value - known)
        return apply("where", writer.operand(self.position) == known, x, 0)


@lru_cache(maxsize=1024)
def slopes(rule: Reverse, array_count: int, seeds: tuple[Weights | bool, ...]) -> Expression:
    """Return an epilogue that gives the distinct cotangents of `rule.gives`, in that order.

    `seeds` says for each output of the rule's function whether it has a cotangent, and how it is reduced.
    The epilogue reads the function's own arrays, and then each cotangent followed by its weights' array.
    """
    writer, forward = Writer(), parse(rule.forward.text)

    def outputs() -> tuple[Any, ...]:
        operands = writer.same_operands(forward)
        values = walk(forward, dict(operands), apply)
        arrays = [writer.operand(f"array{i}") for i in range(array_count + 2 * len(seeds))]
        own, later, found = arrays[:array_count], arrays[array_count:], list[Any]()
        for seed, value in zip(seeds, values, strict=False):
            x = later.pop(0) if seed else None
            found.append(seed.applied(writer, x, value, later) if isinstance(seed, Weights) else x)
        if rule.backward:
            backward, known = parse(rule.backward.text), [*values[len(seeds) :], *own, *found]
            read = {f"array{i}": known[place] for i, place in enumerate(rule.reads)}
            found += walk(backward, operands | writer.fixed(backward) | read, apply)
        return tuple([found[i] for i in dict.fromkeys(rule.gives) if i is not None])

    return writer.written(outputs)


@lru_cache(maxsize=1024)
def weighted_sum(weights: Weights, reduction: Reduction) -> Expression:
    """Return an epilogue that gives a reduction's tangent. It reads the values' tangents, and the values."""
    writer = Writer()

    def output() -> Any:
        tangents, values, known = (writer.operand(f"array{i}") for i in range(3))
        return apply(
            reduction._replace(kind="sum").operation, weights.applied(writer, tangents, values, [known])
        )

    return writer.written(output)
