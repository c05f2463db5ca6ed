"""The rates of the Hopper kernel. To try new kernels, add them to planner/menu.py before you measure."""

import numpy as np

import gemmsmith as gs
from calibration.fitting import Counted
from calibration.products import problem_of
from gemmsmith.backends.rates import Rates
from gemmsmith.bench.corners import Corner
from gemmsmith.planner.costs import hopper
from gemmsmith.planner.search import Search, priced_candidates, with_group

TABLES = ("hopper",)

WIDENINGS = 1, 1.25, 1.5, 8 / 3, 3, 3.5, 4, 16 / 3, 7  # of a model's width, in its layers
MOST_CANDIDATES, SHAPE_US = 20, 8000  # A long product has fewer candidates, to take about this long in all.
MOST_ELEMENTS = 2**29  # in both operands


def draw(rng):
    """Some are from all over. The rest are from the middle, where the choice is hardest, or like layers."""
    while True:
        m, n, k = (round(most ** rng.random()) for most in (16384, 512, 512))
        if (kind := rng.random()) < 0.35:
            m, n, k = (round(least * span ** rng.random()) for least, span in ((100, 80), (6, 64), (6, 64)))
        elif kind < 0.6:
            m, width = rng.choice([1, 1, 3, 5]) << rng.randrange(13), 4 * round(2 * 16 ** rng.random())
            n, k = rng.sample([width, 4 * round(width * rng.choice(WIDENINGS) / 4)], 2)
        layout = rng.choice(["NT"] * 4 + ["NN"] * 2 + ["TN", "TT"])
        m, n, k = -(-m // 8) * 8 if layout[0] == "T" else m, 64 * n, 64 * k
        if 2 * m * n * k < rng.choice([3e11] * 7 + [2e12]) and (m + n) * k < MOST_ELEMENTS:
            return Corner("bf16", m, n, k, layout=layout)


def worth_timing(corner, device, rng):
    """Return the model's favourites, and others that it may have misjudged."""
    ranked = priced_candidates(problem_of(corner, device), device, gs.Params())
    count = int(np.clip(SHAPE_US / ranked[0].time_us, 8, MOST_CANDIDATES))
    others = sorted(ranked[count // 4 :], key=lambda x: x.time_us * rng.lognormvariate(0, 0.06))
    chosen = (ranked[: count // 4] + others)[:count]
    return [with_group(x.candidate, device, gs.Params()) for x in chosen], ranked[0].time_us


def counted(corner, device, params):
    search = Search(problem_of(corner, device), device, params)
    return Counted("hopper", _price, search.count(search.ranked(corner.m)[0].candidate))


def _price(count, rates):
    """Repeats of one product don't crowd."""
    return hopper.microseconds(count, Rates(**vars(rates.hopper) | {"crowding_factor": 0}))
