"""Fit rates to timings, by gradient descent through the planner's own formulas."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch

from gemmsmith.backends.rates import Rates

STEPS = 600
CLOSE = 0.9  # of the peer's time
LONG_US = 3  # a shorter product counts for less


class Counted(NamedTuple):
    """A kernel is expected to take `price(work, rates)`. Those of one `kind` are priced together."""

    kind: Hashable
    price: Callable
    work: tuple  # a NamedTuple of numbers, or of more such tuples


def stacked(rows):
    """Return a tuple like each of these, whose numbers are tensors."""
    if isinstance(rows[0], tuple):
        return type(rows[0])(*map(stacked, zip(*rows, strict=True)))
    return torch.tensor(np.array(rows, float))


def pricing(counted):
    """Return a function from rates to the expected time of each kernel."""
    kinds = defaultdict(list)
    for i, x in enumerate(counted):
        kinds[x.kind].append(i)
    groups = [(counted[x[0]].price, stacked([counted[i].work for i in x])) for x in kinds.values()]
    order = torch.tensor([i for places in kinds.values() for i in places]).argsort()
    return lambda rates: torch.cat([price(work, rates) for price, work in groups])[order]


def fitted(measured, peers_us, start, tables):
    """Lessen the error near each product's best, and the time that the model's choices would lose.

    `measured` has a list of (Counted, microseconds) for each product. A product counts for less where
    any choice would beat the peer. Return new values for those tables.
    """
    expected_us = pricing([x for rows in measured for x, _ in rows])
    times = torch.tensor([us for rows in measured for _, us in rows], dtype=torch.float64).log()
    product = torch.tensor([i for i, rows in enumerate(measured) for _ in rows])
    names = [(table, name) for table in tables for name in vars(getattr(start, table))]

    def rates_with(values):
        found = {table: {} for table in tables}
        for (table, name), x in zip(names, values, strict=True):
            found[table][name] = x
        return Rates(**{table: Rates(**x) for table, x in found.items()})

    def over_its_product(x, how="sum"):
        return x.new_zeros(len(measured)).scatter_reduce(0, product, x, how, include_self=False)[product]

    def softmin(x, scale):
        weights = (-(x - over_its_product(x.detach(), "amin")) / scale).exp()
        return weights / over_its_product(weights)

    best, weights = over_its_product(times, "amin"), softmin(times, 0.15)
    closeness = (best.exp() / torch.tensor(peers_us)[product] / CLOSE).pow(4).clamp(0.15, 1.5)
    importance = closeness * best.exp().clamp(max=LONG_US) / LONG_US
    first = torch.tensor([getattr(getattr(start, x), name) for x, name in names], dtype=torch.float64).log()
    log_rates = first.clone().requires_grad_()
    optimizer = torch.optim.Adam([log_rates], lr=0.05, betas=(0.9, 0.97))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        expected = expected_us(rates_with(log_rates.exp())).log()
        errors = expected - times
        errors = errors - 0.7 * over_its_product(errors * weights)  # what all share changes no choice
        losses = weights * (errors**2 + 1e-4).sqrt() + softmin(expected, 0.012) * (times - best)
        optimizer.zero_grad()
        ((importance * losses).sum() / len(measured) + 3e-5 * (log_rates - first).square().sum()).backward()
        optimizer.step()
        schedule.step()
    return rates_with(log_rates.exp().tolist())


def summary(measured, rates):
    expected = pricing([x for rows in measured for x, _ in rows])(rates).split([len(x) for x in measured])
    pairs = [
        (x.numpy(), np.array([us for _, us in rows])) for x, rows in zip(expected, measured, strict=True)
    ]
    errors = np.concatenate([abs(x / times - 1) for x, times in pairs])
    loss = np.mean([times[x.argmin()] / times.min() - 1 for x, times in pairs])
    return (
        f"{len(errors):,} timings of {len(pairs):,} products. The median error is {np.median(errors):.1%}, "
        f"and the model's choice is {loss:.1%} slower on average than the best kernel that was timed."
    )
