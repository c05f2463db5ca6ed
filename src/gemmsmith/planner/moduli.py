"""The launches of `precision="split"` for float64, which multiplies residues on the tensor cores for bytes.

0. Steps 1 to 3 run on a few rows and columns. If those fail the check, so would the whole, which is skipped.
1. A pass finds each row's and each column's sum of squares, which give their scales.
2. A pass converts each operand to planes of residues, and a plane of magnitudes.
3. The product of the magnitudes shows whether every element will keep its bound. A flag says if one won't.
4. Unless the flag is set, one batched product multiplies the planes, and a pass puts the results together.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from gemmsmith.backends.device import Device
from gemmsmith.backends.interface import Region
from gemmsmith.core import moduli
from gemmsmith.core.moduli import MODULI
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem, Reducing, Result
from gemmsmith.expression import Expression
from gemmsmith.kernels import round_up
from gemmsmith.kernels.copies import residues
from gemmsmith.kernels.epilogue import reconstruction
from gemmsmith.kernels.epilogue.reconstruction import Residues
from gemmsmith.kernels.epilogue.tile_reduction import ROWS
from gemmsmith.lang import F64, I32, U8, U64, DType
from gemmsmith.planner import reductions
from gemmsmith.planner.choice import NO_PINS, Choice
from gemmsmith.planner.costs import copies
from gemmsmith.planner.families import families_for
from gemmsmith.planner.launches import Launches

_RESULT_OPERATIONS, _OPERAND_OPERATIONS = 80, 12  # in float64, for each element
_SAMPLED_ROWS = 32  # of each operand, if both have at least the square of this
_MARGIN = 1.1  # by which the residues must seem to win, since the cost models err

_FALLS_SHORT = Expression(f"t0 = less acc0 #{moduli.LEAST_MAGNITUDE_SUM}; return t0")
_EITHER = Expression(f"t0 = less acc0 #{moduli.LEAST_MAGNITUDE_SUM}; t1 = logical_or t0 array0; return t1")
_SQUARES, _ANY = Reducing("squares", ROWS, F64, F64), Reducing("max", ROWS, I32, U8)


class _Converted(NamedTuple):
    """An operand whose last axis is K. Each matrix has all the product's batch axes."""

    squares: Matrix
    planes: Matrix
    magnitudes: Matrix


def obstacle(problem: Problem) -> str | None:
    if not 0 < problem.k <= moduli.MOST_K:
        return f"unless K is from 1 to {moduli.MOST_K:,}"
    return "with a reduction or a tile epilogue" if problem.result.reductions or problem.result.tile else None


def is_faster(problem: Problem, device: Device, time_of: Callable[[Problem], float]) -> bool:
    plain_us = time_of(problem) * device.rates.tiled.f64_slowdown
    # The passes do float64 arithmetic too, which is their limit on a card with little of it.
    share = _RESULT_OPERATIONS / problem.k + _OPERAND_OPERATIONS * (1 / problem.m + 1 / problem.n)
    return bool(
        _MARGIN * add(Launches(problem), problem, device, NO_PINS)[1].time_us < (1 - share) * plain_us
    )


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> tuple[Region, Choice]:
    """Return a flag that is 1 if these launches wrote nothing, and else 0, and the main product's choice."""
    table = _unpadded(launches, (len(MODULI),), U64)
    flag, sides = launches.scratch_flag(), [problem.a, *(x.transposed() for x in problem.bs)]
    sample_fails = _add_sample(launches, problem, sides, table, flag, device)
    with launches.only_if(sample_fails, 0) if sample_fails else nullcontext():
        a, *bs = [_converted(launches, x, table, "b" if i else "a") for i, x in enumerate(sides)]
        check_us = _add_check(launches, problem, a, bs, problem.result.out, [flag], device)
    out, accumulators = problem.result.out, []
    shape = (len(MODULI), *out.shape)
    with launches.only_if(flag, 0):
        for b in bs:
            planes = launches.scratch_like(Matrix(0, U8, shape, (1, *out.strides)))
            each_modulus = table.viewed(shape, (1, *[0] * len(out.shape)))
            result = Result(planes, residues.REMAINDER, (each_modulus,), acc_dtype=I32)
            choice = _add_bytes(launches, problem, a.planes, b.planes, result, device, pins)
            launches.purposes[-1] = f"the product modulo each of {len(MODULI)} numbers"
            of_columns = b.squares.transposed().viewed(out.shape)
            accumulators.append(Residues(planes, a.squares.viewed(out.shape), of_columns))
        launches.add(reconstruction.launch(problem.result, accumulators), "the sums, and the epilogue")
    # The operands are read twice, and their planes written once. The result's planes are read again.
    operands = sum(x.distinct_bytes for x in (problem.a, *problem.bs))
    moved = (
        2 * operands + out.distinct_bytes + (operands + out.distinct_bytes) // F64.itemsize * moduli.PLANES
    )
    passes_us = copies.moving_us(moved, device) + len(launches.launches) * copies.copy_us(0, device)
    return flag, choice._replace(time_us=choice.time_us * len(bs) + check_us + passes_us)


