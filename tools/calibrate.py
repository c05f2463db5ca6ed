"""Time the menu's kernels on a Hopper GPU, and fit the cost model's rates to them. Both steps need PyTorch.

    python tools/calibrate.py measure timings.jsonl    # on the GPU
    python tools/calibrate.py fit timings.jsonl H200   # anywhere. It writes backends/rates/H200.toml.

The shapes are random, so that the benchmark's own stay a test of the model. To try new kernels, add them to
planner/menu.py before you measure.
"""

import json
import multiprocessing
import os
import random
import re
import statistics
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer

import gemmsmith as gs
from gemmsmith.backends import cuda, rates
from gemmsmith.backends.device import Device
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.lang import BF16
from gemmsmith.planner.costs import hopper, work
from gemmsmith.planner.search import Search, priced_candidates, with_group

app = typer.Typer(add_completion=False)

WIDENINGS = 1, 1.25, 1.5, 8 / 3, 3, 3.5, 4, 16 / 3, 7  # of a model's width, in its layers
POOL = 2**30  # random values, from which the operands are cut one after another, so that none is in the L2
MOST_CANDIDATES, SHAPE_US = 20, 8000  # A long product has fewer candidates, to take about this long in all.
LOOP_US, MOST_CALLS, ROUNDS = 100, 20, 3
STEPS = 600
LONG_US = 3  # a shorter product counts for less


