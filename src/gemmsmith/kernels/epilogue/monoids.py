"""Each reduction as a monoid: a small state, an identity, and a way to combine two states.

`combined` is commutative, so two lanes that swap their states get the same bits.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from gemmsmith import lang
from gemmsmith.core.moduli import LEAST_SQUARE
from gemmsmith.core.problem import Reducing
from gemmsmith.expression.activations import flushed_exp
from gemmsmith.lang import I32, DType, Index, Value, Var, lift, where

State: TypeAlias = list[Value]

_NO_INDEX = 2**31 - 1
_GROUP = 8  # values
_add = partial(lang.apply_wrapping, "add")


def _tree(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Combine in pairs, so that the instructions don't wait for each other."""
    half = len(values) // 2
    return combine(_tree(combine, values[:half]), _tree(combine, values[half:])) if half else values[0]


def _is_nan(x: Value) -> Value:
    return x != x


class Monoid(ABC):
    kept_values = 0  # that a running state holds beside its fields

    def __init__(self, reducing: Reducing) -> None:
        self.kind, self.dtype = reducing.kind, reducing.dtype
        self.fields: tuple[DType, ...] = (self.dtype,)  # the types in a state

    @property
    @abstractmethod
    def padding(self) -> Value:
        """The value that stands for an element past the edge."""

    @abstractmethod
    def of(self, values: Sequence[Value], first: Value, offsets: Sequence[int], step: Index = 1) -> State:
        """Return the state of some values, whose indices are `first + offset * step`, in rising order."""

    @abstractmethod
    def combined(self, x: State, y: State) -> State: ...

    def identity(self) -> State:
        return [self.padding]

    def combine_into(self, state: Sequence[Var], other: State) -> None:
        for register, value in zip(state, self.combined(list(state), other), strict=True):
            register.set(value)

    def running(self) -> Running:
        return Running(self)

    def final(self, state: State, count: Value) -> Value:
        """Return the reduction of `count` values, given their state."""
        return state[0]


class Running:
    """A state that stays in registers, and takes values in the order of their indices."""

    def __init__(self, monoid: Monoid) -> None:
        self.monoid, self.registers = monoid, [Var(x) for x in monoid.identity()]

    def add(self, values: Sequence[Value], first: Value, offsets: Sequence[int]) -> None:
        self.monoid.combine_into(self.registers, self.monoid.of(values, first, offsets))

    def state(self) -> State:
        return list(self.registers)

    def restart(self) -> None:
        for register, value in zip(self.registers, self.monoid.identity(), strict=True):
            register.set(value)


class _Sum(Monoid):
    @property
    def padding(self) -> Value:
        return lift(0, self.dtype)

    def of(self, values: Sequence[Value], first: Value, offsets: Sequence[int], step: Index = 1) -> State:
        return [_tree(_add, values)]

    def combined(self, x: State, y: State) -> State:
        return [_add(x[0], y[0])]

    def final(self, state: State, count: Value) -> Value:
        return state[0] / count.to(self.dtype) if self.kind == "mean" else state[0]


class _Squares(_Sum):
    """The sum of squares that scales a row in `core/moduli.py`. It is zero only if every value is."""

    def of(self, values: Sequence[Value], first: Value, offsets: Sequence[int], step: Index = 1) -> State:
        return [_tree(_add, [lang.fma(x, x, where(x == 0, x, LEAST_SQUARE)) for x in values])]


class _Extreme(Monoid):
    @property
    def padding(self) -> Value:
        is_minimum = self.kind.endswith("min")
        if self.dtype.kind == "f":
            return lift(math.inf if is_minimum else -math.inf, self.dtype)
        limits = np.iinfo(self.dtype)
        return lift(limits.max if is_minimum else limits.min, self.dtype)

    def better(self, x: Value, y: Value) -> Value:
        """A NaN wins over any number."""
        return lang.minimum(x, y) if self.kind.endswith("min") else lang.maximum(x, y)

    def of(self, values: Sequence[Value], first: Value, offsets: Sequence[int], step: Index = 1) -> State:
        return [_tree(self.better, values)]

    def combined(self, x: State, y: State) -> State:
        return [self.better(x[0], y[0])]


