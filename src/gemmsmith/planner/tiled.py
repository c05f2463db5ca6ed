"""Choose a tile and a split of K for the kernels that give each block one tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import SCALE_BLOCK, Problem
from gemmsmith.kernels import ceil_div, round_up
from gemmsmith.kernels.grids.parts import TiledKernel
from gemmsmith.lang.types import Array
from gemmsmith.planner.choice import NO_PINS, reason_for, updated
from gemmsmith.planner.costs import copies, tiled
from gemmsmith.planner.products import REMEMBERED, Product, Table, grid_point, product_of, with_rows

MOST_PARTS = 256
_MOST_TILED_PARTS = 2048
_SPLITS = 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536
_MOST_PARTIAL_BYTES = 2**26  # unless the split is pinned
_USUAL_STAGES = 4  # at most
# Where the model sees no gain from more stages than that, they are a little slower, unless K is long.
_DEEP_MARGIN, _LONG_SPAN = 1.005, 1024
_STAND_IN_AREA = 64 * 128

# The kernels that fit the device and the pins, for a problem as the kernel will see it. If there are none,
# it raises ValueError with the reason. It may depend on M only through which of 64, 128 and 256 divide it.
Menu: TypeAlias = Callable[[Problem, Device, Params], Sequence[TiledKernel]]


class Tiled(NamedTuple):
    time_us: float
    params: Params  # with everything but `group`
    kernel: TiledKernel
    span: int  # of K, for each block


class Prices:
    """A product's fastest tile and split, for all the Ms that have the same menu as `divisor`."""

    def __init__(
        self, name: str, menu: Menu, product: Product, divisor: int, device: Device, pins: Params
    ) -> None:
        problem = product.problem if product.problem.m == 1 else with_rows(product.problem, divisor)
        self.name, self.problem, self.device, self.pins = name, problem, device, pins
        self.ways: list[tuple[bool, TiledKernel, int, int]] = []
        traits = []
        swaps: dict[tuple[int, int], bool] = {}  # of each tile. The one that stores along rows is preferred.
        for swap in sorted(_swaps(name, problem, pins), reverse=problem.result.out.is_column_major):
            oriented = problem.transposed() if swap else problem
            for x in menu(oriented, device, pins):
                tile = (x.block_n, x.block_m) if swap else (x.block_m, x.block_n)
                if swaps.setdefault(tile, swap) != swap:
                    continue
                rates = *steps_of(x), x.stages, x.resident_blocks, x.operations_per_us, x.threads
                for parts, span in _splits(x, oriented, pins):
                    self.ways.append((swap, x, parts, span))
                    traits.append(
                        (parts, span, *tile, oriented.result.out.is_column_major, *rates, name == "portable")
                    )
        self.traits = tiled.Traits(*np.array(traits, float).T[:, :, None])
        self.table = Table(self._best)

    def count(self, ms: Array) -> tiled.Work:
        return tiled.count(self.traits, self.problem, ms, self.device)

    def _times(self, ms: Array) -> Array:
        work = self.count(ms)
        times: Array = tiled.microseconds(work, self.device.rates.tiled)
        if not self.pins.stages:  # where there are blocks enough, they hide latency better than stages do
            margin = np.where(
                work.rounds > 1, np.inf, np.where(self.traits.span < _LONG_SPAN, _DEEP_MARGIN, 1)
            )
            times *= np.where(work.stages > _USUAL_STAGES, margin, 1)
        if not self.pins.split:
            partial_bytes = copies.partial_bytes(self.problem, self.traits.parts, ms)
            times[(self.traits.parts > 1) & (partial_bytes > _MOST_PARTIAL_BYTES)] = np.inf
        return times

    def _way(self, index: int, time_us: float) -> Tiled:
        swap, x, parts, span = self.ways[index]
        params = updated(
            NO_PINS,
            kernel=self.name,
            swap=swap,
            block_m=x.block_m,
            block_n=x.block_n,
            stages=x.stages,
            split=parts,
        )
        return Tiled(time_us, params, x, span)

    def _best(self, ms: Array) -> list[Tiled]:
        times = self._times(ms)
        return list(map(self._way, times.argmin(0).tolist(), times.min(0).tolist()))

    def ranked(self, m: int) -> list[Tiled]:
        """Return every way to run the product at that M, the fastest first."""
        times = self._times(np.array([m], float))[:, 0]
        return [self._way(i, float(times[i])) for i in times.argsort(kind="stable") if times[i] < np.inf]

    def reason(self, m: int) -> str:
        return reason_for([x[:2] for x in self.ranked(grid_point(m))])

    def kind_at(self, m: int) -> Hashable:
        best = self.table[m]
        return steps_of(best.kernel), best.params.split == 1, math.gcd(m, 256) >> 6

    def stand_in_for(self, kernel: TiledKernel) -> tuple[TiledKernel, bool]:
        """Return the kernel, and its swap, that stands in for all those that take K in the same steps."""
        alike = [(x, y) for y, x, _, _ in self.ways if steps_of(x) == steps_of(kernel)]
        return min(alike, key=lambda x: (x[1], abs(x[0].block_m * x[0].block_n - _STAND_IN_AREA)))


def steps_of(kernel: TiledKernel) -> tuple[int, int]:
    """Return all of a kernel that its bits depend on. Its `span` is an argument."""
    return kernel.block_k, getattr(kernel, "mma_k", kernel.block_k)


_prices = lru_cache(maxsize=REMEMBERED)(Prices)


def prices_of(name: str, menu: Menu, problem: Problem, device: Device, pins: Params) -> Prices:
    divisor = math.gcd(problem.m, 256)
    return _prices(name, menu, product_of(problem), divisor if divisor >= 64 else 2, device, pins)


def priced(name: str, menu: Menu, problem: Problem, device: Device, pins: Params) -> list[Tiled]:
    """Return every way with its time at exactly this M, the fastest first."""
    return prices_of(name, menu, problem, device, pins).ranked(problem.m)


def _swaps(name: str, problem: Problem, pins: Params) -> list[bool]:
    """Check the pins, and return the values that they leave for `swap`."""
    if pins.has_clusters:
        raise ValueError(f"params: the {name} kernel has no clusters")
    if (pins.split or 1) > _MOST_TILED_PARTS:
        raise ValueError(f"params: split can be up to {_MOST_TILED_PARTS}, not {pins.split}")
    if (pins.split or 1) > 1 and not problem.operator.combine:
        raise ValueError(f"params: split={pins.split} needs an Operator with `combine`, to join the parts")
    fixed = "a tile epilogue" if problem.result.tile else problem.has_several_bs and "several right operands"
    if pins.swap and fixed:
        raise ValueError(f"params: the {name} kernel can't swap a product with {fixed}. Leave `swap` out.")
    return [False, True] if pins.swap is None and not fixed else [bool(pins.swap)]


def _splits(kernel: TiledKernel, problem: Problem, pins: Params) -> Iterator[tuple[int, int]]:
    """Yield each number of parts with their span. A pinned split is lowered where K is too short for it."""
    grain = SCALE_BLOCK if any(problem.scales) else kernel.block_k
    may_split = problem.operator.combine and not (problem.batch_invariant or problem.result.reductions)
    for wanted in [pins.split] if pins.split else _SPLITS if may_split else [1]:
        span = min(problem.k, round_up(ceil_div(problem.k, wanted), grain))
        parts = ceil_div(problem.k, span)
        if pins.split or (parts == wanted if wanted <= 16 else 8 * span >= 32 * grain):
            yield parts, span