def random_shape(rng):
    """Some are from all over. The rest are from the middle, where the choice is hardest, or like layers."""
    while True:
        m, n, k = (round(most ** rng.random()) for most in (16384, 512, 512))
        if (kind := rng.random()) < 0.35:
            m, n, k = (round(least * span ** rng.random()) for least, span in ((100, 80), (6, 64), (6, 64)))
        elif kind < 0.6:
            m, width = rng.choice([1, 1, 3, 5]) << rng.randrange(13), 4 * round(2 * 16 ** rng.random())
            n, k = rng.sample([width, 4 * round(width * rng.choice(WIDENINGS) / 4)], 2)
        trans_a, trans_b = rng.choice(
            [(False, True)] * 4 + [(False, False)] * 2 + [(True, False), (True, True)]
        )
        m, n, k = -(-m // 8) * 8 if trans_a else m, 64 * n, 64 * k
        if 2 * m * n * k < rng.choice([3e11] * 7 + [2e12]) and (m + n) * k < POOL // 2:
            return m, n, k, trans_a, trans_b


def problem_of(m, n, k, trans_a, trans_b):
    a = Matrix(0, BF16, (1, m, k), (0, 1, m) if trans_a else (0, k, 1))
    b = Matrix(1, BF16, (1, k, n), (0, 1, k) if trans_b else (0, n, 1))
    return Problem(
        a, (b,), replace(Result.of_sums([Matrix(2, BF16, (1, m, n), (0, n, 1))]), acc_dtype=gs.lang.F32), 3
    )


def worth_timing(shape, device, rng):
    """Return the model's favourites, and others that it may have misjudged, with their expected times."""
    ranked = priced_candidates(problem_of(*shape), device, gs.Params())
    count = int(np.clip(SHAPE_US / ranked[0].time_us, 8, MOST_CANDIDATES))
    others = sorted(ranked[count // 4 :], key=lambda x: x.time_us * rng.lognormvariate(0, 0.06))
    chosen = (ranked[: count // 4] + others)[:count]
    return [with_group(x.candidate, device, gs.Params()) for x in chosen], ranked[0].time_us


class Stopwatch:
    """Times calls back to back, and among neighbours. The events are nodes of the graph."""

    def __init__(self):
        self.pool, self.used = torch.randn(POOL, device="cuda", dtype=torch.bfloat16), 0
        self.counter, self.memory = torch.zeros(4096, device="cuda"), torch.cuda.graph_pool_handle()
        torch.cuda.set_stream(torch.cuda.Stream())
        self.counter.add_(1), self.matrix(64, 64, False) @ self.matrix(64, 64, False)  # loads their kernels
        self.neighbour = self.graph(lambda: None, MOST_CALLS)  # this also keeps the graphs' memory alive
        torch.cuda.synchronize()

    def matrix(self, rows, cols, is_transposed):
        size = -(-rows * cols // 512) * 512
        self.used = size + self.used * (self.used + size <= POOL)
        x = self.pool[self.used - size :][: rows * cols]
        return x.view(cols, rows).T if is_transposed else x.view(rows, cols)

    def product(self, function, m, n, k, trans_a, trans_b):
        function(self.matrix(m, k, trans_a), self.matrix(k, n, trans_b))

    def graph(self, call, calls):
        graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(True, external=True) for _ in range(3)]
        graph.capture_begin(pool=self.memory, capture_error_mode="relaxed")
        for _ in range(calls > 1):  # brings the kernel's code into the caches
            call()
        events[0].record()
        for has_neighbour in (False, True):
            for _ in range(calls):
                if has_neighbour:
                    self.counter.add_(1)
                call()
            events[1 + has_neighbour].record()
        graph.capture_end()
        return graph, events

    def times(self, graphs, rng):
        """Return each graph's median microseconds for its two loops."""
        found = [[] for _ in graphs]
        for i in [i for _ in range(ROUNDS) for i in rng.sample(range(len(graphs)), len(graphs))]:
            graph, (start, middle, end) = graphs[i]
            graph.replay()
            end.synchronize()
            found[i].append([1e3 * start.elapsed_time(middle), 1e3 * middle.elapsed_time(end)])
            if (busy_us := sum(found[i][-1])) > 4 * LOOP_US:  # or the card would reach its power limit
                time.sleep(busy_us / 1e6)
        return np.median(found, axis=1)


def measure_until(deadline, seed, gpu_lock, path):
    """Several processes do this. They compile and capture side by side, and take turns at the GPU."""
    rng, device = random.Random(seed), cuda.gpu(0).device
    with gpu_lock:
        watch = Stopwatch()
    while time.time() < deadline:
        shape = random_shape(rng)
        tried, expected_us = worth_timing(shape, device, rng)
        calls = int(np.clip(round(LOOP_US / expected_us), 1, MOST_CALLS))
        functions = [torch.matmul, *(partial(gs.matmul, params=x) for x in tried)]
        graphs = [watch.graph(partial(watch.product, x, *shape), calls) for x in functions]
        with gpu_lock, path.open("a") as file:
            if time.time() > deadline:
                break
            (idle, neighbours), peer, *ours = watch.times([watch.neighbour, *graphs], rng)
            overheads = np.array([idle, idle + (neighbours - idle) * calls / MOST_CALLS])
            peer, *ours = (((x - overheads) / calls).round(3).tolist() for x in (peer, *ours))
            timed = [(x.pinned(), us) for x, us in zip(tried, ours, strict=True)]
            print(
                json.dumps({"device": asdict(device), "shape": shape, "peer": peer, "timed": timed}),
                file=file,
            )


@app.command()
def measure(timings: Path, seconds: float = 120, seed: int = 1, processes: int = os.cpu_count() or 1):
    """Append to TIMINGS, with a line for each shape."""
    context = multiprocessing.get_context("fork")  # nothing has touched the GPU yet
    shared = partial(measure_until, time.time() + seconds, gpu_lock=context.Lock(), path=timings)
    workers = [context.Process(target=shared, args=(1000 * seed + i,)) for i in range(processes)]
    for step in (context.Process.start, context.Process.join):
        for worker in workers:
            step(worker)


def counted(line):
    """Return the work and the time of each kernel that was timed for a shape."""
    device = Device(**line["device"] | {"clusters": tuple(line["device"]["clusters"])})
    problem, found = problem_of(*line["shape"]), []
    for params, us in line["timed"]:
        search = Search(problem, device, gs.Params(**params))
        found.append((search.count(search.ranked(problem.m)[0].candidate), statistics.mean(us)))
    return found


def stacked(counts):
    """Return one Count whose numbers are tensors."""
    kinds = zip((work.Work, work.Round, work.Round), zip(*counts, strict=True), strict=True)
    return work.Count(*(kind(*torch.tensor(np.array(rows, float)).T) for kind, rows in kinds))


def fitted(measured, start):
    """Lessen the error near each shape's best, and the time that the model's choices would lose."""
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
    first = torch.tensor(list(start.values()), dtype=torch.float64).log()
    log_rates = first.clone().requires_grad_()
    optimizer = torch.optim.Adam([log_rates], lr=0.05, betas=(0.9, 0.97))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        trial = rates.Rates(**dict(zip(start, log_rates.exp(), strict=True)) | {"crowding_factor": 0})
        expected = hopper.microseconds(counts, trial).log()
        errors = expected - times
        errors = errors - 0.7 * over_its_shape(errors * weights)  # what all share changes no choice
        losses = weights * (errors**2 + 1e-4).sqrt() + softmin(expected, 0.012) * (times - best)
        optimizer.zero_grad()
        ((importance * losses).sum() / len(measured) + 3e-5 * (log_rates - first).square().sum()).backward()
        optimizer.step()
        schedule.step()
    return dict(zip(start, log_rates.exp().tolist(), strict=True))


@app.command()
def fit(timings: Path, card: str):
    """Fit the rates, starting from the card's own or the H200's. CARD is a part of the GPU's name."""
    measured = [counted(json.loads(line)) for line in timings.read_text().splitlines()]
    path = rates.FOLDER / f"{card}.toml"
    before, table, after = re.split(
        r"(?s)(\n\[hopper\].*?\n\n)", (path if path.exists() else rates.FOLDER / "H200.toml").read_text()
    )
    for name, rate in fitted(measured, vars(rates.rates_of(card, "sm_90").hopper)).items():
        table = re.sub(rf"(?m)^{name} = \S+", f"{name} = {rate:.3g}", table)
    path.write_text(before + table + after)


if __name__ == "__main__":
    app()
