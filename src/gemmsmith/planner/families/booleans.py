"""A boolean product on the tensor cores. It is true where the product of the operands' bytes isn't zero."""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.backends.device import Device
from gemmsmith.core.operators import PLUS_TIMES
from gemmsmith.core.params import Params
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.core.semirings import SemiringOperator
from gemmsmith.expression import IDENTITY, Expression
from gemmsmith.kernels.epilogue import elementwise
from gemmsmith.lang import BOOL, F32, I32, U8
from gemmsmith.planner import reductions
from gemmsmith.planner.choice import NO_PINS, Choice
from gemmsmith.planner.families import hopper, mma, portable
from gemmsmith.planner.launches import NO_FUSION, Fusion, Launches

KERNELS: tuple[str, ...] = ()

_IS_NONZERO = Expression("t0 = not_equal acc0 #0; return t0")
_MOST_RAW_K = 2**32 // 255**2  # A longer sum of bytes could wrap to zero.


def refusal(problem: Problem, device: Device) -> str | None:
    if not (type(problem.operator) is SemiringOperator and problem.operator.is_boolean):
        return "takes only the boolean semiring"
    return mma.architecture_refusal(device)


def fusion(problem: Problem, device: Device, pins: Params) -> Fusion:
    return NO_FUSION if pins == NO_PINS else portable.fusion(problem, device, pins)


def add(launches: Launches, problem: Problem, device: Device, pins: Params) -> Choice:
    if pins != NO_PINS:
        return portable.add(launches, problem, device, pins)
    result = problem.result
    if result.reductions:
        return reductions.add_unfused(launches, problem, lambda x: add(launches, x, device, pins))
    is_bare = result.expression == IDENTITY and not (result.stored or result.tile or result.out.indexing)
    is_direct = is_bare and result.out.dtype.kind in "biu" and result.out.dtype.itemsize == 1
    out = result.out if is_direct else reductions.scratch_for_values(launches, problem, BOOL)
    a, b = (_as_bytes(launches, x, problem.k, name) for x, name in ((problem.a, "a"), (problem.b, "b")))
    counts = Result(replace(out, dtype=U8), _IS_NONZERO, acc_dtype=I32)
    counting = replace(problem.with_matrices(a, [b], counts), sum_dtype=I32, operator=PLUS_TIMES)
    choice: Choice = (mma if hopper.refusal(counting, device) else hopper).add(
        launches, counting, device, pins
    )
    if not is_direct:
        last = result.with_matrices(result.outs, result.operands, (*result.stored, out))
        launches.add(elementwise.launch(last, zeros=0), "the epilogue")
    return choice


def _as_bytes(launches: Launches, x: Matrix, k: int, name: str) -> Matrix:
    """Return a matrix of bytes that are zero where `x` is."""
    x = replace(x, dtype=U8) if x.dtype.kind in "biu" and x.dtype.itemsize == 1 else x
    if x.dtype == U8 and k <= _MOST_RAW_K:
        return x
    exact = x.dtype if x.dtype.kind in "iu" or x.dtype.itemsize == 8 else F32
    return launches.transformed(x, Result(replace(x, dtype=U8), _IS_NONZERO, acc_dtype=exact), name)
