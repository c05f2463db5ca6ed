"""scale_a and scale_b. If any varies along K, all go to the main loop, and otherwise to the epilogue."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from gemmsmith.arrays import numpy_dtype
from gemmsmith.autodiff.passes import COPY
from gemmsmith.core.arithmetic import is_fp8
from gemmsmith.core.call import Call, Operand, Part, as_operand, leaves, transposed
from gemmsmith.core.formats import BlockScales
from gemmsmith.core.gathers import is_gathered
from gemmsmith.core.problem import SCALE_BLOCK, rows_per_scale
from gemmsmith.expression import Recording
from gemmsmith.expression.functions import per_group
from gemmsmith.expression.symbols import symbolic_kind
from gemmsmith.expression.traced import apply
from gemmsmith.formats.gathers import gathered
from gemmsmith.formats.groups import Groups
from gemmsmith.frontends.routing import dispatch
from gemmsmith.kernels import ceil_div
from gemmsmith.lang import BF16, F16, F32


class _Scale(NamedTuple):
    """One operand's scale, as the caller gave it."""

    value: Any
    in_main_loop: bool = False
    is_column: bool = False  # true for a vector with a value for each row of A
    is_per_group: bool = False  # true if its first axis counts the experts

    def in_epilogue(self) -> Any:
        if self.is_per_group:
            return per_group(self.value)
        return transposed(self.value) if self.is_column else self.value

    def moved_to_main_loop(self, like: Any) -> _Scale:
        """Return the scale as a float32 matrix or stack on the device of `like`, if its library can make one.

        If it stayed in the epilogue, the accumulators could overflow or underflow before it was applied.
        """
        x = self.value
        if x is None or self.in_main_loop:
            return self
        is_number = _is_number(x)
        if is_number or numpy_dtype(x.dtype) != F32:
            if not (hasattr(like, "__pow__") and all(like.shape)):
                return self
            if not is_number and numpy_dtype(x.dtype) not in (F16, BF16):
                return self
            one = like[(0,) * (len(like.shape) - 2)][:1, :1] ** 0
            x = one * (float(x) if isinstance(x, Real) else x) if is_number else (one * x).reshape(x.shape)
        if len(x.shape) < 2 + self.is_per_group:
            if not hasattr(x, "__getitem__"):
                return self
            if self.is_per_group:
                x = x[:, None] if len(x.shape) == 2 else x[:, None, None]
            else:
                x = x[:, None] if self.is_column else x[(None,) * (2 - len(x.shape))]
        return _Scale(x, in_main_loop=True)


def _strided(scale: Any) -> Any:
    """Return scales as a strided array. Gathered ones are few, so a product with K = 0 copies them."""
    if not is_gathered(operand := as_operand(scale)):
        return scale
    data, index = leaves(operand)
    epilogue = Recording(COPY, (gathered(data, index),), ())
    copy = dispatch(Call(gathered(data[:, :0], index), (data[:0],), epilogue))
    return copy.T if operand.transposed else copy


def _is_number(x: Any) -> bool:
    return isinstance(x, Real) or bool(symbolic_kind(x))


def _shape_of(name: str, scale: Any) -> tuple[int, ...]:
    if not (scale is None or _is_number(scale) or hasattr(scale, "shape")):
        raise TypeError(f"{name} must be a number or an array, not {type(scale).__name__}")
    return tuple(getattr(scale, "shape", ()))


def _check_vector(name: str, shape: tuple[int, ...], size: int) -> None:
    if len(shape) == 1 and shape[0] not in (1, size):
        raise ValueError(f"{name} has {shape[0]} values. As a vector it needs 1 or {size}.")


def _scale_of_a(scale: Any, a: Any) -> _Scale:
    shape, m = _shape_of("scale_a", scale), a.shape[-2]
    _check_vector("scale_a", shape, m)
    by_blocks = len(shape) > 1 and (shape[-1] != 1 or shape[-2] not in (1, m))
    return _Scale(scale, bool(by_blocks), is_column=len(shape) == 1)