class _Index(_Extreme):
    """The state is the extreme and its first index. Padding comes last, so it loses every tie."""

    kept_values = _GROUP - 1  # if none of them matches, the group's last value does

    def __init__(self, reducing: Reducing) -> None:
        super().__init__(reducing)
        self.fields = self.dtype, I32

    def identity(self) -> State:
        return [self.padding, lift(_NO_INDEX)]

    def of(self, values: Sequence[Value], first: Value, offsets: Sequence[int], step: Index = 1) -> State:
        best = _tree(self.better, values)
        return [best, first + _first([self.is_best(x, best) for x in values], offsets) * step]

    def is_best(self, x: Value, best: Value) -> Value:
        return (x == best) | _is_nan(x) if self.dtype.kind == "f" else x == best

    def combined(self, x: State, y: State) -> State:
        best = self.better(x[0], y[0])
        return [best, lang.minimum(*(where(self.is_best(z[0], best), z[1], _NO_INDEX) for z in (x, y)))]

    def running(self) -> Running:
        return _RunningIndex(self)

    def final(self, state: State, count: Value) -> Value:
        return where(state[0] == self.padding, 0, state[1])  # then every value is the same


class _RunningIndex(Running):
    """A state that keeps the group of values that holds the extreme, and searches it only at the end.

    That takes a move for each value, where a search takes two instructions. Every group must have the same
    spacing. The index means nothing until some value beats the padding.
    """

    monoid: _Index

    def __init__(self, monoid: _Index) -> None:
        super().__init__(monoid)
        self.kept = [Var(monoid.padding) for _ in range(monoid.kept_values)]
        self.spacing: list[int] = []

    def add(self, values: Sequence[Value], first: Value, offsets: Sequence[int]) -> None:
        best, start = self.registers
        for i in range(0, len(values), _GROUP):
            group, spacing = values[i : i + _GROUP], [x - offsets[i] for x in offsets[i : i + _GROUP]]
            self.spacing = self.spacing or spacing
            assert spacing == self.spacing[: len(spacing)]
            extreme = _tree(self.monoid.better, group)
            wins = ~(extreme >= best) if self.monoid.kind == "argmin" else ~(extreme <= best)
            if best.dtype.kind == "f":
                wins &= ~_is_nan(best)
            moves = *zip(self.kept, group, strict=False), (start, first + offsets[i]), (best, extreme)
            for register, value in moves:
                register.set(where(wins, value, register))

    def state(self) -> State:
        best, start = self.registers
        matches = [self.monoid.is_best(x, best) for x in self.kept]
        return [best, _add(start, _first(matches, self.spacing))]


def _first(matches: Sequence[Value], offsets: Sequence[int]) -> Value:
    """Return the offset of the first match. The last offset is taken to match."""
    found = lift(offsets[-1])
    for is_match, offset in reversed(list(zip(matches, offsets[:-1], strict=False))):
        found = where(is_match, offset, found)
    return found


class _LogSumExp(_Extreme):
    """The state is the largest value, and the sum of the exponentials after `_shift` is taken from each."""

    def __init__(self, reducing: Reducing) -> None:
        super().__init__(reducing)
        self.fields = self.dtype, self.dtype

    def identity(self) -> State:
        return [self.padding, lift(0, self.dtype)]

    def of(self, values: Sequence[Value], first: Value, offsets: Sequence[int], step: Index = 1) -> State:
        largest = _tree(self.better, values)
        shift = _shift(largest)
        return [largest, _tree(_add, [flushed_exp(x - shift) for x in values])]

    def combined(self, x: State, y: State) -> State:
        largest = self.better(x[0], y[0])
        shift = _shift(largest)
        return [largest, x[1] * flushed_exp(x[0] - shift) + y[1] * flushed_exp(y[0] - shift)]

    def final(self, state: State, count: Value) -> Value:
        return lang.apply("log", state[1]) + _shift(state[0])


def _shift(largest: Value) -> Value:
    """Two infinities would have no difference."""
    return where(abs(largest) < math.inf, largest, 0.0)


_MONOIDS: dict[str, Callable[[Reducing], Monoid]] = {
    "sum": _Sum,
    "mean": _Sum,
    "squares": _Squares,
    "max": _Extreme,
    "min": _Extreme,
    "argmax": _Index,
    "argmin": _Index,
    "logsumexp": _LogSumExp,
}


def monoid_of(reducing: Reducing) -> Monoid:
    return _MONOIDS[reducing.kind](reducing)
