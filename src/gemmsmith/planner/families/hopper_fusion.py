"""What a Hopper kernel fuses: one operand can pass through registers, and two can lie side by side as B."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from gemmsmith.backends.device import Device
from gemmsmith.core.arithmetic import is_fp8
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.kernels import round_up
from gemmsmith.kernels.batches import fits_tma
from gemmsmith.kernels.operands.lookup import can_decode, places_of
from gemmsmith.kernels.sm90.transformed_operand import can_apply
from gemmsmith.lang import BF16, F16, F32
from gemmsmith.planner.costs import copies
from gemmsmith.planner.families.gathering import as_if_strided, gathers
from gemmsmith.planner.launches import NO_FUSION, Fusion
from gemmsmith.planner.products import REMEMBERED, Product, bytes_at, product_of
from gemmsmith.planner.search import Prices, prices_of

_THIN = 64


class _Way(NamedTuple):
    """One way to run a product: what it fuses, the operands that it copies, and its passes."""

    fusion: Fusion
    copied_a: list[Matrix]
    copied_b: list[tuple[int, bool]]  # the bytes of each, and whether it is a codebook
    passes: list[Prices]

    def microseconds(self, m: int, device: Device) -> float:
        copied = [(bytes_at([x], m), x.storage is not None) for x in self.copied_a] + self.copied_b
        try:
            return copies.passes_us(copied, [x.time_us(m) for x in self.passes], device)
        except ValueError:  # `max_sms` rules it out at this M
            return math.inf


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    """Return the quickest that the pins allow. Gathering A's rows combines with whatever else is fused."""
    # TMA rounds float32, and threads wouldn't. Weights with K in an order of their own need a copy of A.
    if gathers(problem, pins) and problem.a.dtype != F32 and not places_of(problem.b):
        return fusion(as_if_strided(problem), device, pins)._replace(a=True)
    is_fp8_tuple = is_fp8(problem.a.dtype) and problem.has_several_bs and not problem.reads_through
    if problem.is_plain or not (problem.a.dtype in (F16, BF16) or is_fp8_tuple):
        return NO_FUSION
    wanted = _is_thin_codebook(problem, 0), _is_thin_codebook(problem, 1)
    if problem.batch_invariant and any(map(places_of, (problem.a, *problem.bs))):
        # A copy would have K in another order.
        wanted = (False, True) if any(map(places_of, problem.bs)) else (True, False)
    by_rank: dict[tuple[bool, bool], list[_Way]] = {}
    for way in _ways(product_of(problem), device, pins):
        if not problem.max_sms or way.microseconds(problem.m, device) < math.inf:
            is_unwanted, is_packed = any(wanted) and way.fusion[:2] != wanted, not any(way.fusion[:2])
            by_rank.setdefault((is_unwanted, pins.pack is False and is_packed), []).append(way)
    if len(ways := by_rank[min(by_rank)] if by_rank else []) > 1:  # pricing is slow for new pins
        return min(ways, key=lambda x: x.microseconds(problem.m, device)).fusion
    return ways[0].fusion if ways else NO_FUSION


@lru_cache(maxsize=REMEMBERED)
def _ways(product: Product, device: Device, pins: Params) -> list[_Way]:
    problem = product.problem
    fusions = [
        Fusion(a=side == 0, b=side == 1) for side in range(2) if not pins.pack and _can_fuse(problem, side)
    ]
    fusions.append(NO_FUSION)
    if problem.has_several_bs and len(set(map(_layout_of, problem.bs[-2:]))) == 1:
        fusions += [x._replace(b_count=2) for x in fusions if not x.b]
    ways = []
    for x in fusions:
        with contextlib.suppress(ValueError):  # the pins rule it out
            ways.append(_way_of(x, problem, device, pins))
    return ways


def would_copy_codebook(problem: Problem) -> bool:
    return any(_is_thin_codebook(problem, side) and not _can_fuse(problem, side) for side in range(2))


def _is_thin_codebook(problem: Problem, side: int) -> bool:
    """Return whether that operand is the larger, is coded, and meets too few rows to be copied."""
    own, others = (problem.n, problem.m) if side else (problem.m, problem.n)
    is_thin = others <= _THIN and own + side > others
    return is_thin and any(x.storage for x in (problem.bs if side else [problem.a]))


def _can_fuse(problem: Problem, side: int) -> bool:
    operands, transform = (
        [x.transposed() for x in problem.bs] if side else [problem.a],
        problem.transforms[side],
    )
    if side and problem.result.tile:  # it would have to be swapped
        return False
    if transform is None:
        return all(can_decode(x) or (can_decode(x.transposed()) and not places_of(x)) for x in operands)
    return can_apply(transform.transposed() if side else transform) and not any(x.indexing for x in operands)


def _is_readable(x: Matrix) -> bool:
    return fits_tma(x) or fits_tma(x.transposed())


def _layout_of(x: Matrix) -> object:
    """Operands for which this is equal run the same way, in place or copied."""
    return (x.is_column_major, fits_tma(x.transposed())) if _is_readable(x) else x.strides[-2:]


def _way_of(way: Fusion, problem: Problem, device: Device, pins: Params) -> _Way:
    of_a, of_b = problem.transforms

    def as_read(x: Matrix, transform: Result | None, is_fused: bool) -> Matrix:
        if (x.storage and is_fused) or (_is_readable(x) and (is_fused or not transform)):
            return x
        pitch = round_up(max(x.rows, x.cols), 64)
        strides = (*(0 for _ in x.shape[:-2]), *((1, pitch) if x.is_column_major else (pitch, 1)))
        return Matrix(x.slot, x.dtype, x.shape, strides)

    a = as_read(problem.a, of_a, way.a)
    bs = [as_read(x, of_b, way.b) for x in problem.bs]
    bare = replace(problem, transforms=(of_a if way.a else None, of_b if way.b else None))
    sums = Result.of_sums([replace(problem.result.out, dtype=problem.result.acc_dtype)])
    passes = [bare.with_matrices(a, [x], sums) for x in bs[: -way.b_count]]
    passes.append(bare.with_matrices(a, bs[-way.b_count :]))
    copied_b = [x for x, read in zip(problem.bs, bs, strict=True) if read is not x]
    return _Way(
        way,
        [] if a is problem.a else [problem.a],
        [(x.distinct_bytes, x.storage is not None) for x in copied_b],
        [prices_of(x, device, pins) for x in passes],
    )
