"""Rewrite a contraction of two tensors as one batched product of strided views, with copies if needed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gemmsmith.backends.device import H200
from gemmsmith.core import subscripts
from gemmsmith.core.call import Call
from gemmsmith.core.view import View
from gemmsmith.lang import F32
from gemmsmith.lowering.program import Program
from gemmsmith.planner.contraction import Contraction, Tensor
from gemmsmith.planner.costs.contraction import Unit, plain_cores, tensor_cores


def contract(program: Program, call: Call, terms: Sequence[str], output: str) -> tuple[Any, ...]:
    """Add the steps for `call`, whose two operands have these terms, and return its results."""
    all_sizes = subscripts.extents(terms, [x.shape for x in call.operands])
    sizes = {i: size for i, size in all_sizes.items() if size != 1}
    inputs, is_plain = [*call.operands, *call.epilogue.arrays], not (call.operator or any(call.transforms))
    terms = [*terms, *(output[len(output) - len(x.shape) :] for x in call.epilogue.arrays)]
    tensors = list(map(tensor_of, terms, inputs))
    targets = tuple([tensor_of(output, x) for x in call.outs])
    kept = "".join(i for i in output if i in sizes)
    unit = _unit(program, call, is_plain=is_plain)
    contraction = Contraction(
        sizes, kept, tensors[0], tensors[1], tuple(tensors[2:]), targets, unit, is_plain
    )
    way = contraction.ways()[0]

    def staged(x: View, own: Tensor, copy: Tensor) -> tuple[View, View]:
        """Return `x`, and a new buffer with the strides of `copy`, with the same axes."""
        shape, strides = [sizes[i] for i in copy.strides], list(copy.strides.values())
        count = max((size * step for size, step in zip(shape, strides, strict=True)), default=1)
        buffer = program.new((count,), x.dtype).strided(shape, strides)._replace(conjugated=x.conjugated)
        return x.strided(shape, list(map(own.step, copy.strides))), buffer

    def grouped(x: View, tensor: Tensor, axes: Sequence[str], whole: Sequence[str]) -> View:
        """Return `x` with one axis for each group of indices in `axes`.

        An axis with stride 0 gets size 1, unless its group is in `whole`.
        """
        strides = [tensor.step(group[-1:]) for group in axes]
        counts = [math.prod(sizes[i] for i in group) for group in axes]
        triples = zip(axes, counts, strides, strict=True)
        return x.strided([n if step or group in whole else min(n, 1) for group, n, step in triples], strides)

    for place, copy in enumerate(way.copies):
        if copy:
            source, inputs[place] = staged(inputs[place], tensors[place], copy)
            program.copy(source, inputs[place])
            tensors[place] = copy
    left, right = (1, 0) if way.swap else (0, 1)
    rows, cols = (way.n, way.m) if way.swap else (way.m, way.n)
    axes = [*way.batch, rows, cols]
    unshared = [i for i in way.batch if not tensors[0].step(i) and not tensors[1].step(i)]
    a = grouped(inputs[left], tensors[left], [*way.batch, rows, way.k], [*unshared, rows, way.k])
    b = grouped(inputs[right], tensors[right], [*way.batch, way.k, cols], [way.k, cols])
    arrays = tuple([grouped(x, tensor, axes, []) for x, tensor in zip(inputs[2:], tensors[2:], strict=True)])
    product = call._replace(a=a, bs=(b,), epilogue=call.epilogue._replace(arrays=arrays))

    fresh = contraction.dense("".join(axes), 1)
    if not call.outs:
        shape, strides = [all_sizes[i] for i in output], list(map(fresh.step, output))
        return tuple([x.strided(shape, strides) for x in program.lower(product)])
    if way.copies_out:
        pairs = [staged(x, own, fresh) for x, own in zip(call.outs, targets, strict=True)]
        program.lower(product._replace(outs=tuple([grouped(x, fresh, axes, axes) for _, x in pairs])))
        for out, buffer in pairs:
            program.copy(buffer, out)
    else:
        outs = [grouped(x, own, axes, axes) for x, own in zip(call.outs, targets, strict=True)]
        program.lower(product._replace(outs=tuple(outs)))
    return call.outs


def tensor_of(term: str, x: View) -> Tensor:
    strides: dict[str, int] = {}
    for i, size, step in zip(term, x.shape, x.strides, strict=True):
        if size != 1:
            strides[i] = strides.get(i, 0) + step  # a diagonal steps along all its axes at once
    return Tensor(strides, x.dtype.itemsize, x.alignment)


def _unit(program: Program, call: Call, *, is_plain: bool) -> Unit:
    dtype, precision = call.a.dtype, call.options.precision
    device = program.gpu or H200  # any layout serves NumPy
    has_tensor_cores = device.architecture.startswith("sm_")
    if has_tensor_cores and is_plain and (dtype.itemsize <= 2 or (dtype == F32 and precision)):
        unit = tensor_cores(2 if precision == "split" else dtype.itemsize, device)
        return unit if call.bs[0].shape else unit._replace(by_tma=False)  # a sum reads unaligned rows too
    return plain_cores(device)
