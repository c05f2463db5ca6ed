"""Races one dense product against cuBLAS, which PyTorch carries."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench.accuracy import Accuracy, bounds, check_product
from gemmsmith.bench.dtypes import DTYPES, result_of
from gemmsmith.bench.kinds import KINDS, Kind
from gemmsmith.bench.operands import peer_of, random_scales, random_tensor, scaled, switched
from gemmsmith.bench.report import Row, failure
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.timing import race

DEVICE = "cuda"
MOST_INPUT_SETS = 4096
LONGEST_REFUSAL = 60  # characters
MOST_COMPILES = 16  # at once


def random_operands(shape: Shape, dtype: str) -> tuple[Any, Any]:
    a, b = (random_tensor(stored, dtype, DEVICE) for stored in shape.stored)
    return a.mT if shape.trans_a else a, b.mT if shape.trans_b else b


def input_sets(shape: Shape, dtype: str, l2_bytes: int) -> int:
    """Enough sets that together they exceed twice the L2, so that each call reads from memory."""
    set_bytes = shape.input_elements * DTYPES[dtype].itemsize
    return min(MOST_INPUT_SETS, max(2, 2 * l2_bytes // set_bytes + 1))


def compile_ahead(shapes: Sequence[Shape]) -> None:
    """For shapes of the kinds' suites. What fails here fails again in its own row."""

    def plan(shape: Shape) -> None:
        kind = KINDS[shape.suite]
        scales = random_scales(shape, kind.dtype, DEVICE, by_blocks=kind.block_scaled)
        a, b = random_operands(shape, kind.dtype)
        gs.plan(a, b, **kind.keywords, **scales)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILES)) as pool:
        for shape in shapes:
            pool.submit(plan, shape)


def measure(shape: Shape, dtype: str, mode: str, l2_bytes: int, kind_name: str = "") -> Row:
    """A product that is wrong or raises gives a row with a `problem` and no times."""
    kind, count = KINDS.get(kind_name, Kind(dtype)), input_sets(shape, dtype, l2_bytes)
    row = Row(shape=shape, dtype=dtype, mode=mode, kind=kind_name, peer=kind.peer, input_sets=count)
    slack, most = bounds(
        dtype, shape.k, kind.keywords.get("precision"), fp16_sums="acc_dtype" in kind.keywords
    )

    def check(pair: tuple[Any, Any], result: Any, scales: dict[str, Any]) -> Accuracy:
        return check_tensors(*scaled(*pair, scales), result, result_of(dtype), slack)

    try:
        sets = [random_operands(shape, dtype) for _ in range(count)]
        scales = random_scales(shape, dtype, DEVICE, by_blocks=kind.block_scaled)
        a, b = sets[0]
        explanation = gs.explain(a, b, **kind.keywords, **scales)
        params = asdict(explanation.params) if explanation.params else {}
        row = replace(row, kernel=explanation.kernel, params=params)

        peer_scales = random_scales(shape, dtype, DEVICE)
        calls: dict[str, Callable[..., Any]] = {
            "ours": partial(gs.matmul, **kind.keywords, **scales),
            "peer": peer_of(dtype, peer_scales),
        }
        accuracy = check(sets[0], calls["ours"](*sets[0]), scales)
        if fault := accuracy.fault(most):
            return replace(row, problem=f"wrong result: {fault}")
        with switched(kind):
            if kind_name:
                try:
                    theirs = calls["peer"](*sets[0])
                except (RuntimeError, ValueError) as refusal:  # of this size, or of this type on this GPU
                    del calls["peer"]
                    row = replace(row, peer=f"none: {' '.join(str(refusal).split())[:LONGEST_REFUSAL]}")
                else:
                    row = replace(row, peer_relative_error=check(sets[0], theirs, peer_scales).relative_error)
            contenders = {name: [partial(call, a, b) for a, b in sets] for name, call in calls.items()}
            times = race(contenders, sustained=mode == "sustained")
        ours, peer = times["ours"], times.get("peer")
        if fault := check(sets[ours.last_set], ours.last_result, scales).fault(most):
            return replace(row, problem=f"wrong result in the timed graph: {fault}")
    except Exception as error:  # one shape that fails, or doesn't fit, mustn't lose the others' figures
        return replace(row, problem=failure(error))
    return replace(row, relative_error=accuracy.relative_error, us=ours.us, peer_us=peer.us if peer else None)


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
