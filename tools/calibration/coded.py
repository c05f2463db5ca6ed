"""The rates of Hopper's kernel with quantized weights, for a layer's product and for its gradient's."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch

import gemmsmith as gs
from calibration import weights
from calibration.fitting import Counted
from calibration.products import lowered
from gemmsmith.api.calls import call_of
from gemmsmith.planner.costs import coded
from gemmsmith.planner.schedule import Plan
from gemmsmith.planner.search import Search, priced_candidates, with_group

TABLES = ("coded",)

FORMATS = "int4", "int4", "int8", "fp8", "mxfp4", "nvfp4", "nf4", "8_bits", "4_bits", "2_bits"
MOST_CANDIDATES, HOPELESS = 10, 1.3  # times the best kernel's expected time
GRADIENTS = 0.3  # their share of the products
MOST_OPERATIONS = 2e11
FUSED = gs.Params(pack=False)


class Layer(NamedTuple):
    format: str
    is_gradient: bool  # true if K runs down the weight's rows
    m: int
    n: int
    k: int

    def operands(self, allocate):
        """Return the tokens, the quantized weight and a dense one."""
        shape = (self.k, self.n) if self.is_gradient else (self.n, self.k)
        x, dense = (weights.new(allocate, torch.bfloat16, *y) for y in ((self.m, self.k), shape))
        both = weights.quantized(allocate, self.format, *shape), dense
        return x, *(y if self.is_gradient else y.T for y in both)


def multiply(x, weight, dense, params=None):
    gs.matmul(x, weight, params=params)


def peer(x, weight, dense):
    torch.matmul(x, dense)


Product, operands = Layer, Layer.operands


def draw(rng):
    """The streaming kernel takes a layer's product with up to 16 rows, but never its gradient's."""
    while True:
        format = rng.choice(FORMATS)
        is_gradient = rng.random() < GRADIENTS
        fewest = 4 if is_gradient else 17
        m, (n, k) = (
            round(fewest * (4096 / fewest) ** rng.random() ** 0.8),
            (128 * round(4 * 32 ** rng.random()) for _ in "nk"),
        )
        if 2 * m * n * k < MOST_OPERATIONS and n * k < 2**27:
            return Layer(format, is_gradient, m, n, k)


@lru_cache(maxsize=1)
def _problem(layer, device):
    x, weight, _ = layer.operands(partial(torch.empty, device="cpu"))
    return Plan(lowered(call_of(x, (weight,), None, None, None, None, {}), device), device, FUSED).product


def worth_timing(layer, device, rng):
    """Return the model's favourites, and others that it may have misjudged."""
    ranked = priced_candidates(_problem(layer, device), device, FUSED)
    hopeful = [x for x in ranked[1:] if x.time_us < HOPELESS * ranked[0].time_us]
    chosen = ranked[:1] + sorted(hopeful, key=lambda x: x.time_us * rng.lognormvariate(0, 0.06))
    params = [with_group(x.candidate, device, FUSED) for x in chosen[:MOST_CANDIDATES]]
    return [replace(x, pack=False) for x in params], ranked[0].time_us


def counted(layer, device, params):
    search = Search(_problem(layer, device), device, params)
    candidate = search.ranked(layer.m)[0].candidate
    name = candidate.kernel.tiling.codes.name
    return Counted(
        name, lambda count, rates: coded.microseconds(count, name, rates.coded), search.count(candidate)
    )
