"""`precision="split"` for float64 and complex128, against cuBLAS and our own default."""

from __future__ import annotations

import functools
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy, bounds
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.tensors import compare, normal, product, sample, size_text

REAL = (8192, 8192, 8192), (4096, 4096, 4096), (2048, 2048, 2048)
COMPLEX = ((4096, 4096, 4096),)


def cases() -> list[Case]:
    return [*(_case(*x, is_complex=False) for x in REAL), *(_case(*x, is_complex=True) for x in COMPLEX)]


def _check(result: Any, a: Any, b: Any) -> Accuracy:
    rows = sample(len(a))
    result, a = result[rows], a[rows]
    if a.is_complex():  # the same product, with each number as a real 2 x 2 matrix
        result, a = torch.cat([result.real, result.imag], 1), torch.cat([a.real, a.imag], 1)
        b = torch.cat([torch.cat([b.real, b.imag], 1), torch.cat([-b.imag, b.real], 1)])
    return compare(result, "fp64", *product(a, b, bounds("fp64", a.shape[1])[0]))


def _case(m: int, n: int, k: int, *, is_complex: bool) -> Case:
    def matrix(*size: int) -> Any:
        return torch.view_as_complex(normal("fp64", *size, 2)) if is_complex else normal("fp64", *size)

    def make() -> Inputs:
        return matrix(m, k), matrix(n, k).T

    return Case(
        suite="residues",
        name="complex128, split" if is_complex else "float64, split",
        size=size_text(m, n, k),
        dtype="fp64",
        operations=(8 if is_complex else 2) * m * n * k,
        make=make,
        ours=functools.partial(gs.matmul, precision="split"),
        check=_check,
        peers=[Peer("cuBLAS", torch.matmul), Peer("our default", gs.matmul)],
        measures_memory=True,
    )
