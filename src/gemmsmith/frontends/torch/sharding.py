"""Products of DTensors. Each rank multiplies its own shards, without DTensor's cached sharding rules."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from gemmsmith.arrays import numpy_dtype
from gemmsmith.autodiff.batching import as_array
from gemmsmith.autodiff.operations import Framework
from gemmsmith.core.arithmetic import is_fp8, rank
from gemmsmith.core.call import Call, formats_of, leaves
from gemmsmith.core.dtypes import asked_dtypes
from gemmsmith.core.formats import BlockScales
from gemmsmith.core.reductions import output_shapes, reductions_of, unreduced
from gemmsmith.core.shapes import checked_shape
from gemmsmith.expression import Recording
from gemmsmith.expression.reductions import Reduction, reduces, split
from gemmsmith.expression.shards import is_linear, shifted
from gemmsmith.frontends.torch.shards import Axes, Division, K, axes_of, sharded_axis
from gemmsmith.lang import F32, F64
from gemmsmith.lowering.terms import returning, rewired


class _Product:
    """The axes of a call's operands, and of its result."""

    def __init__(self, call: Call) -> None:
        a, b, is_reducing = call.a, call.bs[0], reduces(call.epilogue.expression)
        shape = checked_shape(unreduced(call) if is_reducing else call)
        self.call, self.sizes = call, dict(enumerate(shape)) | {K: a.shape[-1]}
        self.of_result = tuple(range(len(shape)))
        batch = self.of_result[: len(shape) - (a.ndim > 1) - (b.ndim > 1)]
        self.row, self.column = len(batch) if a.ndim > 1 else None, len(shape) - 1 if b.ndim > 1 else None
        self.of_a = axes_of(a, (*batch, self.row, K))
        self.of_b = axes_of(b, (*batch, K, self.column) if b.ndim > 1 else (K,))
        self.of_arrays: list[Axes] = [axes_of(x, self.of_result) for x in call.epilogue.arrays]
        self.reductions: dict[int, Reduction] = {}  # by the output's place. Axes count from the start.
        if is_reducing:
            self._find_reductions()

    def _find_reductions(self) -> None:
        """An array that meets a reduced value has the axes of that value."""
        call, parts = self.call, split(self.call.epilogue.expression)
        output_shapes(call, checked=True)
        reductions, seen = reductions_of(call), set(parts.values.arrays)
        for place, read, arithmetic in parts.reduced:
            x = reductions[read[0]]
            self.reductions[place] = x = x._replace(axis=x.axis % len(self.of_result))
            for i in arithmetic.arrays if arithmetic else ():
                axes = axes_of(
                    call.epilogue.arrays[i], [y for y in self.of_result if x.keepdims or y != x.axis]
                )
                if i in seen and axes != self.of_arrays[i]:
                    raise ValueError(
                        "an epilogue of DTensors can't read one array along two axes. Copy it for one."
                    )
                self.of_arrays[i] = axes
                seen.add(i)

    def cut(self, mesh_dim: int) -> int | None:
        """Return the axis that this mesh dimension shards, or None.

        The largest sharded operand keeps its placement. If no operand is sharded, the other arrays decide.
        """
        call = self.call
        operands = [*((x, self.of_b) for x in call.bs), (call.a, self.of_a)]
        others = [(x, axes_of(x, self.of_result)) for x in (() if self.reductions else call.outs)]
        others += zip(call.epilogue.arrays, self.of_arrays, strict=True)
        # Only + adds up parts of K, and a reduction would have to store them. A rank reduces whole lines.
        whole = [K] * bool(call.operator or self.reductions) + [x.axis for x in self.reductions.values()]
        for x, axes in (*sorted(operands, key=lambda pair: -pair[0].numel()), *others):
            axis = sharded_axis(x, axes, mesh_dim)
            if axis is not None and axis not in whole:
                return axis
        return None

    def operands(self, call: Call, change: Callable[[Any, Axes], Any]) -> Call:
        """Return `call` with `change` applied to a, the right operands and their transforms' arrays."""

        def changed(function: Recording | None, given: Recording | None, owner: Axes) -> Recording | None:
            if not (function and given):
                return None
            pairs = zip(function.arrays, given.arrays, strict=True)
            return function._replace(arrays=tuple([change(x, axes_of(whole, owner)) for x, whole in pairs]))

        of_a, of_b = map(changed, call.transforms, self.call.transforms, (self.of_a, self.of_b))
        bs = tuple([change(x, self.of_b) for x in call.bs])
        return call._replace(a=change(call.a, self.of_a), bs=bs, transform_a=of_a, transform_b=of_b)

    def local(self, division: Division) -> Call:
        """Return the call on this rank's operands. Its epilogue is still the caller's."""
        local = self.operands(self.call, division.part_of)
        of_a, of_b = local.transforms
        of_a = of_a and _counting_from(of_a, division, self.row, K)
        return local._replace(
            transform_a=of_a, transform_b=of_b and _counting_from(of_b, division, K, self.column)
        )

    def epilogue(self, division: Division) -> Recording:
        given = self.call.epilogue
        arrays = tuple(map(division.part_of, given.arrays, self.of_arrays))
        return _counting_from(given._replace(arrays=arrays), division, self.row, self.column)

    def emptied(self, local: Call, axes: Collection[int]) -> Call:
        """Return the call with size 0 along those axes.

        Its results keep the types that the caller expects.
        """
        return self.operands(
            local, lambda x, own: x.detach()[tuple(slice(0 if i in axes else None) for i in own)]
        )


