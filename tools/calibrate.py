"""Fit the cost model's rates to a GPU, and print them for planner/costs/hopper.py. Needs PyTorch.

    python tools/calibrate.py [SHAPES [SEED]]

The shapes are random, so that the benchmark's own stay a test of the model. Each takes a few seconds.
"""

import random
import sys
from functools import partial

import numpy as np
import torch

import gemmsmith as gs
from gemmsmith.backends import cuda
from gemmsmith.bench.dense import input_sets, random_sets
from gemmsmith.bench.races import race
from gemmsmith.bench.shapes import Shape
from gemmsmith.core.call import Call
from gemmsmith.lowering.batch_axes import problem_of
from gemmsmith.planner import space
from gemmsmith.planner.costs import hopper, work
from gemmsmith.planner.search import Search
from gemmsmith.runtime.dispatch import with_views

CANDIDATES, STEPS = 32, 600
WIDENINGS = 1, 1.25, 1.5, 8 / 3, 3, 3.5, 4, 16 / 3, 7  # of a model's width, in its layers
LONG_US = 3  # a shorter product counts for less


def random_shape(rng):
    """Half are from all over. The rest are from the middle, where the choice is hardest, or like layers."""
    while True:
        m, n, k = (round(most ** rng.random()) for most in (16384, 512, 512))
        if (kind := rng.random()) < 0.25:
            m, n, k = (round(least * span ** rng.random()) for least, span in ((24, 400), (8, 64), (4, 64)))
        elif kind < 0.5:
            m, width = rng.choice([1, 1, 3]) << rng.randrange(13), 4 * round(2 * 16 ** rng.random())
            n, k = rng.sample([width, 4 * round(width * rng.choice(WIDENINGS) / 4)], 2)
        trans_a, trans_b = rng.choice([(False, True)] * 17 + [(False, False)] * 2 + [(True, False)])
        shape = Shape(
            m=-(-m // 8) * 8 if trans_a else m, n=64 * n, k=64 * k, trans_a=trans_a, trans_b=trans_b
        )
        if shape.flops < 6e11 and shape.n * shape.k < 4e8:
            return shape


def measure(shape, device):
    """The count and the time of each of the tuner's first candidates."""
    sets = random_sets(shape, "bf16", input_sets(shape, "bf16", device.l2_bytes))
    problem = problem_of(with_views(Call(sets[0][0], sets[0][1:])))
    tried = space.promising(problem, device, gs.Params(), CANDIDATES)
    times = race({x: [partial(gs.matmul, a, b, params=x) for a, b in sets] for x in tried}, "burst")
    searches = {x: Search(problem, device, x) for x in tried}
    return [(y.count(y.ranked(problem.m)[0].candidate), times[x].us) for x, y in searches.items()]


def stacked(counts):
    """One Count whose numbers are tensors."""
    kinds = zip((work.Work, work.Round, work.Round), zip(*counts, strict=True), strict=True)
    return work.Count(*(kind(*torch.tensor(np.array(rows, float)).T) for kind, rows in kinds))


def fit(measured):
    """It lessens the error near each shape's best, and the time that the model's choices would lose."""
    counts = stacked([count for rows in measured for count, _ in rows])
    times = torch.tensor([us for rows in measured for _, us in rows], dtype=torch.float64).log()
    shape = torch.tensor([i for i, rows in enumerate(measured) for _ in rows])

    def over_its_shape(x, how="sum"):
        return x.new_zeros(len(measured)).scatter_reduce(0, shape, x, how, include_self=False)[shape]

    def softmin(x, scale):
        weights = (-(x - over_its_shape(x.detach(), "amin")) / scale).exp()
        return weights / over_its_shape(weights)

    best, weights = over_its_shape(times, "amin"), softmin(times, 0.15)
    importance = best.exp().clamp(max=LONG_US) / LONG_US
    start = torch.tensor(list(vars(cuda.gpu(0).device.rates.hopper).values()), dtype=torch.float64).log()
    log_rates = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([log_rates], lr=0.05, betas=(0.9, 0.97))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        expected = hopper.microseconds(
            counts, hopper.Rates(*log_rates.exp())._replace(crowding_factor=0)
        ).log()
        errors = expected - times
        errors = errors - 0.7 * over_its_shape(errors * weights)  # what all share changes no choice
        losses = weights * (errors**2 + 1e-4).sqrt() + softmin(expected, 0.012) * (times - best)
        optimizer.zero_grad()
        ((importance * losses).sum() / len(measured) + 3e-5 * (log_rates - start).square().sum()).backward()
        optimizer.step()
        schedule.step()
    return hopper.Rates(*log_rates.exp().tolist())


def main(shapes=1100, seed=1):
    rng, device = random.Random(seed), cuda.gpu(0).device
    measured = [measure(random_shape(rng), device) for _ in range(shapes)]
    for name, rate in fit(measured)._asdict().items():
        print(f"    {name}: float = {rate:.3g}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
