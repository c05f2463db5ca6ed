"""Price every Hopper candidate for a product, at many Ms at once, and keep the cheapest for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends.device import Device
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.sm90.gemm import KernelSpec
from gemmsmith.kernels.sm90.schedulers.split_k import SplitK
from gemmsmith.kernels.wgmma import MMA_M
from gemmsmith.lang.types import Array
from gemmsmith.planner.candidates import Candidate, Form, MenuItem, menu_items, orientations
from gemmsmith.planner.choice import reason_for, square_group, updated
from gemmsmith.planner.costs import coded, hopper, work
from gemmsmith.planner.costs.arithmetic import ceil_div, round_up
from gemmsmith.planner.costs.work import Sizes, Traits
from gemmsmith.planner.products import REMEMBERED, Product, Table, grid_point, product_of
from gemmsmith.planner.saved_arrays import saved
from gemmsmith.planner.tiled import MOST_PARTS

MOST_IN_CLUSTER = 8
_PAIR = 2  # Pairs can fill any GPU, so no more blocks of a cluster split K where several clusters do.
_FEWEST_K_TILES = 8  # of such a block
_FEW = 8  # candidates, which are quicker to build and to price than to read from the disk cache
_POINTS_LIKE_A_PAGE = 32  # Pricing that many one by one takes about as long.
_MOST_SIZES = 8  # that one kernel's tile can have along one side
_CHUNK = 4096  # elements that are priced together, so that their arrays stay in the processor's cache


class Priced(NamedTuple):
    candidate: Candidate
    time_us: float


class Candidates:
    """The candidates for a kind of product, with their traits as the columns of one array.

    Building them all is slow, so a menu that is in the disk cache builds only those that are chosen.
    """

    def __init__(
        self,
        items: Sequence[MenuItem],
        forms: dict[bool, Form],
        device: Device,
        stages: int | None,
        capped: bool,
    ) -> None:
        self.items, self.forms, self.device, self.stages, self.capped = items, forms, device, stages, capped
        self.built: dict[int, Candidate] = {}  # by the item's place
        self.variants: dict[tuple[int, ...], Candidate] = {}
        table = (
            saved(self._table, items, forms, device, stages, capped) if len(items) > _FEW else self._table()
        )
        self.places, self.swaps, self.may_trim = table[0].astype(int), table[1] > 0, table[2] > 0
        self.traits = table[3:]

    def __getitem__(self, index: int) -> Candidate:
        return self._built(self.places[index])

    def __len__(self) -> int:
        return len(self.places)

    def _built(self, place: int) -> Candidate:
        if place not in self.built:
            item = self.items[place]
            x = item.built(self.stages, self.forms[item.swap], self.device)
            if self.capped:  # each block has an SM to itself
                x = x._replace(kernel=replace(x.kernel, blocks_per_multiprocessor=1))
            self.built[place] = x
        return self.built[place]

    def _table(self) -> Array:
        """Build every item, and return a column for each that is valid. If none is, raise the reason."""
        valid, reasons = dict[Candidate, int](), []
        for place, (config, _, _) in enumerate(self.items):
            try:
                valid.setdefault(self._built(place), place)
            except ValueError as reason:
                reasons.append((config.cluster, config.block_m * config.block_n, str(reason)))
        if not valid:
            raise ValueError(f"params: {min(reasons)[-1]}")
        columns = [
            (i, x.params.swap, _may_trim(x.kernel), *Traits.of(x.kernel, self.device))
            for x, i in valid.items()
        ]
        return np.array(columns, float).T.copy()

    def variant(self, index: int, parts: int, rows: int, block_n: int, goes_across: int) -> Candidate:
        """Return a candidate with K in that many parts, and with a tile of that size."""
        if (key := (index, parts, rows, block_n, goes_across)) not in self.variants:
            params, kernel = self[index]
            split, t = kernel.scheduler.split, kernel.tiling
            in_parts: Any = {"split": parts * split, "cluster_k": split} if parts > 1 else {}
            params = replace(
                params, block_m=rows, block_n=block_n, group=1 if goes_across else None, **in_parts
            )
            tiling = replace(t, trimmed=t.trimmed and rows, narrowed=t.narrowed and block_n)
            self.variants[key] = Candidate(params, replace(kernel, tiling=tiling))
        return self.variants[key]


def _may_trim(kernel: KernelSpec) -> bool:
    return isinstance(kernel.scheduler, SplitK) and kernel.tiling.a_k_major and not kernel.tiling.codes


@lru_cache(maxsize=REMEMBERED)
def _menu(
    forms: tuple[tuple[bool, Form], ...], device: Device, pins: Params, invariant: bool, capped: bool
) -> Candidates:
    items = menu_items(dict(forms), pins, invariant, capped)
    return Candidates(items, dict(forms), device, pins.stages, capped)


@lru_cache(maxsize=REMEMBERED)
def _oriented(product: Product) -> tuple[dict[bool, Problem], dict[bool, Form]]:
    problems = orientations(product.problem)
    return problems, {swap: Form.of(x) for swap, x in problems.items()}


class _Entries(NamedTuple):
    """Each element is one way to run the product at one M."""

    candidate: Array  # its place on the menu
    column: Array  # the place of the M among those that are priced
    parts: Array  # clusters that share a tile. Their sums meet in scratch memory.
    rows: Array  # of the result, in a tile
    block_n: Array

    def where(self, chosen: Any) -> _Entries:
        return _Entries(*(x[chosen] for x in self))

    def joined(self, other: _Entries) -> _Entries:
        return _Entries(*(np.concatenate(pair) for pair in zip(self, other, strict=True)))


class Search:
    """The problem has no empty axis, and TMA can read its operands. Only `count` uses its own M."""

    def __init__(
        self, problem: Problem, device: Device, pins: Params, items: Sequence[MenuItem] = ()
    ) -> None:
        """By default the items are the menu's."""
        self.problem, self.device, self.pins = problem, device, pins
        self.oriented, self.forms = _oriented(product_of(problem))
        self.parts = parts_of(pins) if pins.split or items or problem.batch_invariant else None  # or any
        if items:
            self.menu = Candidates(items, self.forms, device, pins.stages, False)
        else:
            asked, capped = within_a_cluster(updated(pins, group=None)), problem.max_sms is not None
            self.menu = _menu(tuple(self.forms.items()), device, asked, problem.batch_invariant, capped)

    def ranked(self, m: int, count: int | None = None) -> list[Priced]:
        """Return the `count` fastest ways to run the product at that M, or all of them, the fastest first."""
        ms = np.array([m], float)
        entries = self._entries(ms)
        if not len(entries.candidate):
            raise ValueError(
                f"params: that kernel needs more blocks than max_sms={self.problem.max_sms}. "
                "Use a persistent one."
            )
        times = self._times(entries, ms)
        order = np.lexsort((self._places(entries), times))[:count]
        return list(map(self.priced, self._described(entries.where(order), times[order], ms).tolist()))

    @cached_property
    def named(self) -> Priced | None:
        """The way that the pins leave at every M, if there is just one. It needs no price, and has none."""
        pins = self.pins
        if not (pins.block_m and pins.block_n and pins.split and pins.group) or self.problem.max_sms:
            return None
        description = 0, parts_of(pins), pins.block_m, pins.block_n, 0, np.inf
        return self.priced(description) if len(self.menu) == 1 else None

    def priced(self, description: Sequence[float]) -> Priced:
        """Build the candidate that a row of `best` describes."""
        *variant, time_us = description
        return Priced(self.menu.variant(*map(int, variant)), time_us)

    def best(self, ms: Array, branches: Sequence[int] = ()) -> Array:
        """Return a row that describes each M's fastest way. Its time is infinite if `max_sms` leaves none.

        `branches` are the widths of several products that share a launch, and are priced as this one.
        """
        entries = self._entries(ms)
        if branches and not (streams := self._traits(entries).is_stream_k > 0).all():
            entries = entries.where(~streams)  # with which each branch would take all the SMs
        times = self._times(entries, ms)
        if branches:
            entries, times = self._grown(entries, times, ms, branches)
        chosen, found = self._winners(entries, times, ms), np.full((len(ms), 6), np.inf)
        found[entries.column[chosen]] = self._described(entries.where(chosen), times[chosen], ms)
        return found

    def count(self, candidate: Candidate) -> work.Count | coded.Count:
        """Return a candidate's work at the problem's own M."""
        swap, traits = bool(candidate.params.swap), Traits.of(candidate.kernel, self.device)
        sizes, parts = Sizes.of(self.problem, swap, self.problem.m), parts_of(candidate.params)
        count = coded.count if candidate.kernel.tiling.codes else work.count
        tiling, problem = candidate.kernel.tiling, self.oriented[swap]
        return count(Traits(*np.array(traits)), parts, sizes, tiling, problem, self.device)

    def _described(self, entries: _Entries, times: Array, ms: Array) -> Array:
        """Return a row for each entry: the arguments of `Candidates.variant`, and the time."""
        goes_across = work.goes_across(self._traits(entries), *self._sides(entries, ms))
        return np.column_stack(
            (entries.candidate, entries.parts, entries.rows, entries.block_n, goes_across, times)
        )

    def _places(self, entries: _Entries) -> Array:
        """Ties go to whole tiles, and then to the candidate that comes first."""
        is_trimmed = entries.rows != Traits(*self.menu.traits).rows[entries.candidate]
        places: Array = 2 * (entries.candidate + is_trimmed * len(self.menu)) + (entries.parts > 1)
        return places

    def _winners(self, entries: _Entries, times: Array, ms: Array) -> Array:
        """Return the place in `entries` of each M's fastest."""
        tied = np.flatnonzero(times == _least(times, entries.column, len(ms))[entries.column])
        tied = tied[np.lexsort((self._places(entries.where(tied)), entries.column[tied]))]
        return tied[np.unique(entries.column[tied], return_index=True)[1]]

    def _slowdown(self, entries: _Entries, ms: Array, branches: Sequence[int]) -> Any:
        """No tile spans two branches. Return their waves, over the whole product's."""
        x = self._traits(entries)

        def waves(widths: Sequence[int]) -> Any:
            tiles = [work.tiles_of(x, *self._sides(entries, ms, n), self.problem)[2] for n in widths]
            in_clusters = ceil_div(sum(tiles) * entries.parts, x.room)
            return np.where(x.is_split_k, in_clusters, shared_waves(tiles, x.room * x.resident))

        return waves(branches) / waves([sum(branches)])

    def _grown(
        self, entries: _Entries, times: Array, ms: Array, branches: Sequence[int]
    ) -> tuple[_Entries, Array]:
        """Try larger tiles, which may save the branches a wave, where a tile's size is an argument.

        Return the entries that may win, once for each size, and their times.
        """
        firsts = entries.where(chosen := self._winners(entries, times, ms))
        bounds = _least(times[chosen] * self._slowdown(firsts, ms, branches), firsts.column, len(ms))
        entries, times = entries.where(is_near := times <= bounds[entries.column]), times[is_near]
        x, most, steps = self._traits(entries), Traits(*self.menu.traits), np.arange(_MOST_SIZES)[:, None]
        rows = np.concatenate([x.rows + 8 * steps, x.rows + 0 * steps[1:]])
        block_n = np.concatenate([x.block_n + 0 * steps, x.block_n + x.width_step * steps[1:]])
        growth = rows * block_n / (x.rows * x.block_n)
        fits = (rows <= (self.pins.block_m or x.block_m)) & (block_n <= most.block_n[entries.candidate])
        fits[1:] &= (growth[1:] > 1) & (times * growth[1:] < bounds[entries.column])
        entries = entries.where(np.nonzero(fits)[1])._replace(rows=rows[fits], block_n=block_n[fits])
        return entries, self._times(entries, ms) * self._slowdown(entries, ms, branches)

    def _entries(self, ms: Array) -> _Entries:
        """Return the candidates, and the same with a deeper split or trimmed tiles where the GPU has room."""
        problem, pins, count = self.problem, self.pins, len(self.menu)
        index, column = np.repeat(np.arange(count), len(ms)), np.tile(np.arange(len(ms)), count)
        x = Traits(*self.menu.traits)
        entries = _Entries(index, column, np.ones(len(index)), x.rows[index], x.block_n[index])
        if problem.result.symmetry:  # stream_k cuts each tile's K in another place
            entries = entries.where((x.is_stream_k == 0)[index])
        if self.parts is None:
            entries = entries.joined(self._in_parts(entries, ms))
        else:
            entries = entries._replace(parts=entries.parts * self.parts)
        if pins.block_n is None:
            entries = entries.joined(self._narrowed(entries, ms))
        if pins.block_m is None:
            entries = entries.joined(self._trimmed(entries, ms))
        if problem.max_sms:
            y, _, (_, _, tiles) = self._tiles(entries, ms)
            clusters = np.where(y.is_split_k, tiles * entries.parts, 1)
            entries = entries.where(clusters * y.cluster_m * y.cluster_n * y.split <= problem.max_sms)
        return entries

    def _in_parts(self, entries: _Entries, ms: Array) -> _Entries:
        """Let as many clusters share each tile as the GPU has room for."""
        x = Traits(*self.menu.traits)
        has_widths = x.width_step > 0
        may_share = (x.is_split_k > 0) & np.where(has_widths, x.split <= _PAIR, x.split == _PAIR)
        entries = entries.where(may_share[entries.candidate])
        y, _, (_, _, tiles) = self._tiles(entries, ms)
        most = np.minimum(ceil_div(self.problem.k, y.block_k) / _FEWEST_K_TILES, MOST_PARTS) / y.split
        parts = np.floor(np.minimum(y.room * y.resident / tiles, most))
        # The other kernels' menus have a larger cluster for each shallower split.
        fewest = np.where(has_widths[entries.candidate], 1, MOST_IN_CLUSTER / _PAIR)
        return entries._replace(parts=parts).where(parts > fewest)

    def _narrowed(self, entries: _Entries, ms: Array) -> _Entries:
        """Give tiles the fewest columns that cost no further wave, and the fewest that cost just one."""
        entries = entries.where(entries.block_n > Traits(*self.menu.traits).narrowest[entries.candidate])
        x, _, (_, across, tiles) = self._tiles(entries, ms)
        n, clusters = self._sides(entries, ms)[1], tiles * entries.parts

        def fitting(more_waves: int) -> Any:
            most_across = np.floor((round_up(clusters, x.room) + more_waves * x.room) * across / clusters)
            return round_up(ceil_div(n, most_across * x.cluster_n), x.width_step)

        first, second = np.maximum(fitting(0), x.narrowest), fitting(1)
        found = entries._replace(block_n=first).where(first < entries.block_n)
        return found.joined(
            entries._replace(block_n=second).where((x.narrowest <= second) & (second < first))
        )

    def _trimmed(self, entries: _Entries, ms: Array) -> _Entries:
        """Give tiles fewer rows, where the further tiles even out the SMs' shares."""
        entries = entries.where(self.menu.may_trim[entries.candidate])
        x, m, (down, _, tiles) = self._tiles(entries, ms)
        clusters = tiles * entries.parts
        most_down = np.floor(round_up(clusters, x.room) * down / clusters)
        rows = round_up(ceil_div(m, most_down * x.cluster_m), 8)
        return entries._replace(rows=rows).where(
            (x.block_m - MMA_M < rows) & (rows < np.minimum(x.block_m, m))
        )

    def _traits(self, entries: _Entries) -> Any:
        return _Gathered(self.menu.traits, entries)

    def _sides(self, entries: _Entries, ms: Array, n: int = 0) -> tuple[Array, Array]:
        """Return the result's rows and columns as each kernel sees them. `n` replaces the problem's."""
        swaps, m, n = self.menu.swaps[entries.candidate], ms[entries.column], n or self.problem.n
        return np.where(swaps, n, m), np.where(swaps, m, n)

    def _tiles(self, entries: _Entries, ms: Array) -> tuple[Traits, Array, tuple[Any, Any, Any]]:
        """Return the entries' traits, the rows of the result as their kernels see it, and their tiles."""
        x, (rows, cols) = self._traits(entries), self._sides(entries, ms)
        return x, rows, work.tiles_of(x, rows, cols, self.problem)

    def _times(self, entries: _Entries, ms: Array) -> Array:
        times, swaps = np.empty(len(entries.candidate)), self.menu.swaps[entries.candidate]
        for swap, problem in self.oriented.items():
            places = np.flatnonzero(swaps == swap)
            for start in range(0, len(places), _CHUNK):
                chunk = places[start : start + _CHUNK]
                some = entries.where(chunk)
                tiling = self.menu[some.candidate[0]].kernel.tiling
                given = self._traits(some), some.parts, Sizes.of(self.problem, swap, ms[some.column])
                if tiling.codes:
                    decoding = coded.count(*given, tiling, problem, self.device)
                    times[chunk] = coded.microseconds(decoding, tiling.codes.name, self.device.rates.coded)
                else:
                    count = work.count(*given, tiling, problem, self.device)
                    times[chunk] = hopper.microseconds(count, self.device.rates.hopper)
        return times


