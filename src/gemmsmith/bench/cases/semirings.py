"""Products over semirings, such as max-plus. PyTorch has none, so most cases have no peer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.tensors import compare, operands, sample, size_text

SQUARE = 4096, 4096, 4096
ODD = 500, 300, 701
# This is a fraction of 1 + |result|. The sum of the exponentials is rounded at each term.
_LOG_SUM_SLACK = 2.0**-19

_Tensors = Callable[..., Any]


def cases() -> list[Case]:
    return [
        _case("max-plus", gs.MAX_PLUS, torch.amax, torch.add, SQUARE),
        _case("min-plus", gs.MIN_PLUS, torch.amin, torch.add, SQUARE),
        _with_indices("min-plus with indices", SQUARE),
        _with_indices("min-plus with indices, small", ODD),
        _case("max-min", gs.MAX_MIN, torch.amax, torch.minimum, SQUARE),
        _log_sum_exp("log-sum-exp", SQUARE),
        _log_sum_exp("log-sum-exp, small", ODD),
        _case("boolean", gs.BOOLEAN, torch.amax, torch.minimum, SQUARE, dtype="bool"),
        _case("boolean, small", gs.BOOLEAN, torch.amax, torch.minimum, ODD, dtype="bool"),
    ]


def _log_sum_exp(name: str, size: tuple[int, int, int]) -> Case:
    return _case(name, gs.LOG_SUM_EXP, torch.logsumexp, torch.add, size, slack=_LOG_SUM_SLACK)


def _with_indices(name: str, size: tuple[int, int, int]) -> Case:
    plain, rows, columns = _case(name, gs.MIN_PLUS, torch.amin, torch.add, size), *map(sample, size[:2])

    def check(results: tuple[Any, Any], a: Any, b: Any) -> Accuracy:
        """A value counts as wrong if its index is."""
        (cost, via), expected = results, (a[rows, :, None] + b[None, :, columns]).argmin(1)
        is_right = torch.ones_like(via, dtype=torch.bool)
        is_right[torch.tensor(rows)[:, None], columns] = via[rows][:, columns] == expected
        return plain.check(cost.where(is_right, torch.nan), a, b)

    return replace(
        plain,
        ours=lambda a, b: gs.matmul(a, b, operator=gs.MIN_PLUS, return_indices=True),
        check=check,
        peers=[Peer("gemmsmith without indices", plain.ours, same_result=False)],
    )


def _case(
    name: str,
    operator: gs.Semiring,
    total: _Tensors,
    multiply: _Tensors,
    size: tuple[int, int, int],
    dtype: str = "fp32",
    slack: float = 0.0,
) -> Case:
    m, n, k = size

    def make() -> Inputs:
        a, b = operands("fp32", m, n, k)
        if dtype == "bool":  # about half of the result is true at this density, so each term matters
            return tuple(torch.rand_like(x) < (0.7 / k) ** 0.5 for x in (a, b))
        return a, b

    def check(result: Any, a: Any, b: Any) -> Accuracy:
        rows, columns = sample(m), sample(n)
        reference = total(multiply(a[rows, :, None].double(), b[None, :, columns].double()), 1)
        return compare(result[rows][:, columns], "fp32", reference, slack * (1 + reference.abs()))

    return Case(
        suite="semirings",
        name=name,
        size=size_text(m, n, k),
        dtype=dtype,
        operations=2 * m * n * k,
        make=make,
        ours=lambda a, b: gs.matmul(a, b, operator=operator),
        check=check,
    )
