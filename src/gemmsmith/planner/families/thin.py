"""The kernel for products with few rows, few columns or a short K, on every GPU."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Launch
from gemmsmith.core.operators import is_sum_of_products
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels import ceil_div
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.epilogue.access import Access
from gemmsmith.kernels.simt.lane_sums import MOST_TASKS, THREADS
from gemmsmith.kernels.simt.thin import Sharing, Thin, stand_in
from gemmsmith.kernels.simt.thread_tile import ThreadTile, widest_vector
from gemmsmith.lang.types import Array
from gemmsmith.planner.choice import NO_PINS, Choice, reason_for, updated, with_pinned_tile
from gemmsmith.planner.costs import thin as costs
from gemmsmith.planner.costs.thread_tile import arithmetic_instructions, loads_of, sum_registers
from gemmsmith.planner.families import mma, partial_sums
from gemmsmith.planner.launches import NO_FUSION, Fusion, Launches
from gemmsmith.planner.products import REMEMBERED, Product, Table, grid_point, product_of

KERNELS: tuple[str, ...] = ("thin",)

TILES = (1, 1), (1, 2), (1, 4), (1, 8), (2, 2), (2, 4), (4, 1), (4, 2), (4, 4), (4, 8), (8, 1), (8, 2), (8, 4)
_LANES = tuple(1 << i for i in range(THREADS.bit_length()))
_MOST_SUM_REGISTERS, _LOADED_REGISTERS, _MOST_UNROLLED = 32, 48, 8
_THIN, _FEW_TERMS = 32, 2**25
_LAYER = 64  # N and K, from which tensor cores read a matrix as fast as memory gives it


def may_win(problem: Problem, device: Device) -> bool:
    m, n, k, b = problem.m, problem.n, problem.k, problem.b
    is_layer = b.dtype.itemsize <= 2 and min(n, k) >= _LAYER and not mma.architecture_refusal(device)
    if is_layer and all(fits_tma(x) or fits_tma(x.transposed()) for x in (problem.a, b)):
        return False
    return min(m, n, k) <= _THIN or m * n * k <= _FEW_TERMS


def refusal(problem: Problem, device: Device) -> str | None:
    if problem.batch_invariant:
        return "adds in an order that depends on the shape, so it doesn't take batch_invariant=True"
    if not is_sum_of_products(problem.operator) or problem.precision == "halves":
        return "takes no operator but the ordinary sum of products"
    if any(problem.scales) or problem.result.tile or problem.result.reductions:
        return "takes no scales by blocks, no tile epilogue and no reduction"
    return None


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    return NO_FUSION


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    prices = prices_of(problem, device, pins)
    time_us, params, kernel, sharing, band = prices.table[problem.m]
    oriented, parts = problem.transposed() if prices.swap else problem, params.split or 1

    def launch_of(x: Problem) -> Launch:
        launch, resident = kernel.launch(x, sharing, pins.group or band), kernel.blocks_per_multiprocessor
        return partial_sums.spread_evenly(launch, resident, time_us, device) if parts == 1 else launch

    launch = partial_sums.add(
        launches, oriented, parts, launch_of, lambda x: stand_in(x, sharing, kernel.step_k)
    )
    launches.kinds[prices] = prices.kind_at
    return Choice(params, launch, partial(prices.reason, problem.m), problem, time_us)


def priced(problem: Problem, device: Device, pins: Params) -> list[Way]:
    """Return every way to run the product, the fastest first."""
    return prices_of(problem, device, pins).ranked(problem.m)


class Way(NamedTuple):
    time_us: float
    params: Params
    kernel: Thin
    sharing: Sharing
    band: int


class Prices:
    """A product's fastest tile, lanes and split for every M."""

    def __init__(self, product: Product, device: Device, pins: Params) -> None:
        if pins.has_clusters:
            raise ValueError("params: the thin kernel has no clusters")
        if pins.lanes not in (None, *_LANES):
            raise ValueError(f"params: lanes must be a power of two up to {THREADS}, not {pins.lanes}")
        self.problem, self.device = product.problem, device
        # A thread's neighbours in the tile should be neighbours in the result's memory.
        self.swap = self.problem.result.out.is_column_major if pins.swap is None else pins.swap
        self.oriented = self.problem.transposed() if self.swap else self.problem
        self.kernels: list[Thin] = []
        traits = []
        for kernel, work in self._menu(pins):
            for share in self._shares(kernel, pins):
                self.kernels.append(kernel)
                traits.append((*work, *share))
        self.traits = costs.Traits(*np.array(traits, float).T[:, :, None])
        self.table = Table(self._best)

    def _menu(self, pins: Params) -> list[tuple[Thin, tuple[float, ...]]]:
        problem, found = self.oriented, list[tuple[Thin, tuple[float, ...]]]()
        for height, width in TILES:
            stored = Access.of(problem.result.out, width, written=True).vector
            run = stored if problem.k <= _THIN else width  # with a longer K, the loads matter more
            tile = _with_longest_step(problem, height, width, run)
            if sum_registers(tile) > _MOST_SUM_REGISTERS * (1 + (tile.dtype.itemsize == 8)):
                continue
            a, b = loads_of(tile)
            loaded = a.registers + b.registers
            most = min(_MOST_UNROLLED, _LOADED_REGISTERS // loaded, 2 * ceil_div(problem.k, tile.step_k) - 1)
            unroll = pins.stages or 1 << max(most, 1).bit_length() - 1
            pointers = height // tile.a.down + width // tile.b.down
            registers = sum_registers(tile) + unroll * loaded + 2 * pointers + 24
            if unroll > 2 * _MOST_UNROLLED or registers > 255:
                continue
            blocks = min(6, 256 // (registers + -registers % 8))
            sizes = height, width, run, tile.step_k, unroll, blocks
            found.append((Thin(*sizes), (*sizes, arithmetic_instructions(tile, self.device), *a, *b, stored)))
        if not found:
            raise ValueError(
                f"params: {pins.stages} stages of the thin kernel don't fit in registers. Use fewer."
            )
        pinned = with_pinned_tile("thin", found, pins, lambda x: x[0])
        # A tile of twice the result's height or width is never the fastest.
        rows, cols = (1 if self.problem.m == 1 else THREADS, self.problem.n)[:: -1 if self.swap else 1]
        return [x for x in pinned if x[0].block_m < 2 * rows and x[0].block_n < 2 * cols] or pinned

    def _shares(self, kernel: Thin, pins: Params) -> Iterator[tuple[int, int]]:
        """Yield the lanes and the parts."""
        for lanes in [pins.lanes] if pins.lanes else _LANES:
            steps = ceil_div(self.problem.k, lanes * kernel.step_k)
            if lanes > 1 and 2 * steps <= kernel.unroll and not pins.lanes:
                continue
            may_split = lanes >= 8 and steps > 2 * kernel.unroll
            for count in [pins.split] if pins.split else [1, -1, -4] if may_split else [1]:
                yield lanes, count

    def count(self, ms: Array) -> tuple[costs.Grid, costs.Work]:
        m, n = (self.problem.n, ms) if self.swap else (ms, self.problem.n)
        moved = costs.bytes_moved(self.problem, ms)
        return costs.count(self.traits, self.oriented, m, n, moved, self.device)

    def _times(self, ms: Array) -> tuple[costs.Grid, Array]:
        grid, work = self.count(ms)
        return grid, np.where(
            grid.tasks > MOST_TASKS, np.inf, costs.microseconds(work, self.device.rates.thin)
        )

    def _way(self, grid: costs.Grid, times: Array, index: int, column: int) -> Way:
        span, is_adjacent, band, _ = (int(x[index, column]) for x in grid)
        kernel, lanes = self.kernels[index], int(self.traits.lanes[index, 0])
        params = updated(
            NO_PINS,
            kernel="thin",
            swap=self.swap,
            block_m=kernel.block_m,
            block_n=kernel.block_n,
            stages=kernel.unroll,
            split=ceil_div(self.problem.k, span),
            lanes=lanes,
        )
        return Way(float(times[index, column]), params, kernel, Sharing(span, lanes, bool(is_adjacent)), band)

    def _best(self, ms: Array) -> list[Way]:
        grid, times = self._times(ms)
        return [self._way(grid, times, x, i) for i, x in enumerate(times.argmin(0).tolist())]

    def ranked(self, m: int) -> list[Way]:
        grid, times = self._times(np.array([m], float))
        return [self._way(grid, times, i, 0) for i in times[:, 0].argsort(kind="stable").tolist()]

    def reason(self, m: int) -> str:
        return reason_for([x[:2] for x in self.ranked(grid_point(m))])

    def kind_at(self, m: int) -> Hashable:
        return self.table[m].params.split == 1


_prices = lru_cache(maxsize=REMEMBERED)(Prices)


def prices_of(problem: Problem, device: Device, pins: Params) -> Prices:
    return _prices(product_of(problem), device, pins)


def _with_longest_step(problem: Problem, height: int, width: int, run: int) -> ThreadTile:
    """A step is one load deep, so that neighbouring lanes read neighbouring memory."""
    along_k = [x for x in (problem.a, problem.b.transposed()) if x.strides[-1] == 1]
    step_k = min(map(widest_vector, [x for x in along_k if x.rows > 1] or along_k), default=1)
    while True:
        tile = ThreadTile.of(problem, height, width, step_k, run)
        if step_k == 1 or (
            step_k <= problem.k and sum(x.registers for x in loads_of(tile)) <= _LOADED_REGISTERS
        ):
            return tile
        step_k //= 2
