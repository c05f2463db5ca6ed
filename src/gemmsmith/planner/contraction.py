"""The ways to make a contraction of two tensors one batched product, and what each would cost.

Summed indices merge into K. Some of each operand's free indices merge into M or N, and the others become
batch axes. A tensor in which a group's strides don't merge is copied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels import round_up
from gemmsmith.planner.costs import contraction as cost
from gemmsmith.planner.costs.contraction import MatrixLayout, Unit

Group: TypeAlias = str  # indices, one letter each, the outermost first

_LINE_BYTES = 128
_MOST_ROWS = 2**31 - 2**12


class Tensor(NamedTuple):
    strides: Mapping[str, int]  # in elements. It is constant along an index that it lacks.
    itemsize: int
    alignment: int = VECTOR_BYTES

    def step(self, index: str) -> int:
        return self.strides.get(index, 0)

    def ordered(self, indices: Group) -> Group:
        return "".join(sorted(indices, key=lambda i: -abs(self.step(i)) or -math.inf))


class Way(NamedTuple):
    time_us: float
    batch: Group
    m: Group
    n: Group
    k: Group
    swap: bool  # b is the product's left operand, so the result's rows run along `n`
    copies: tuple[Tensor | None, ...]  # of a, b and the epilogue's arrays
    copies_out: bool

    def __str__(self) -> str:
        copied = [
            f"{name}[{x.ordered(''.join(x.strides))}]"
            for name, x in zip("AB", self.copies, strict=False)
            if x
        ]
        words = f"batch={self.batch} m={self.m} n={self.n} k={self.k}", *["swap"] * self.swap
        return " ".join([*words, *copied, *["out"] * self.copies_out])


@dataclass(frozen=True)
class Contraction:
    sizes: Mapping[str, int]  # none is 1
    kept: Group
    a: Tensor
    b: Tensor
    arrays: tuple[Tensor, ...]  # the epilogue's
    outs: tuple[Tensor, ...]  # none, if the result's layout is free
    unit: Unit
    commutes: bool

    def size(self, group: Group) -> int:
        return math.prod(self.sizes[i] for i in group)

    def ways(self) -> list[Way]:
        """Return every way, the fastest first."""
        summed = "".join(i for i in self.sizes if i not in self.kept)
        k_orders = dict.fromkeys(x.ordered(summed) for x in (self.a, self.b))
        swaps = [False, True] if self.commutes else [False]
        choices = itertools.product(
            self._groups(self.a, self.b), self._groups(self.b, self.a), k_orders, swaps
        )
        return sorted((way for x in choices for way in self._ways(*x)), key=lambda x: x.time_us)

    def _runs(self, group: Group, tensors: Sequence[Tensor]) -> list[Group]:
        """Return `group`, cut wherever one of the tensors can't walk two neighbours as one axis."""
        runs = [group[:1]]
        for outer, inner in itertools.pairwise(group):
            if all(x.step(outer) == x.step(inner) * self.sizes[inner] for x in tensors):
                runs[-1] += inner
            else:
                runs.append(inner)
        return runs

    def _merges(self, x: Tensor, *groups: Group) -> bool:
        return all(len(self._runs(group, [x])) == 1 for group in groups)

    def _groups(self, x: Tensor, other: Tensor) -> list[Group]:
        """Return the groups of indices that could be `x`'s side of the product."""
        free = "".join(i for i in self.kept if i not in other.strides)
        groups = []
        for tensors in ([x], self.outs, [x, *self.outs], [x, *self.outs, *self.arrays]):
            if tensors:
                order = tensors[0].ordered(free)
                groups += [order, *self._runs(order, tensors)]
        return list(dict.fromkeys(groups))

    def _bytes(self, x: Tensor) -> int:
        return x.itemsize * math.prod(self.sizes[i] for i, step in x.strides.items() if step)

    def _ways(self, m: Group, n: Group, k: Group, swap: bool) -> Iterator[Way]:
        # Batches that share a part of the larger operand run together, and so find it in the L2.
        large, small = sorted((self.a, self.b), key=self._bytes, reverse=True)
        rest = [i for i in self.kept if i not in m + n]
        own, shared = ("".join(i for i in rest if bool(large.step(i)) == has) for has in (True, False))
        batch = large.ordered(own) + small.ordered(shared)
        rows, cols = (n, m) if swap else (m, n)
        arrays = tuple(
            None if self._merges(x, m, n) else self._spread(x, batch, rows, cols) for x in self.arrays
        )
        fixed_us = sum(cost.copy_us(2 * self._bytes(x), self.unit.device) for x in arrays if x)
        fixed_us += cost.reread_us(
            self._bytes(small), self.size("".join(i for i in own if not small.step(i))), self.unit.device
        )
        if max(map(self.size, (batch, m, n))) > _MOST_ROWS:
            fixed_us = math.inf
        fresh = self.dense(batch + rows + cols, (self.outs[0] if self.outs else self.a).itemsize)
        results = [(fresh, bool(self.outs))]
        if self.outs and not swap and all(self._merges(x, m, n) for x in self.outs):
            results.insert(0, (self.outs[0], False))
        for (a, a_us), (b, b_us), (out, copies_out) in itertools.product(
            self._readable(self.a, batch, m, k), self._readable(self.b, batch, n, k), results
        ):
            sides = self._layout(a or self.a, m, k), self._layout(b or self.b, n, k)
            time_us = cost.product_us(self.unit, self.size(batch), *sides, self._layout(out, m, n))
            if copies_out:
                time_us += sum(cost.copy_us(2 * self._bytes(x), self.unit.device) for x in self.outs)
            yield Way(time_us + a_us + b_us + fixed_us, batch, m, n, k, swap, (a, b, *arrays), copies_out)

    def _layout(self, x: Tensor, rows: Group, cols: Group) -> MatrixLayout:
        down, across = (abs(x.step(group[-1:])) for group in (rows, cols))
        is_column_major = bool(down) and (down < across or not across)
        near, far = (down, across) if is_column_major else (across, down)
        steps = [step for i, step in x.strides.items() if i not in (rows if is_column_major else cols)]
        is_aligned = all(step >= 0 and step * x.itemsize % VECTOR_BYTES == 0 for step in steps)
        is_aligned &= x.alignment == VECTOR_BYTES
        shape = self.size(rows), self.size(cols)
        is_unit = near == 1 or shape == (1, 1)
        return MatrixLayout(*shape, x.itemsize, self._bytes(x), is_column_major, is_unit, is_aligned, far)

    def _readable(self, x: Tensor, batch: Group, side: Group, k: Group) -> list[tuple[Tensor | None, float]]:
        """Return the copies of `x` that the product could read, with their times. None is `x` itself."""
        if not self.size(side + k) or (
            self._merges(x, side, k) and self.unit.reads(self._layout(x, side, k))
        ):
            return [(None, 0)]
        found: list[tuple[Tensor | None, float]] = []
        outer = "".join(i for i in batch if x.step(i))
        for rows, cols in [(side, k), (k, side)][: 1 if self.unit.needs_k_major or not side else 2]:
            copy = self.dense(outer + rows + cols, x.itemsize, padded=cols)
            transposes = x.step(cols[-1:]) != 1
            padding = round_up(self.size(cols) * x.itemsize, VECTOR_BYTES) * self.size(outer + rows)
            found.append(
                (copy, cost.copy_us(self._bytes(x) + padding, self.unit.device, transposes=transposes))
            )
        return found

    def _spread(self, x: Tensor, batch: Group, rows: Group, cols: Group) -> Tensor:
        """Return a copy of an epilogue's array, whole along each of the product's axes where it varies."""
        return self.dense(
            "".join(group for group in (*batch, rows, cols) if any(map(x.step, group))), x.itemsize
        )

    def dense(self, order: Group, itemsize: int, padded: Group | None = None) -> Tensor:
        """Return a new row-major tensor. Its last indices, `padded`, make rows that TMA reads well."""
        strides, step = {}, 1
        for place, index in enumerate(reversed(order)):
            if padded is not None and place == len(padded):
                grain = _LINE_BYTES if step * itemsize >= 16 * _LINE_BYTES else VECTOR_BYTES
                step = round_up(step, max(1, grain // itemsize))
            strides[index], step = step, step * self.sizes[index]
        return Tensor(strides, itemsize)
