"""Epilogues that reduce, against PyTorch's stored product and a fused Triton kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy, bounds, tensor_core_slack
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.tensors import compare, normal, product, sample, size_text

NEAREST = (
    ("bf16", 10**6, 4096, 128),
    ("fp32", 10**5, 4096, 128),
    ("bf16", 10_007, 333, 40),
    ("fp32", 10**6, 100, 3),
)
SQUARES = (4096, 4096, 4096), (1000, 1001, 1000)
GREEDY = ((1, 128256, 2048), (64, 128256, 2048))
GRADIENTS = 16384, 16384, 256


def cases() -> list[Case]:
    return [
        *(_nearest(*x) for x in NEAREST),
        *(_squares(*x) for x in SQUARES),
        *(_greedy(*x) for x in GREEDY),
        _gradients(*GRADIENTS),
    ]


def _case(name: str, dtype: str, m: int, n: int, k: int, products: int = 1) -> Callable[..., Case]:
    size, operations = size_text(m, n, k), 2 * products * m * n * k
    return functools.partial(
        Case, suite="reductions", name=name, size=size, dtype=dtype, operations=operations
    )


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _check_least(labels: Any, dtype: str, x: Any, w: Any, cost_of: Callable[[Any], Any]) -> Accuracy:
    """A near tie may go either way, so this compares the chosen columns' costs with the least ones."""
    rows = sample(len(x))
    sums, allowed = product(x[rows], w.T, bounds(dtype, x.shape[1])[0])
    costs = cost_of(sums)
    allowed = 2 * (allowed + 2.0**-23 * costs.abs()).amax(1)
    return compare(costs.gather(1, labels[rows, None])[:, 0], "fp64", costs.amin(1), allowed)


def _eager_nearest(points: Any, centres: Any, half_norms: Any) -> Any:
    return (half_norms - points @ centres.T).argmin(-1)


def _triton_nearest(points: Any, centres: Any, half_norms: Any) -> Any:
    from gemmsmith.bench.cases.nearest_kernel import nearest

    (m, k), labels = points.shape, points.new_empty(len(points), dtype=torch.int64)
    kernel = nearest[lambda config: (-(-m // config["block_m"]),)]
    kernel(points, centres, half_norms, labels, m, len(centres), k, 1 << (k - 1).bit_length())
    return labels


def _nearest(dtype: str, m: int, n: int, k: int) -> Case:
    def make() -> Inputs:
        centres = normal(dtype, n, k)
        return normal(dtype, m, k), centres, centres.float().square().sum(1) / 2

    peers = [Peer("torch.compile", lambda *inputs: _compiled(_eager_nearest)(*inputs), slow=True)]
    peers += [Peer("fused Triton", _triton_nearest, tunes=True)] * (dtype == "bf16")
    return _case("nearest centre", dtype, m, n, k)(
        make=make,
        ours=lambda x, c, half_norms: gs.linear(x, c, epilogue=lambda acc: gs.argmin(half_norms - acc, -1)),
        check=lambda labels, x, c, half_norms: _check_least(
            labels, dtype, x, c, lambda sums: half_norms - sums
        ),
        peers=peers,
        measures_memory=True,
    )


def _greedy(m: int, n: int, k: int) -> Case:
    return _case("largest logit", "bf16", m, n, k)(
        make=lambda: (normal("bf16", m, k), normal("bf16", n, k)),
        ours=lambda x, w: gs.linear(x, w, epilogue=lambda acc: gs.argmax(acc, -1)),
        check=lambda labels, x, w: _check_least(labels, "bf16", x, w, torch.neg),
        peers=[Peer("eager PyTorch", lambda x, w: (x @ w.T).argmax(-1))],
    )


def _eager_squares(x: Any, w: Any) -> tuple[Any, Any]:
    y = x @ w.T
    return y, y.float().square().sum(-1)


def _squares(m: int, n: int, k: int) -> Case:
    def check(results: tuple[Any, Any], x: Any, w: Any) -> Accuracy:
        sums, allowed = product(x, w.T, tensor_core_slack(k))
        if (stored := compare(results[0], "bf16", sums, allowed)).wrong:
            return stored
        squares = sums.square().sum(1)
        errors = (allowed * (2 * sums.abs() + allowed)).sum(1) + 2.0**-20 * squares
        return compare(results[1], "fp32", squares, errors)

    return _case("result and sums of squares", "bf16", m, n, k)(
        make=lambda: (normal("bf16", m, k), normal("bf16", n, k)),
        ours=lambda x, w: gs.linear(x, w, epilogue=lambda acc: (acc, gs.sum(acc * acc, -1).float())),
        check=check,
        peers=[
            Peer("our plain product", gs.linear, same_result=False),
            Peer("torch.compile", lambda x, w: _compiled(_eager_squares)(x, w), slow=True),
        ],
    )


def _step(function: Callable[..., Any], *inputs: Any) -> tuple[Any, ...]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        return tuple(torch.autograd.grad(function(*leaves).sum(), leaves))


def _eager_logsumexp(x: Any, w: Any) -> Any:
    return (x @ w.T).float().logsumexp(-1)


def _our_logsumexp(x: Any, w: Any) -> Any:
    return gs.linear(x, w, epilogue=lambda acc: acc.float().logsumexp(-1))


def _gradients(m: int, n: int, k: int) -> Case:
    def check(results: tuple[Any, Any], x: Any, w: Any) -> Accuracy:
        """Each weight of the softmax is rounded to bf16 before it is multiplied."""
        weights = (x.double() @ w.double().T).softmax(-1)
        pairs = zip(results, ((weights, w), (weights.T, x)), strict=True)
        return max((compare(y, "bf16", *product(*ab, 2.0**-7)) for y, ab in pairs), key=lambda y: y.wrong)

    return _case("logsumexp, both passes", "bf16", m, n, k, products=3)(
        make=lambda: (normal("bf16", m, k), normal("bf16", n, k) * k**-0.5),
        ours=functools.partial(_step, _our_logsumexp),
        check=check,
        peers=[
            Peer("eager PyTorch", functools.partial(_step, _eager_logsumexp)),
            Peer("torch.compile", lambda x, w: _step(_compiled(_eager_logsumexp), x, w), slow=True),
        ],
        measures_memory=True,
    )
