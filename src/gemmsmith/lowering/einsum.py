"""Rewrite an einsum as a chain of contractions of two tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.arrays import COMPLEX32
from gemmsmith.core import subscripts
from gemmsmith.core.arithmetic import is_fp8
from gemmsmith.core.call import PLAIN, Call, Options
from gemmsmith.core.checks import check_outs
from gemmsmith.core.shapes import checked_shape
from gemmsmith.core.view import View
from gemmsmith.expression import Recording, composed, record
from gemmsmith.kernels.epilogue.elementwise import COPY
from gemmsmith.lang import BF16, E4M3, E5M2, F16, F32, I8, I32, I64, U8, DType
from gemmsmith.lowering.contraction import contract, tensor_of
from gemmsmith.lowering.einsum_order import Step, steps_for
from gemmsmith.lowering.passes import elementwise
from gemmsmith.lowering.program import Program, constant

# The type of the products before the last, where it isn't the operands' own.
_BETWEEN = {F16: F32, E4M3: BF16, E5M2: BF16, I8: I32, U8: I32}

# The product of one array and of two, element by element. Adding the zero accumulator widens x as a sum
# would.
_ELEMENTWISE = record(lambda acc, x: acc + x, extra=1), record(lambda acc, x, y: (acc + x) * y, extra=2)
_PLUS_NUMBER = record(lambda acc: acc + 1).expression


def multiply(program: Program, call: Call) -> tuple[Any, ...]:
    checked_shape(call)
    check_outs(call)
    (terms, output), operands = subscripts.of_call(call), list(call.operands)
    is_plain = not (call.operator or any(call.transforms))
    *earlier, last = steps_for(terms, output, tuple([x.shape for x in operands]), is_plain)
    call = call.with_options(subscripts=None)
    if earlier:
        call = call._replace(options=_add_earlier(program, earlier, last, operands, call.options))
    return _add_step(program, last, operands, call)


def _add_earlier(
    program: Program, steps: Sequence[Step], last: Step, operands: list[View], options: Options
) -> Options:
    """Append each step's result to `operands`, convert those of the last step, and return its options."""
    dtype, *others = dtypes = [x.dtype for x in operands]
    if any(x != dtype for x in others):
        raise TypeError(f"the operands are {', '.join(map(str, dtypes))}. Convert them to one dtype.")
    between, count = _BETWEEN.get(dtype, dtype), len(operands)
    first = later = Options(between, acc_dtype=options.acc_dtype, precision=options.precision)
    if dtype == F16:
        if options.acc_dtype is not None or options.precision:
            name = "precision" if options.acc_dtype is None else "acc_dtype"
            raise TypeError(f"{name}= is for a float16 einsum of one product. Call it for each pair.")
        later = first._replace(precision="tf32")  # tf32 has float16's digits and float32's range
        out_dtype = F16 if options.out_dtype is None else options.out_dtype
        options = options._replace(precision="tf32", out_dtype=out_dtype)
    for step in (*steps, last):
        is_first = step.a < count and (step.b or 0) < count
        for place in () if is_first or between == dtype else (step.a, step.b):
            if place is not None and place < count:
                x, copy = operands[place], program.new(operands[place].shape, between)
                program.lower(elementwise(program, Recording(COPY, (x,), ()), (copy,), dtype))
                operands[place] = copy
        if step is not last:
            operands += _add_step(
                program, step, operands, Call(None, (), PLAIN, first if is_first else later)
            )
    return options


def _add_step(program: Program, step: Step, operands: Sequence[View], call: Call) -> tuple[Any, ...]:
    """Add one contraction, and return its results. `call` gives everything but its operands."""
    given = [operands[place] for place in (step.a, step.b) if place is not None]
    a, options = given[0], call.options
    has_keywords = options.acc_dtype is not None or options.precision or call.operator or any(call.transforms)
    if not (step.sums or has_keywords or options.params):
        sizes = subscripts.extents(step.terms[: len(given)], [x.shape for x in given])
        shape = tuple([sizes[i] for i in step.output])
        aligned = [
            x.strided(shape, list(map(tensor_of(term, x).step, step.output)))
            for term, x in zip(step.terms, given, strict=False)
        ]
        is_bare = call.epilogue == PLAIN and not call.outs and options.out_dtype is None
        if is_bare and step.b is None and not a.conjugated:  # a transpose or a diagonal
            program.copy(aligned[0], result := program.new(shape, a.dtype))
            return (result,)
        if not is_fp8(a.dtype):
            return program.lower(_without_sum(program, call, aligned))
    b = _one(program, a.dtype) if step.b is None else given[1]
    return contract(program, call._replace(a=a, bs=(b,)), step.terms, step.output)


def _without_sum(program: Program, call: Call, arrays: Sequence[View]) -> Call:
    """Return a product with no K, whose epilogue multiplies one or two arrays element by element."""
    expression, own, numbers = call.epilogue
    expression = composed(expression, _ELEMENTWISE[len(arrays) - 1].expression, len(arrays))
    shape = arrays[0].shape
    a, b = (
        program.unread((*shape[:-1], 0), arrays[0].dtype),
        program.unread((0, *shape[-1:]), arrays[-1].dtype),
    )
    return call._replace(a=a, bs=(b,), epilogue=Recording(expression, (*arrays, *own), numbers))


def _one(program: Program, dtype: DType) -> View:
    """Return the number one, with no axes.

    It is written as integers, since a kernel can't store a complex type.
    """
    value = np.array([1, 0], F16) if dtype == COMPLEX32 else np.ones(1, dtype)
    words = np.frombuffer(value.tobytes().ljust(I64.itemsize, b"\0"), I64).tolist()
    memory = program.new((len(words),), I64)
    for place, word in enumerate(words):
        function = Recording(_PLUS_NUMBER, (), (constant(word),))
        program.multiply(elementwise(program, function, (memory.strided((), (), place),), I64))
    return memory.strided((), (), dtype=dtype)
