"""Fit the cost model's rates to a GPU, and print them for planning/cost.py. Needs PyTorch and SciPy.

    python tools/calibrate.py [SHAPES [SEED]]

The shapes are random, so that the benchmark's own stay a test of the model. Each takes a few seconds.
"""

import math
import random
import sys
from functools import partial

import numpy as np
from scipy.optimize import least_squares

import gemmsmith as gs
from gemmsmith.backends import cuda
from gemmsmith.bench.dense import input_sets, random_operands
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.timing import race
from gemmsmith.components.expression import IDENTITY
from gemmsmith.engine.dispatch import signature_of
from gemmsmith.engine.problems import problem_of
from gemmsmith.planning import cost
from gemmsmith.planning.planner import priced_candidates


def random_shape(rng):
    def log_uniform(low, high):
        return int(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        m, n, k = log_uniform(1.5, 16384), 64 * log_uniform(4, 512), 64 * log_uniform(4, 256)
        trans_a, trans_b = rng.choice([(False, True)] * 5 + [(False, False)] * 2 + [(True, False)])
        if m * n * k < 1e11 and n * k < 2e8:
            m = -(-m // 8) * 8 if trans_a else m
            return Shape(suite="random", name="", m=m, n=n, k=k, trans_a=trans_a, trans_b=trans_b, batch=1)


def measure(shape, device):
    """The Work and the time of each candidate that has a chance."""
    sets = [random_operands(shape, "bf16") for _ in range(input_sets(shape, "bf16", device.l2_bytes))]
    problem = problem_of(signature_of(sets[0], IDENTITY, None, None, None).checked())
    priced = priced_candidates(problem, device, gs.Params())
    close = {repr(x.candidate.params): x for x in priced if x.time_us < 1.5 * priced[0].time_us}
    calls = {
        name: [partial(gs.matmul, a, b, params=x.candidate.params) for a, b in sets]
        for name, x in close.items()
    }
    times = race(calls, sustained=False)
    return [x.work for x in close.values()], [times[name].us for name in close]


def fit(measured):
    """Least squares on the logarithms. It is the order near each shape's best that counts most."""
    work = cost.Work(*np.array([work for works, _ in measured for work in works], float).T)
    times = np.concatenate([times for _, times in measured])
    shape = np.concatenate([[i] * len(times) for i, (_, times) in enumerate(measured)])
    weights = (np.array([min(times) for _, times in measured])[shape] / times) ** 3
    weights /= np.sqrt(np.bincount(shape, weights**2))[shape]
    start = np.log(cost.RATES)

    def residuals(log_rates):
        errors = np.log(cost.microseconds(work, cost.Rates(*np.exp(log_rates))) / times)
        common = np.bincount(shape, errors * weights**2)[shape]
        return np.concatenate([(errors - 0.6 * common) * weights, 0.01 * (log_rates - start)])

    return cost.Rates(*np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.004).x))


def main(shapes=130, seed=0):
    rng, device = random.Random(seed), cuda.gpus()[0]
    measured = [measure(random_shape(rng), device) for _ in range(shapes)]
    for name, rate in fit(measured)._asdict().items():
        print(f"    {name}: float = {rate:.3g}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
