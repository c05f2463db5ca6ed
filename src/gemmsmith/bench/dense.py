"""Races one dense product against cuBLAS, which PyTorch carries."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy, check_product, tensor_core_slack
from gemmsmith.bench.dtypes import DTYPES
from gemmsmith.bench.report import Row, failure
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.timing import race

DEVICE = "cuda"
MOST_INPUT_SETS = 4096


def random_operands(shape: Shape, dtype: str) -> tuple[Any, Any]:
    torch_dtype = getattr(torch, DTYPES[dtype].name)
    a, b = (torch.randn(stored, dtype=torch_dtype, device=DEVICE) for stored in shape.stored)
    return a.mT if shape.trans_a else a, b.mT if shape.trans_b else b


def input_sets(shape: Shape, dtype: str, l2_bytes: int) -> int:
    """Enough sets that together they exceed twice the L2, so that each call reads from memory."""
    set_bytes = shape.input_elements * DTYPES[dtype].itemsize
    return min(MOST_INPUT_SETS, max(2, 2 * l2_bytes // set_bytes + 1))


def measure(shape: Shape, dtype: str, mode: str, l2_bytes: int) -> Row:
    """A product that is wrong or raises gives a row with a `problem` and no times."""
    row = Row(shape=shape, dtype=dtype, mode=mode, input_sets=input_sets(shape, dtype, l2_bytes))
    try:
        sets = [random_operands(shape, dtype) for _ in range(row.input_sets)]
        explanation = gs.explain(*sets[0])
        params = asdict(explanation.params) if explanation.params else {}
        row = replace(row, kernel=explanation.kernel, params=params)

        accuracy = _check(*sets[0], gs.matmul(*sets[0]), dtype)
        if fault := accuracy.fault():
            return replace(row, problem=f"wrong result: {fault}")
        times = race(
            {
                "ours": [partial(gs.matmul, a, b) for a, b in sets],
                "peer": [partial(torch.matmul, a, b) for a, b in sets],
            },
            sustained=mode == "sustained",
        )
        ours = times["ours"]
        if fault := _check(*sets[ours.last_set], ours.last_result, dtype).fault():
            return replace(row, problem=f"wrong result in the timed graph: {fault}")
    except Exception as error:  # one shape that fails, or doesn't fit, mustn't lose the others' figures
        return replace(row, problem=failure(error))
    return replace(row, relative_error=accuracy.relative_error, us=ours.us, peer_us=times["peer"].us)


def _check(a: Any, b: Any, result: Any, dtype: str) -> Accuracy:
    return check_tensors(a, b, result, dtype, tensor_core_slack(a.shape[-1]))


def check_tensors(a: Any, b: Any, result: Any, dtype: str, slack: float) -> Accuracy:
    if result.shape != (*a.shape[:-1], b.shape[-1]):
        raise ValueError(f"the result has the shape {tuple(result.shape)}")
    return check_product(
        *(x if x.ndim == 3 else x[None] for x in (a, b, result)),
        out_dtype=DTYPES[dtype],
        slack=slack,
        xp=torch,
        widen=torch.Tensor.double,
        block_elements=2**25,
    )
