"""Expressions that reduce a value along the product's rows or columns.

    t0 = multiply acc0 acc0; t1 = sum.-1 t0; t2 = sqrt t1; return acc0 t2

A reduction's step has its axis after a dot, and may end in `.keepdims`. `split` takes such an expression
apart, into what is computed for each element, the reductions, and the arithmetic on the reduced values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from gemmsmith.expression.form import POSITION, Expression, parse
from gemmsmith.expression.operations import CASTS, REDUCTIONS, base_of
from gemmsmith.expression.pieces import Piece, piece_for, steps_for

REUSE = (
    "a reduction's value can't be used again for each element, since a kernel stores each tile before it has "
    "seen the whole row. Return both, as in `y, s = gs.matmul(a, b, epilogue=lambda acc: (acc, "
    "gs.sum(acc, axis=-1, keepdims=True)))`, and then compute `y / s`. Or find `s` in a first call, and "
    "close over it in a second."
)
_NESTED = "a reduced value can't be reduced again in the epilogue. Return it, and reduce the result."


class Reduction(NamedTuple):
    kind: str  # one of REDUCTIONS
    axis: int  # as the user wrote it
    keepdims: bool = False

    @classmethod
    def of(cls, operation: str) -> Reduction:
        kind, axis, *rest = operation.split(".")
        return cls(kind, int(axis), bool(rest))

    @property
    def operation(self) -> str:
        return f"{self.kind}.{self.axis}{'.keepdims' * self.keepdims}"


class ReducedOutput(NamedTuple):
    place: int  # its index among the outputs
    reductions: tuple[int, ...]  # the indices of the reductions that it reads
    # It reads those reductions as its first arrays. None if the output is the reduction, or a cast of it.
    arithmetic: Piece | None


class Split(NamedTuple):
    values: Piece  # returns a tuple: the outputs that aren't reduced, and then each reduction's operand
    whole: tuple[int, ...]  # the places of the outputs that aren't reduced
    reductions: tuple[Reduction, ...]
    reduced: tuple[ReducedOutput, ...]
    operands: tuple[str, ...]  # the name of what each reduction reads


class Dependencies:
    """This follows an expression step by step, and knows which values vary by element or are reduced."""

    def __init__(self) -> None:
        self.varying, self.reduced = set(POSITION), set[str]()

    def add(self, target: str, operation: str, operands: Sequence[str]) -> str | None:
        """Take the next step, and return why it can't be computed, if it can't."""
        varies = any(x in self.varying or x.startswith("acc") for x in operands)
        is_reduced = not self.reduced.isdisjoint(operands)
        if base_of(operation) in REDUCTIONS:
            self.reduced.add(target)
            return _NESTED if is_reduced else None
        if varies or is_reduced:
            (self.varying if varies else self.reduced).add(target)
        return REUSE if varies and is_reduced else None


@lru_cache(maxsize=4096)
def reduces(expression: Expression) -> bool:
    return any(step.operation in REDUCTIONS for step in parse(expression.text).steps)


@lru_cache(maxsize=4096)
def misuse_in(text: str) -> str | None:
    """Return why the expression's use of a reduced value can't be computed, if it can't."""
    if not any(f" {kind}." in text for kind in REDUCTIONS):
        return None
    dependencies = Dependencies()
    return next(filter(None, (dependencies.add(*step) for step in parse(text).written)), None)


@lru_cache(maxsize=1024)
def split(expression: Expression) -> Split:
    if reason := misuse_in(expression.text):
        raise TypeError(reason)
    parsed = parse(expression.text)
    steps = {step.target: step for step in parsed.written}
    # Each distinct reduction, with its operand
    found: dict[tuple[Reduction, str], int] = {}
    indices = {
        target: found.setdefault((Reduction.of(operation), operands[0]), len(found))
        for target, operation, operands in steps_for(parsed.results, steps)
        if base_of(operation) in REDUCTIONS
    }
    later = {name: step for name, step in steps.items() if name not in indices}
    whole, reduced = [], []
    for place, name in enumerate(parsed.results):
        names = name, *(x for step in steps_for([name], later) for x in step.operands)
        read = tuple(dict.fromkeys(indices[x] for x in names if x in indices))
        is_cast = name in later and later[name].operation in CASTS and later[name].operands[0] in indices
        if not read:
            whole.append(place)
        elif name in indices or (is_cast and CASTS[later[name].operation].kind == "f"):
            reduced.append(ReducedOutput(place, read, None))
        else:
            inputs = {x: read.index(i) for x, i in indices.items() if i in read}
            reduced.append(ReducedOutput(place, read, piece_for(parsed, [name], inputs)))
    values = piece_for(parsed, [*(parsed.results[i] for i in whole), *(name for _, name in found)], {})
    return Split(
        values, tuple(whole), tuple([x for x, _ in found]), tuple(reduced), tuple([name for _, name in found])
    )


def is_reduced(expression: Expression, output: int) -> bool:
    return reduces(expression) and output not in split(expression).whole


def returns_only_indices(expression: Expression) -> bool:
    """Return whether every output is made of `argmax`, `argmin` and numbers alone."""
    if not reduces(expression) or (parts := split(expression)).whole:
        return False
    reads_arrays = any(x.arithmetic and x.arithmetic.arrays for x in parts.reduced)
    return not reads_arrays and all(x.kind.startswith("arg") for x in parts.reductions)


def with_more_reductions(expression: Expression, more: Sequence[tuple[int, str]]) -> Expression:
    """Append an output for each `(i, kind)` in `more`, which reduces the operand of reduction i by `kind`."""
    parsed, parts = parse(expression.text), split(expression)
    names = [f"t{len(parsed.steps) + i}" for i in range(len(more))]
    steps = "".join(
        f"{name} = {parts.reductions[i]._replace(kind=kind).operation} {parts.operands[i]}; "
        for name, (i, kind) in zip(names, more, strict=True)
    )
    return Expression(
        f"{expression.text.rpartition('return')[0]}{steps}return {' '.join([*parsed.results, *names])}"
    )


def with_axes(expression: Expression, axes: Mapping[int, int]) -> Expression:
    """Return the expression with another axis in the place of each reduction's."""
    statements = [statement.split(" ") for statement in expression.text.split("; ")]
    for words in statements:
        if words[1] == "=" and base_of(words[2]) in REDUCTIONS:
            old = Reduction.of(words[2])
            words[2] = old._replace(axis=axes[old.axis]).operation
    return Expression("; ".join(map(" ".join, statements)))
