"""The rates of the thin, small, mma and portable kernels. They compete, so they are fitted together."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from calibration.fitting import Counted
from calibration.products import DTYPES, problem_of
from gemmsmith.bench.corners import ITEM_BYTES, MOST_BYTES, MOST_TERMS, Corner, drawn
from gemmsmith.planner import costs, tiled
from gemmsmith.planner.costs import copies
from gemmsmith.planner.families import families_for, mma, mma_f64, portable, small, thin
from gemmsmith.planner.launches import Launches

TABLES = "thin", "small", "tiled"

MENUS = {mma: mma.dense_menu, mma_f64: mma.dense_menu, portable: portable.menu}
MOST_TILES, MOST_CANDIDATES = 6, 16  # Each tile takes a compile, and its splits and lanes don't.
MOST_ALIKE = 4  # candidates with one tile
SMALL_BYTES = 2**20  # Few products with smaller arrays are drawn, since any kernel suits them.
PRODUCT_US = 1500  # A long product has fewer candidates.
HOPELESS = 2.0  # times the best kernel's expected time


class Work(NamedTuple):
    kernel: Any
    copies_us: float  # of the operands, before the kernel
    height: int = 0  # of the tile on which a tiled kernel's rate depends
    width: int = 0


def draw(rng):
    """Half have extreme shapes. The rest are like those where the usual libraries do well."""
    while True:
        (corner,), kind = drawn(rng.getrandbits(32), 1), rng.random()
        ranges = (
            [(1, 300), (200, 30_000), (200, 30_000)],  # a layer
            [(16, 8000), (16, 8000), (16, 8000)],
            [(400, 5000), (400, 5000), (100, 5000)],
            [(8, 100_000), (8, 100_000), (1, 100)],  # a short K
            [(1, 200), (1, 200), (1, 200), (10, 30_000)],  # a batch
        )
        if kind < 0.5:
            sizes = [round(low * (high / low) ** rng.random()) for low, high in ranges[int(10 * kind)]]
            grain = rng.choice([1, 1, 8, 32])
            m, n, k, batch = (x + -x % grain if x > grain else x for x in [*sizes, 1][:4])
            m, n = rng.sample([m, n], 2)
            corner = Corner(rng.choice(list(DTYPES)), m, n, k, batch, corner.layout)
        size = max(corner.elements) * ITEM_BYTES[corner.dtype]
        suits_wgmma = ITEM_BYTES[corner.dtype] == 2 and min(corner.m, corner.n, corner.k) > 256
        is_kept = rng.random() < (0.3 if suits_wgmma else max(0.05, size / SMALL_BYTES))
        if is_kept and size < MOST_BYTES and corner.terms < 2 * MOST_TERMS:
            return corner


def _planned(family, problem, device, pins):
    """Return the family's choice, and the time of the copies before it."""
    trial = Launches(problem)
    return family.add(trial, problem, device, pins), copies.passes_us(trial.copies, [0], device)


def _ranked(family, problem, device):
    """Return each way's expected time and params, the fastest first."""
    pins = gs.Params()
    choice, copies_us = _planned(family, problem, device, pins)
    if family in (thin, small):
        ways = family.priced(problem, device, pins)
    elif family in MENUS:
        ways = tiled.priced(family.KERNELS[0], MENUS[family], choice.problem, device, pins)
    else:
        ways = [choice]
    return [(x.time_us + copies_us, x.params) for x in ways if x.time_us < math.inf]


def worth_timing(corner, device, rng):
    """Return each family's favourite, and others that the models may have misjudged."""
    problem = problem_of(corner, device)
    families = families_for(problem, device, gs.Params())
    if mma not in families and not mma.refusal(problem, device) and rng.random() < 0.5:  # it can be pinned
        families.append(mma)
    ranked = sorted((_ranked(x, problem, device) for x in families), key=_time)
    best_us = _time(ranked[0])
    most = np.clip(PRODUCT_US / best_us, MOST_TILES, MOST_CANDIDATES)
    luck, others = {}, []
    for time_us, params in (x for ways in ranked for x in ways[1:]):
        of_tile = luck.setdefault(_tile(params), rng.lognormvariate(0, 0.15))
        others.append((time_us * of_tile * rng.lognormvariate(0, 0.1), params))
    chosen = []
    for time_us, params in [x[0] for x in ranked] + sorted(others, key=lambda x: x[0]):
        has_room = len({*map(_tile, chosen), _tile(params)}) <= MOST_TILES and len(chosen) < most
        is_new = params not in chosen and sum(_tile(x) == _tile(params) for x in chosen) < MOST_ALIKE
        if has_room and is_new and time_us < HOPELESS * best_us:
            chosen.append(params)
    return chosen, best_us


def _time(ways):
    return ways[0][0]


def _tile(params):
    return params.kernel, params.swap, params.block_m, params.block_n, params.stages


def counted(corner, device, params):
    problem = problem_of(corner, device)
    (family,) = families_for(problem, device, params)
    choice, copies_us = _planned(family, problem, device, params)
    ms = np.array([problem.m], float)
    if family is thin:
        _, work = thin.prices_of(problem, device, params).count(ms)
        return Counted(thin, _thin_us, Work(_numbers(work), copies_us))
    if family is small:
        return Counted(small, _small_us, Work(small.priced(problem, device, params)[0].work, copies_us))
    if family not in MENUS:  # Its rates stay. Only its favourite is timed, which has no price if pinned.
        choice, copies_us = _planned(family, problem, device, gs.Params())
        return Counted(None, _other_us, Work(choice.time_us, copies_us))
    prices = tiled.prices_of(params.kernel, MENUS[family], choice.problem, device, params)
    kernel, work = prices.table[problem.m].kernel, _numbers(prices.count(ms))
    sizes = (
        (kernel.block_m, kernel.block_n) if family is portable else (kernel.tile.warp_m, kernel.tile.warp_n)
    )
    price = partial(_tiled_us, family, choice.problem)
    return Counted((family, corner.dtype), price, Work(work, copies_us, *sizes))


def _numbers(work):
    return type(work)(*(np.ravel(x)[0] for x in work))


def _thin_us(work, rates):
    return costs.thin.microseconds(work.kernel, rates.thin) + work.copies_us


def _small_us(work, rates):
    return costs.small.microseconds(work.kernel, rates.small) + work.copies_us


def _other_us(work, rates):
    return work.kernel + work.copies_us


def _tiled_us(family, problem, work, rates):
    rate_of = (
        costs.tiled.portable_operations_per_us if family is portable else costs.tiled.mma_operations_per_us
    )
    kernel = work.kernel._replace(operations_per_us=rate_of(work.height, work.width, problem, rates.tiled))
    return costs.tiled.microseconds(kernel, rates.tiled) + work.copies_us