def _scale_of_b(scale: Any, b: Any) -> _Scale:
    shape, (k, n) = _shape_of("scale_b", scale), b.shape[-2:]
    if type(b) is Operand and b.structure and type(b.structure.kind) is Groups:
        return _scale_of_experts(scale, shape, b.structure.arrays[0].shape[0], n)
    _check_vector("scale_b", shape, n)
    if len(shape) < 2 or (shape[-2] == 1 and shape[-1] in (1, n)):
        return _Scale(scale)
    along_k, along_n = shape[-2:]
    if along_k != ceil_div(k, SCALE_BLOCK) or not rows_per_scale(along_n, n):
        raise ValueError(  # it names axes and not a shape, since `linear` has transposed its caller's scales
            f"scale_b has {along_n} values along N and {along_k} along K. With a scale for each "
            f"{SCALE_BLOCK} of K, it needs {n} or {ceil_div(n, SCALE_BLOCK)} along N and "
            f"{ceil_div(k, SCALE_BLOCK)} along K; with one for all of K, {n} and 1. "
            "It lies as its operand does: [k, n], or [n, k] in `linear`."
        )
    return _Scale(scale, in_main_loop=True)


def _scale_of_experts(scale: Any, shape: tuple[int, ...], groups: int, n: int) -> _Scale:
    if shape not in ((), (groups,), (groups, 1), (groups, n)) and (len(shape) != 3 or shape[0] != groups):
        raise ValueError(
            f"scale_b has shape {shape}. For {groups} experts with {n} columns it is a number, ({groups},), "
            f"({groups}, {n}), or a stack of {groups} matrices of scales, which lie as the experts do."
        )
    return _Scale(scale, in_main_loop=len(shape) == 3, is_per_group=len(shape) > 0)


def with_scales(
    a: Any, bs: tuple[Any, ...], scale_a: Any, scale_b: Any, epilogue: Callable[..., Any] | None
) -> tuple[Any, tuple[Any, ...], Callable[..., Any]]:
    """Return the operands with the main loop's scales, and an epilogue that first applies the others."""
    operands = a, *bs
    if not all(hasattr(x, "dtype") and is_fp8(numpy_dtype(x.dtype)) and len(x.shape) > 1 for x in operands):
        raise TypeError("scale_a and scale_b are for fp8 matrices. Scale another product in an epilogue.")
    of_bs = scale_b if type(scale_b) is tuple else (scale_b,) * len(bs)
    if len(of_bs) != len(bs):
        raise ValueError(f"scale_b has {len(of_bs)} items for {len(bs)} right operands. Give one for each.")
    scales = [_scale_of_a(_strided(scale_a), a), *map(_scale_of_b, map(_strided, of_bs), bs)]
    if blocks := [x.value for x in scales if x.in_main_loop]:
        scales = [x.moved_to_main_loop(like=as_operand(blocks[0]).data) for x in scales]

    def times_scales(acc: Any, of_b: _Scale) -> Any:
        factors = [x.in_epilogue() for x in (scales[0], of_b) if x.value is not None and not x.in_main_loop]
        return apply("scaled" if len(factors) == 2 else "multiply.scale", acc, *factors) if factors else acc

    def scaled(*values: Any) -> Any:
        sums = list(map(times_scales, values, scales[1:]))
        return sums[0] if epilogue is None else epilogue(*sums, *values[len(sums) :])

    encoded = [_encoded(x, y.value) if y.in_main_loop else x for x, y in zip(operands, scales, strict=True)]
    return encoded[0], tuple(encoded[1:]), scaled


def _encoded(x: Any, scales: Any) -> Operand:
    operand = as_operand(x)
    if operand.encoding:
        raise TypeError(
            f"scales by blocks are for real arrays, and this product has a gs.{operand.encoding.kind.name}"
        )
    if as_operand(scales).layout:
        raise TypeError("scales by blocks must be an array or `gs.gather` of one, not a gs.Layout")
    return operand._replace(
        encoding=Part(BlockScales(), (transposed(scales) if operand.transposed else scales,))
    )
