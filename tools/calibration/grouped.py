"""The rates of Hopper's grouped kernel. The fit knows each product's offsets, which the planner doesn't."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

import gemmsmith as gs
from calibration import weights
from calibration.fitting import Counted
from calibration.products import lowered
from gemmsmith.api.calls import call_of
from gemmsmith.api.grouped import grouped_operands
from gemmsmith.lang import I32
from gemmsmith.planner.costs import grouped
from gemmsmith.planner.grouped import prices_of
from gemmsmith.planner.products import product_of
from gemmsmith.planner.schedule import Plan

TABLES = ("grouped",)

FORMATS = "bf16", "bf16", "bf16", "mxfp4", "4_bits", "fp8"
MOST_CANDIDATES, HOPELESS = 8, 1.4  # times the best kernel's expected time
MOST_ELEMENTS = 2**30 * 3 // 4  # in all the operands
_FP8 = torch.float8_e4m3fn


class Layer(NamedTuple):
    format: str
    is_gated: bool  # true for gathered tokens times gate and up
    groups: int
    m: int
    n: int
    k: int
    unevenness: float  # the deviation of the experts' log-normal popularity

    @property
    def sizes(self):
        rng = np.random.default_rng(self[2:6])
        popularity = rng.lognormal(sigma=self.unevenness, size=self.groups)
        return rng.multinomial(self.m, popularity / popularity.sum())

    def operands(self, allocate):
        """Return the arguments of `multiply`. `allocate` is as in `products.operands`."""
        g, m, n, k = self[2:6]

        new = partial(weights.new, allocate)

        def experts():
            if self.format in ("bf16", "fp8"):
                return new(x.dtype, g, n, k).mT
            return weights.quantized(allocate, self.format, g, n, k).T

        x, keywords = new(_FP8 if self.format == "fp8" else torch.bfloat16, m, k), {}
        offsets, index = _routing(self, x.device)
        stacks = tuple(experts() for _ in range(1 + self.is_gated))
        if self.format == "fp8":
            of_experts = tuple(new(torch.float32, g, k // 128, n // 128) for _ in stacks)
            keywords = {"scale_a": new(torch.float32, m, k // 128), "scale_b": of_experts}
        epilogue = (lambda gate, up: gs.silu(gate) * up) if self.is_gated else lambda acc: acc
        return gs.gather(x, index) if self.is_gated else x, stacks, offsets, epilogue, keywords


@lru_cache(maxsize=4096)  # A graph goes on reading these.
def _routing(layer, device):
    """Return the offsets, and an index in which each token comes four times."""
    index = np.random.default_rng(0).permutation(layer.m) // 4
    return [torch.tensor(x, dtype=torch.int32, device=device) for x in (layer.sizes.cumsum(), index)]


def multiply(tokens, stacks, offsets, epilogue, keywords, params=None):
    gs.grouped_matmul(tokens, stacks, offsets, epilogue=epilogue, params=params, **keywords)


Product, operands, peer = Layer, Layer.operands, multiply  # The planner's own choice stands for a peer.


def draw(rng):
    """Quantized experts mostly get few tokens, and the others mostly many."""
    while True:
        format, groups = rng.choice(FORMATS), round(4 * 64 ** rng.random())
        each = (
            32 * 48 ** rng.random()
            if rng.random() < 0.3 + 0.4 * (format == "bf16")
            else 1000 ** rng.random() / 16
        )
        m, (n, k) = max(2, round(groups * each)), (128 * round(4 * 28 ** rng.random()) for _ in "nk")
        layer = Layer(format, rng.random() < 0.4, groups, m, n, k, round(rng.uniform(0.05, 1), 2))
        size = (1 + layer.is_gated) * n * k
        if groups * size + m * max(n, k) < MOST_ELEMENTS and m * size < 5e11:
            return layer


def _prices(layer, device, pins):
    tokens, stacks, offsets, epilogue, keywords = layer.operands(partial(torch.empty, device="cpu"))
    call = call_of(tokens, grouped_operands(tokens, stacks, offsets), epilogue, None, None, None, keywords)
    problem = Plan(lowered(call, device), device, pins).product
    return prices_of(product_of(problem), layer.groups, I32, device, pins)


def _counted(layer, device, prices, kernel):
    work = grouped.count(kernel, prices.problem, grouped.Groups.of(layer.sizes), device)
    return Counted("grouped", _price, grouped.Work(*map(np.ravel, work)))


def _price(work, rates):
    return grouped.microseconds(work, rates.grouped)[..., 0]


def worth_timing(layer, device, rng):
    """Return the model's favourites, and others that it may have misjudged."""
    prices = _prices(layer, device, gs.Params())
    times = {x: _price(_counted(layer, device, prices, y).work, device.rates) for x, y in prices.candidates}
    best_us = float(min(times.values()))
    hopeful = [x for x in times if times[x] < HOPELESS * best_us]
    return sorted(hopeful, key=lambda x: times[x] * rng.lognormvariate(0, 0.06))[:MOST_CANDIDATES], best_us


def counted(layer, device, params):
    prices = _prices(layer, device, params)
    return _counted(layer, device, prices, dict(prices.candidates)[params])
