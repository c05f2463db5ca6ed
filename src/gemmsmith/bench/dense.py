"""The check and timing of one dense product against cuBLAS, which is called through PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

import gemmsmith as gs
from gemmsmith.bench import triton_peer
from gemmsmith.bench.accuracy import Accuracy, bounds, check_product
from gemmsmith.bench.dtypes import DTYPES, result_of
from gemmsmith.bench.kinds import KINDS, Kind
from gemmsmith.bench.operands import peer_of, peer_settings, random_scales, random_tensor, scaled
from gemmsmith.bench.races import race
from gemmsmith.bench.rivals import Entrant, Pair, failed, pick
from gemmsmith.bench.rows import Rival, Row, failure
from gemmsmith.bench.shapes import Shape
from gemmsmith.timing.timer import Call, Timed

DEVICE = "cuda"
MOST_INPUT_SETS = 4096
LONGEST_REFUSAL = 60  # characters
MOST_COMPILES = 16  # how many compiles run at once
FEW_INPUT_SETS = 16  # more sets than this are generated in one tensor
ALLOCATOR_BYTES = 512  # PyTorch starts each tensor at a multiple of this


def oriented(shape: Shape, a: Any, b: Any) -> Pair:
    """Return A and B, given the arrays as they are stored."""
    return a.mT if shape.trans_a else a, b.mT if shape.trans_b else b


def random_operands(shape: Shape, dtype: str) -> Pair:
    return oriented(shape, *(random_tensor(stored, dtype, DEVICE) for stored in shape.stored))


def random_sets(shape: Shape, dtype: str, count: int) -> list[Pair]:
    if count <= FEW_INPUT_SETS:
        return [random_operands(shape, dtype) for _ in range(count)]

    def stack(stored: tuple[int, ...]) -> Any:
        size, step = math.prod(stored), ALLOCATOR_BYTES // DTYPES[dtype].itemsize
        return random_tensor((count, size + -size % step), dtype, DEVICE)[:, :size].unflatten(1, stored)

    a, b = oriented(shape, *map(stack, shape.stored))
    return list(zip(a.unbind(), b.unbind(), strict=True))


def input_sets(shape: Shape, dtype: str, l2_bytes: int) -> int:
    """Return how many input sets exceed twice the L2 together, so that each call reads from DRAM."""
    set_bytes = shape.input_elements * DTYPES[dtype].itemsize
    return min(MOST_INPUT_SETS, max(2, 2 * l2_bytes // set_bytes + 1))


def measure(
    shape: Shape,
    dtype: str,
    mode: str,
    l2_bytes: int,
    kind_name: str = "",
    *,
    triton: bool = False,
    candidates: Sequence[gs.Params] = (),
) -> Row:
    """Check and time one shape. A product that is wrong or raises gives a row with a `problem` and no times.

    `candidates` are the tuner's, with the planner's choice first.
    """
    kind, count = KINDS.get(kind_name, Kind(dtype)), input_sets(shape, dtype, l2_bytes)
    row = Row(shape=shape, dtype=dtype, mode=mode, kind=kind_name, peer=kind.peer, input_sets=count)
    slack, most = bounds(
        dtype, shape.k, kind.keywords.get("precision"), fp16_sums="acc_dtype" in kind.keywords
    )

    def check(pair: tuple[Any, Any], result: Any, scales: dict[str, Any]) -> Accuracy:
        return check_tensors(*scaled(*pair, scales), result, result_of(dtype), slack)

    def fault_of(pair: Pair, result: Any) -> str | None:
        return check(pair, result, {}).fault(most)

    entrants = {"triton": triton_peer.entrants(shape)} if triton else {}
    if len(candidates) > 1:
        entrants["tuned"] = [Entrant(asdict(x), partial(gs.matmul, params=x)) for x in candidates[1:]]

    try:
        sets = random_sets(shape, dtype, count)
        scales = random_scales(shape, dtype, DEVICE, by_blocks=kind.block_scaled)
        a, b = sets[0]
        keywords = kind.keywords | scales
        explanation = gs.explain(a, b, **keywords)
        if candidates and explanation.params not in (None, candidates[0]):  # it is a saved winner
            keywords["params"] = candidates[0]
            explanation = gs.explain(a, b, **keywords)
        params = asdict(explanation.params) if explanation.params else {}
        row = replace(row, kernel=explanation.kernel, params=params)

        peer_scales = random_scales(shape, dtype, DEVICE)
        calls: dict[str, Callable[..., Any]] = {
            "ours": partial(gs.matmul, **keywords),
            "peer": peer_of(dtype, peer_scales),
        }
        accuracy = check(sets[0], calls["ours"](*sets[0]), scales)
        if fault := accuracy.fault(most):
            return replace(row, problem=f"wrong result: {fault}")
        with peer_settings(kind):
            if kind_name:
                try:
                    theirs = calls["peer"](*sets[0])
                # The peer lacks this size, or this type on this GPU.
                except (RuntimeError, ValueError) as refusal:
                    del calls["peer"]
                    row = replace(row, peer=f"none: {' '.join(str(refusal).split())[:LONGEST_REFUSAL]}")
                else:
                    row = replace(row, peer_relative_error=check(sets[0], theirs, peer_scales).relative_error)
            contenders = {name: [partial(call, a, b) for a, b in sets] for name, call in calls.items()}
            picked = {name: pick(some, sets, l2_bytes) for name, some in entrants.items()}
            times, rivals = _race_with(contenders, picked, mode)
        ours, peer = times["ours"], times.get("peer")
        if fault := check(sets[ours.last_set], ours.last_result, scales).fault(most):
            return replace(row, problem=f"wrong result in the timed graph: {fault}")
    except Exception as error:  # one shape that fails or runs out of memory mustn't end the run
        return replace(row, problem=failure(error))
    for name in rivals.keys() & times.keys():
        rivals[name] = _checked_rival(rivals[name], times[name], sets, fault_of)
    row = replace(row, triton=rivals.get("triton"), tuned=rivals.get("tuned"))
    return replace(row, relative_error=accuracy.relative_error, us=ours.us, peer_us=peer.us if peer else None)


def _race_with(
    contenders: Mapping[str, Sequence[Call]],
    picked: Mapping[str, tuple[Rival, list[Call]]],
    mode: str,
) -> tuple[dict[str, Timed], dict[str, Rival]]:
    """Race the contenders and the rivals. If that fails, race again without the rivals."""
    rivals = {name: rival for name, (rival, _) in picked.items()}
    if further := {name: calls for name, (_, calls) in picked.items() if calls}:
        try:
            return race({**contenders, **further}, mode, device=DEVICE), rivals
        except Exception as error:
            rivals |= {name: replace(rivals[name], problem=failed(error)) for name in further}
    return race(contenders, mode, device=DEVICE), rivals


def _checked_rival(
    rival: Rival, timed: Timed, sets: Sequence[Pair], fault_of: Callable[[Pair, Any], str | None]
) -> Rival:
    """Give the rival its time if its last timed result was right, and otherwise a problem."""
    try:
        if fault := fault_of(sets[timed.last_set], timed.last_result):
            return replace(rival, problem=f"wrong result in the timed graph: {fault}")
        return replace(rival, us=timed.us)
    except Exception as error:
        return replace(rival, problem=failed(error))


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