class _Gathered:
    """The Traits of some entries. Each array is gathered when it is first read."""

    def __init__(self, traits: Array, entries: _Entries) -> None:
        self.traits, self.index = traits, entries.candidate
        self.rows, self.block_n = entries.rows, entries.block_n

    def __getattr__(self, name: str) -> Array:
        found: Array = self.traits[Traits._fields.index(name)].take(self.index)
        setattr(self, name, found)
        return found


def _least(times: Array, columns: Array, count: int) -> Array:
    least = np.full(count, np.inf)
    np.minimum.at(least, columns, times)
    return least


class Prices:
    """A product's fastest candidate for any M. See `Search.best` for the `branches`."""

    def __init__(self, product: Product, device: Device, pins: Params, branches: tuple[int, ...]) -> None:
        self.search = search = Search(product.problem, device, pins)

        def choose(ms: Array) -> Any:
            best = partial(search.best, ms, branches)
            if len(ms) == 1 or len(search.menu) <= _FEW:
                return best().tolist()
            inputs = product.key, device, repr(device.rates), pins, branches, search.menu.traits.tobytes()
            return saved(best, *inputs, ms[0].item()).tolist()

        # Its entries are rows of `Search.best`.
        self.table = Table[Sequence[float]](choose, 1 if product.may_be_a_layer else _POINTS_LIKE_A_PAGE)

    def best(self, m: int) -> Priced:
        found = self.table[m]
        return self.search.priced(found) if found[-1] < np.inf else self.search.ranked(m, 1)[0]

    def time_us(self, m: int) -> float:
        """Return the time of `best`, without building its candidate."""
        return time_us if (time_us := self.table[m][-1]) < np.inf else self.best(m).time_us

    def reason(self, m: int) -> str:
        ranked = self.search.ranked(grid_point(m) if self.table[m][-1] < np.inf else m, 2)
        return reason_for([(x.time_us, x.candidate.params) for x in ranked])


