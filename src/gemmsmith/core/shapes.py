"""NumPy's rules of shape, applied to a call before anything is written.

These functions read only `shape`, so a call's leaves can be Views or a framework's arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from gemmsmith.core import subscripts
from gemmsmith.core.branches import branches_of, has_different_widths
from gemmsmith.core.call import Call, Operand, formats_of, leaves
from gemmsmith.core.formats import BlockScales
from gemmsmith.core.problem import SCALE_BLOCK, rows_per_scale
from gemmsmith.core.view import transposed_axes

Shape: TypeAlias = tuple[int, ...]
_Error = TypeVar("_Error", bound=Exception)


def blame(error: _Error, slot: int | None) -> _Error:
    """Mark the array that is at fault, so that the public function can name the user's line that uses it."""
    error.slot = slot  # type: ignore[attr-defined]
    return error


def result_shape(call: Call) -> Shape:
    """Return the shape of the results. Symbolic sizes stay symbolic, and are not compared."""
    if call.options.subscripts is not None:
        terms, output = subscripts.of_call(call)
        sizes = subscripts.extents(terms, [x.shape for x in call.operands])
        return tuple([sizes[i] for i in output])
    return _product_shape(tuple(call.a.shape), tuple(call.bs[0].shape))


def checked_shape(call: Call) -> Shape:
    """Return the shape of the results, once every shape in the call has been checked against it."""
    a, b = tuple(call.a.shape), tuple(call.operands[-1].shape)
    if call.options.subscripts is None:
        if has_different_widths(call):  # a real product is checked one branch at a time
            raise ValueError(
                "right operands of different shapes can't be in a complex, dual or diagonal product. "
                "Make a call for each."
            )
        if a and b and a[-1] != (k := b[-2] if len(b) > 1 else b[0]):
            raise ValueError(f"a of shape {a} has K={a[-1]}, and b of shape {b} has K={k}")
    shape = result_shape(call)
    if call.transform_a:
        check_broadcast(call.transform_a.arrays, a, "a transform_a")
    if call.transform_b:
        check_broadcast(call.transform_b.arrays, b, "a transform_b")
    for x in call.matrices:
        if type(x) is Operand and x.layout:
            check_broadcast(x.layout.arrays, x._replace(transposed=False).shape, "a Layout's index")
        if type(x) is Operand and x.encoding and type(x.encoding.kind) is BlockScales:
            _check_scales(x, is_left=x is call.a, is_grouped=_is_grouped(call))
    whose = "a bias, c or epilogue" if call.options.subscripts is None else "an epilogue's"
    check_broadcast(call.epilogue.arrays, shape, whose)
    for out in call.outs:
        if tuple(out.shape) != shape:
            raise ValueError(f"out has shape {tuple(out.shape)}, and the product has shape {shape}")
    return shape


def branch_shapes(call: Call, shape_of: Callable[[Call], Shape] = checked_shape) -> list[Shape]:
    """Return a shape for each result. They differ where the right operands' widths do."""
    if has_different_widths(call):
        return [shape_of(x) for x in branches_of(call)]
    return [shape_of(call)] * call.epilogue.expression.outputs


def check_broadcast(arrays: Sequence[Any], shape: Shape, whose: str) -> None:
    for x in arrays:
        pairs = zip(reversed(x.shape), reversed(shape), strict=False)
        if len(x.shape) > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
            reason = (
                f"{whose} array of shape {tuple(x.shape)} doesn't broadcast to the shape {shape}. "
                "One value for each column is `v`, and one for each row is `v[:, None]`."
            )
            raise blame(ValueError(reason), getattr(next(leaves(x), None), "slot", None))


def _product_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ValueError("a and b need at least one axis each. To scale by a number, use `*`.")
    batch, shorter = (a[:-2], b[:-2]) if len(a) >= len(b) else (b[:-2], a[:-2])
    if shorter:
        pairs = list(zip(batch[-len(shorter) :], shorter, strict=True))
        if any(x != 1 and y != 1 and x != y for x, y in pairs):
            raise ValueError(f"the batch axes of a {a} and b {b} don't broadcast")
        batch = (*batch[: -len(shorter)], *(y if x == 1 else x for x, y in pairs))
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _is_grouped(call: Call) -> bool:
    return any(form.family == "grouped" for form in formats_of(call.bs[0]))


def _check_scales(x: Operand, *, is_left: bool, is_grouped: bool) -> None:
    assert x.encoding
    name, order = ("scale_a", 1) if is_left else ("scale_b", -1)
    shape, (size, k) = (
        tuple(x.encoding.arrays[0].shape),
        (x.shape[-2:][::order] if len(x.shape) > 1 else (1, *x.shape)),
    )
    shape = transposed_axes(shape, 1) if x.transposed else shape
    batch, shape = shape[:-2], shape[-2:]
    own = tuple(x.shape[:-2])
    fits = len(batch) <= len(own) and all(i in (1, j) for i, j in zip(batch[::-1], own[::-1], strict=False))
    if not fits and (is_left or not is_grouped):
        raise ValueError(f"{name} has the batch axes {batch}, which don't broadcast to its operand's, {own}")
    if is_grouped and is_left and shape[0] not in (1, size):
        raise ValueError(
            f"scale_a has {shape[0]} rows for {size} tokens. A group can start at any token, so a grouped "
            "product needs a row of scales for each."
        )
    wanted = [(rows, -(-k // SCALE_BLOCK))[::order] for rows in (size, -(-size // SCALE_BLOCK))]
    rows, along_k = shape[::order]
    by_blocks = along_k == -(-k // SCALE_BLOCK) and rows_per_scale(rows, size)
    if not (by_blocks or (along_k == 1 and rows in (1, size))):
        raise ValueError(
            f"{name} has shape {shape}. With a scale for each {SCALE_BLOCK} of K, it needs "
            f"{wanted[0]} or {wanted[1]}; with one for all of K, {(size, 1)[::order]}."
        )