def _counting_from(function: Recording, division: Division, row: int | None, column: int | None) -> Recording:
    expression, arrays, numbers = function
    if not expression.uses_position:
        return function
    return Recording(shifted(expression), arrays, (*numbers, division.start(row), division.start(column)))


def _mesh_of(call: Call) -> Any:
    remedy = "Call it on each rank's `to_local()`."
    if call.options.subscripts is not None:
        raise TypeError("einsum takes no DTensor. Use `gs.matmul`, or call it on each `to_local()`.")
    forms = [form for x in call.matrices for form in formats_of(x)]
    if call.tile_epilogue or BlockScales() in forms:
        what = "tile_epilogue" if call.tile_epilogue else "scales by blocks"
        raise TypeError(f"a product of DTensors takes no {what}. {remedy}")
    if forms:
        raise TypeError(f"a DTensor goes with dense PyTorch tensors, not with a {forms[0].name}. {remedy}")
    sharded = [x for matrix in call.matrices for x in leaves(matrix) if isinstance(x, DTensor)]
    mesh = sharded[0].device_mesh
    for x in sharded:
        if x.device_mesh != mesh:
            raise ValueError(f"the DTensors must be on one mesh, and these are on {mesh} and {x.device_mesh}")
        if any(placement.is_partial() for placement in x.placements):
            if any(x is out for out in call.outs):
                raise ValueError("out can't be Partial. Give a sharded or replicated one, or leave it out.")
            if call.options.batch_invariant:
                raise ValueError(
                    "batch_invariant=True takes no Partial DTensor, since an all-reduce's order varies"
                )
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank isn't in {mesh}, so it has no part of the product")
    return mesh


def _may_stay_partial(call: Call) -> bool:
    dtypes = [call.a.dtype, *(x for x in asked_dtypes(call) if x is not None)]
    are_floats = all(rank(numpy_dtype(x)) >= rank(F32) for x in dtypes) and call.options.acc_dtype is None
    saturates = any(is_fp8(numpy_dtype(x)) for x in dtypes[1:])  # a part may overflow where the sum doesn't
    is_free = not (call.outs or call.options.batch_invariant or saturates)
    return are_floats and is_free and is_linear(call.epilogue.expression)


def _after_adding_up(
    multiply: Callable[[Call], Any], product: _Product, division: Division, local: Call
) -> Call:
    """Add up the ranks' unrounded accumulators, and return a call with K = 0 that applies the epilogue."""
    count, options = len(local.bs), local.options
    each = Recording(returning(tuple([f"acc{i}" for i in range(count)])), (), ())
    bare = local._replace(epilogue=each, outs=()).with_options(out_dtype=None)
    dtype = multiply(product.emptied(bare, product.sizes).with_options(params=None))[0].dtype
    if dtype.is_floating_point or dtype.is_complex:
        is_wide = options.acc_dtype is not None and numpy_dtype(options.acc_dtype) in (F64, "complex128")
        dtype = torch.promote_types(dtype, torch.float64 if is_wide else torch.float32)
    parts = multiply(bare.with_options(out_dtype=dtype))
    sums = [division.total(x, in_order=options.batch_invariant) for x in parts]
    expression, arrays, numbers = product.epilogue(division.summed)
    expression = rewired(expression, tuple([f"array{len(arrays) + i}" for i in range(count)]))
    epilogue = Recording(expression, (*arrays, *sums), numbers)
    return product.emptied(local, [K])._replace(epilogue=epilogue).with_options(params=None)


def run(framework: Framework, call: Call) -> Any:
    mesh, outs = _mesh_of(call), call.outs
    if outs and torch.is_autocast_enabled(mesh.device_type):  # autocast leaves a call with `out` alone
        with torch.autocast(mesh.device_type, enabled=False):
            return run(framework, call)

    def multiply(local: Call) -> Any:
        return framework.run(*local.flatten())

    call = call.with_matrices(as_array, a=True, b=True, result=True)
    product = _Product(call)
    division = Division(mesh, tuple(map(product.cut, range(mesh.ndim))), product.sizes)
    stays_partial = K in division.cuts and _may_stay_partial(call)
    local = product.local(division)
    if K in division.cuts and not stays_partial:
        local, division = _after_adding_up(multiply, product, division, local), division.summed
    else:
        local = local._replace(epilogue=product.epilogue(division))
    returns_tuple = call.epilogue.expression.returns_tuple
    has_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in call.matrices)
    if (
        outs
        and not (has_gradients or product.reductions)
        and all(getattr(x, "placements", None) == division.placements for x in outs)
    ):
        parts = tuple([x.to_local() for x in outs])
        multiply(local._replace(outs=parts))
        torch.autograd.graph.increment_version(outs)
        return None
    if outs:
        local = local._replace(outs=()).with_options(out_dtype=tuple([x.dtype for x in outs]))
    found = multiply(local)
    own = {i: division.reduced(x.axis, keepdims=x.keepdims) for i, x in product.reductions.items()}
    results = tuple(
        [own.get(i, division).joined(x) for i, x in enumerate(found if returns_tuple else (found,))]
    )
    for out, x in zip(outs, results, strict=False):
        out.copy_(x.redistribute(placements=out.placements) if isinstance(out, DTensor) else x.full_tensor())
    return None if outs else results if returns_tuple else results[0]