_prices = lru_cache(maxsize=REMEMBERED)(Prices)


def prices_of(problem: Problem, device: Device, pins: Params, branches: tuple[int, ...] = ()) -> Prices:
    return _prices(product_of(problem), device, pins, branches)


def shared_waves(tiles: Sequence[Any], room: Any) -> Any:
    """Return the fewest waves in which `room` clusters finish, if each keeps to one branch's tiles.

    The numbers may be arrays. Each branch wastes less than one cluster, which bounds the bisection.
    """
    low, high = ceil_div(sum(tiles), room), ceil_div(sum(tiles), np.maximum(room - len(tiles) + 1, 1))
    while (low < high).any():
        middle = (low + high) // 2
        fits = sum(ceil_div(x, middle) for x in tiles) <= room
        low, high = np.where(fits, low, np.minimum(middle + 1, high)), np.where(fits, middle, high)
    return low


def priced_candidates(problem: Problem, device: Device, pins: Params) -> list[Priced]:
    """Return every candidate with its time at exactly this M, the fastest first."""
    return prices_of(problem, device, pins).search.ranked(problem.m)


def parts_of(params: Params) -> int:
    """Return how many clusters share a tile. Their sums meet in scratch memory."""
    split = params.split or 1
    return max(1, split // (params.cluster_k or (_PAIR if split > MOST_IN_CLUSTER else split)))


def within_a_cluster(pins: Params) -> Params:
    """Return the pins with a `split` that counts only the blocks of one cluster."""
    if not pins.split:
        return replace(pins, split=pins.cluster_k, cluster_k=None) if pins.cluster_k else pins
    if pins.cluster_k and pins.split % pins.cluster_k:
        raise ValueError(f"params: split={pins.split} must be a multiple of cluster_k={pins.cluster_k}")
    if pins.split > MOST_PARTS:
        raise ValueError(f"params: split can be {MOST_PARTS} at most, not {pins.split}")
    if pins.split > MOST_IN_CLUSTER and pins.split % (pins.cluster_k or _PAIR):
        raise ValueError(f"params: a split above {MOST_IN_CLUSTER} must be even, or have cluster_k=1")
    if pins.split == 1 or pins.kernel not in (None, "split_k"):
        return pins
    return replace(pins, kernel="split_k", split=pins.split // parts_of(pins), cluster_k=None)


def clusters_at_once(candidate: Candidate, device: Device) -> int:
    return device.clusters[candidate.kernel.cluster - 1] * candidate.kernel.blocks_per_multiprocessor


def with_group(candidate: Candidate, device: Device, pins: Params) -> Params:
    t = candidate.kernel.tiling
    height, width = t.rows * t.cluster_m, (t.narrowed or t.block_n) * t.cluster_n
    group = (
        pins.group
        or candidate.params.group
        or square_group(clusters_at_once(candidate, device), height, width)
    )
    return updated(candidate.params, group=group)