def _unpadded(launches: Launches, shape: tuple[int, ...], dtype: DType) -> Matrix:
    """Return new scratch memory of that shape, with no padding."""
    strides = [1]
    for size in shape[::-1]:
        strides.insert(0, strides[0] * size)
    return Matrix(launches.scratch_vector(strides[0], dtype).slot, dtype, shape, tuple(strides[1:]))


def _converted(launches: Launches, x: Matrix, table: Matrix, name: str) -> _Converted:
    source = x.distinct_matrices()
    squares = _unpadded(launches, (*source.shape[:-1], 1), F64)
    reductions.add_passes(launches, _SQUARES, [source], squares.viewed(source.shape), are_states=False)
    padded = (*source.shape[:-1], round_up(source.cols, residues.RUN))  # whole runs are stored
    planes = launches.scratch_rows(Matrix(0, U8, (len(MODULI), *padded), (1, *source.strides)))
    magnitudes = launches.scratch_rows(Matrix(0, U8, padded, source.strides))
    launch = residues.launch(source, squares, planes, magnitudes, table.region)
    launches.add(launch, f"scale {name}, and convert it to residues")
    return _Converted(
        squares.viewed(x.shape), planes.viewed((len(MODULI), *x.shape)), magnitudes.viewed(x.shape)
    )


def _add_bytes(
    launches: Launches,
    problem: Problem,
    a: Matrix,
    b: Matrix,
    result: Result,
    device: Device,
    pins: Params = NO_PINS,
) -> Choice:
    """Add the product of two matrices of bytes, whose last axes are K."""
    product = Problem(a, (b.transposed(),), result, problem.value_count, I32, max_sms=problem.max_sms)
    return families_for(product, device, pins)[0].add(launches, product, device, pins)


def _add_sample(
    launches: Launches, problem: Problem, sides: list[Matrix], table: Matrix, flag: Region, device: Device
) -> Region | None:
    """Check some evenly spaced rows and columns. Write the outcome to `flag`, and to a new one."""
    if min(problem.m, problem.n) < _SAMPLED_ROWS**2:
        return None
    start, own, samples = len(launches.purposes), launches.scratch_flag(), []
    for i, x in enumerate(sides):
        *batch, down, along = x.strides
        strides = *batch, down * ((x.rows - 1) // (_SAMPLED_ROWS - 1)), along
        rows = x.viewed((*x.shape[:-2], _SAMPLED_ROWS, x.cols), strides)
        samples.append(_converted(launches, rows, table, "b" if i else "a"))
    shape = *problem.a.shape[:-2], _SAMPLED_ROWS, _SAMPLED_ROWS
    _add_check(
        launches, problem, samples[0], samples[1:], problem.result.out.viewed(shape), [own, flag], device
    )
    launches.purposes[start:] = [f"{x}, for a sample" for x in launches.purposes[start:]]
    return own


def _add_check(
    launches: Launches,
    problem: Problem,
    a: _Converted,
    bs: list[_Converted],
    out: Matrix,
    flags: list[Region],
    device: Device,
) -> float:
    """Set the flags to 1 if an element fails, and else to 0. Return the time of the products."""
    # The right operands are checked one at a time, and each one's failures include the earlier ones'.
    time_us, failures = 0.0, list[Matrix]()
    for b in bs:
        earlier, failures = failures, [launches.scratch_rows(Matrix(0, U8, out.shape, out.strides))]
        result = Result(failures[0], _EITHER if earlier else _FALLS_SHORT, tuple(earlier), acc_dtype=I32)
        time_us += _add_bytes(launches, problem, a.magnitudes, b.magnitudes, result, device).time_us
        launches.purposes[-1] = "a lower bound on |A| @ |B|, to compare with the error"
    by_row = _unpadded(launches, (*out.shape[:-1], 1), U8)
    reductions.add_passes(launches, _ANY, failures, by_row.viewed(out.shape), are_states=False)
    rows = by_row.viewed((1, 1, out.batches * out.rows), (0, 0, 1))
    for flag in flags:
        target = Matrix(flag.slot, I32, rows.shape, (0, 0, 0))
        reductions.add_passes(launches, _ANY, [rows], target, are_states=False)
    return time_us
