"""Tiny, thin and long products against `torch.matmul`, in three types."""

from __future__ import annotations

from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench import dense
from gemmsmith.bench.accuracy import Accuracy, bounds
from gemmsmith.bench.cases.case import Case, Inputs, Peer
from gemmsmith.bench.cases.complex import PARTS
from gemmsmith.bench.cases.tensors import compare, normal, product, sample
from gemmsmith.bench.corners import LISTED, Corner

_FEW_ELEMENTS = 64  # The relative error of a smaller result says little, since its terms may nearly cancel.


def cases() -> list[Case]:
    return [
        case_of("corners", name, Corner(dtype, *sizes))
        for dtype in ("bf16", "fp32", "fp64")
        for name, sizes in LISTED.items()
    ]


def case_of(suite: str, name: str, corner: Corner) -> Case:
    part, is_complex = PARTS.get(corner.dtype, corner.dtype), corner.dtype in PARTS
    slack, relative = bounds(part, corner.k * (1 + is_complex))

    def stored(shape: tuple[int, ...]) -> Any:
        return torch.view_as_complex(normal(part, *shape, 2)) if is_complex else normal(part, *shape)

    def make() -> Inputs:
        return tuple(
            stored((*x[:-2], x[-1], x[-2])).mT if order == "T" and len(x) > 1 else stored(x)
            for x, order in zip(corner.shapes, corner.layout, strict=True)
        )

    def check(result: Any, a: Any, b: Any) -> Accuracy:
        stack = corner.batch, corner.m, corner.n
        batch, rows, cols = (torch.tensor(sample(x), device=dense.DEVICE) for x in stack)
        a = a.reshape(-1, corner.m, corner.k)[batch[:, None], rows]
        b = b.reshape(-1, corner.k, corner.n).mT[batch[:, None] * (not corner.shares_b), cols].mT
        result = result.reshape(stack)[batch[:, None, None], rows[:, None], cols]
        if is_complex:  # each part is a real product with twice the K
            result, a = (torch.cat([x.real, x.imag], -1) for x in (result, a))
            b = torch.cat([torch.cat([b.real, b.imag], -1), torch.cat([-b.imag, b.real], -1)], -2)
        return compare(result, part, *product(a, b, slack))

    return Case(
        suite=suite,
        name=name,
        size=str(corner),
        dtype=corner.dtype,
        operations=(8 if is_complex else 2) * corner.terms,
        make=make,
        ours=gs.matmul,
        check=check,
        most_relative_error=relative if corner.elements[2] >= _FEW_ELEMENTS else 0.01 + relative,
        peers=[Peer("cuBLAS", torch.matmul)],
    )
