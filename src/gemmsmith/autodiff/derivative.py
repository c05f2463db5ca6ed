"""Analyze how to differentiate a call. The analysis doesn't depend on sizes, so it is done once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gemmsmith.arrays import is_complex
from gemmsmith.core.arithmetic import rank
from gemmsmith.core.call import Operand, Spec, formats_of, leaves
from gemmsmith.core.dtypes import types_of_any
from gemmsmith.core.formats import BlockScales
from gemmsmith.core.gathers import is_gathered
from gemmsmith.core.operators import Operator
from gemmsmith.core.semirings import SELECTIONS, RecordedSemiring, has_indices
from gemmsmith.core.term_sums import TermSum, arrays_of, is_term_sum
from gemmsmith.expression import Expression, Reverse, keeps_range, reverse, with_acc_as_array
from gemmsmith.expression.form import parse
from gemmsmith.formats.blocks import SampledColumns, SampledRows
from gemmsmith.formats.structures import LoweredFormat
from gemmsmith.lang import BF16, F16, F32, F64, I32, DType
from gemmsmith.lowering.indices import also_returning_indices
from gemmsmith.lowering.terms import rewired

# The rules of these operations hold for complex values too.
_ANALYTIC = {
    "add", "subtract", "multiply", "divide", "negative", "positive", "square", "reciprocal", "sqrt", "exp",
    "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "equal", "where",
}  # fmt: skip


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"gemmsmith can't differentiate {what}.")


def is_inexact(dtype: DType) -> bool:
    return rank(dtype) >= rank(F32) or is_complex(dtype)


@lru_cache(maxsize=1024)
def _slopes_read_wanted(expression: Expression, accs: tuple[bool, ...], arrays: tuple[bool, ...]) -> bool:
    """Return whether the function's derivative reads anything that depends on an input whose flag is true."""
    backward = reverse(expression, accs, arrays)
    parsed = parse(backward.forward.text)
    dependent = {f"acc{i}" for i, x in enumerate(accs) if x}
    dependent |= {f"array{i}" for i, x in enumerate(arrays) if x}
    for step in parsed.steps:
        if dependent.intersection(step.operands):
            dependent.add(step.target)
    values = *parsed.results[expression.outputs :], *(f"array{i}" for i in range(len(arrays)))
    return any(x in dependent for place, x in enumerate(values) if place in backward.reads)


def _check_operator(spec: Spec) -> None:
    kind = spec.operator and spec.operator.kind
    if not isinstance(kind, RecordedSemiring | TermSum):
        raise refusal("a product with an operator that isn't a semiring")
    if isinstance(kind, RecordedSemiring) and kind.add_name not in ("add", "logaddexp", *SELECTIONS):
        raise refusal("a semiring whose add isn't `+`, `logaddexp`, `maximum` or `minimum`")
    if spec.options.subscripts is not None:
        raise refusal("an einsum with a semiring. `gs.matmul` has its gradients")


class Derivative:
    """The derivative of a call with respect to the arrays whose flag in `wanted` is true.

    The call's operands are matrices or stacks of them, never vectors, unless it is an einsum.
    """

    def __init__(self, spec: Spec, dtypes: tuple[Any, ...], wanted: tuple[bool, ...]) -> None:
        self.spec, self.wanted, self.is_einsum = spec, wanted, spec.options.subscripts is not None
        self._check(dtypes)
        self.types = types_of_any(spec, dtypes)
        reached = [self.reaches(place) for place in range(len(spec.operands))]
        self.accs = (any(reached),) if self.is_einsum else tuple([reached[0] or x for x in reached[1:]])
        if has_indices(spec.operator):
            self.accs = tuple([x for is_reached in self.accs for x in (is_reached, False)])
        self.epilogue = self.of_epilogue(None)
        # `saving_spec` is the same call, but it also returns the values that the derivative reads.
        self.saved = self.epilogue.saved
        self.saving_spec = self._saving_spec(dtypes) if self.saved else spec
        if any(reached) and getattr(spec.operator and spec.operator.kind, "add_name", "add") != "add":
            self.saved += len(spec.bs)
            self.saving_spec = self._for_semiring(self.saving_spec)

    def wants(self, matrix: Any) -> bool:
        """Return whether a matrix of the spec needs a gradient."""
        return self.wanted[int(next(leaves(matrix)))]

    def reaches(self, place: int) -> bool:
        """Return whether that operand or an array of its transform needs a gradient."""
        transform, spec = self.spec.transforms[place > 0], self.spec
        matrices = spec.operands[place], *(transform.arrays if transform else ())
        return spec.options.reads_operands and any(map(self.wants, matrices))

    def of_epilogue(self, given: tuple[bool, ...] | None) -> Reverse:
        """Return the epilogue's backward rule. `given` marks the results with a cotangent, or is None for
        all.
        """
        expression, arrays, _ = self.spec.epilogue
        return reverse(expression, self.accs, tuple(map(self.wants, arrays)), given)

    def read_slots(self) -> list[int]:
        """Return the slots of the arrays whose values the backward pass reads."""
        spec, count = self.spec, len(self.spec.operands)
        if spec.operator:
            return list(range(len(self.wanted)))
        read = [
            x for i, x in enumerate(spec.epilogue.arrays) if self.epilogue.saved + i in self.epilogue.reads
        ]
        read += [x for transform in spec.transforms if transform for x in transform.arrays]
        read += [x.layout.arrays[0] for x in spec.epilogue.arrays if is_gathered(x)]
        for place, x in enumerate(spec.operands):
            others = range(count) if self.is_einsum or not place else (0,)
            if spec.transforms[place > 0] or any(self.reaches(i) for i in others if i != place):
                read.append(x)
            elif type(x) is Operand:
                read += [array for part in x.parts for array in part.arrays]
        return sorted({slot for x in read for slot in leaves(x)})

    def is_linear(self) -> bool:
        """Return whether the gradients can be computed without the values of the wanted arrays."""
        spec = self.spec
        of_a, *of_bs = map(self.reaches, range(len(spec.operands)))
        if spec.operator and is_term_sum(spec.operator):
            return not _slopes_read_wanted(
                spec.operator.kind.expression, (), tuple(map(self.wants, arrays_of(spec)))
            )
        if spec.operator and (of_a or any(of_bs)):
            return False
        if of_a + (sum(of_bs) if self.is_einsum else any(of_bs)) > 1:
            return False
        for place, x in enumerate(spec.operands):
            if transform := spec.transforms[place > 0]:
                expression = with_acc_as_array(transform.expression, len(transform.arrays))
                if _slopes_read_wanted(expression, (), tuple(map(self.wants, (*transform.arrays, x)))):
                    return False
        expression, arrays, _ = spec.epilogue
        return not _slopes_read_wanted(expression, self.accs, tuple(map(self.wants, arrays)))

    def product_dtype(self, numbers: Sequence[Any], result_dtypes: Sequence[DType]) -> DType:
        """Return the type of the accumulators' cotangents, in which the backward products are made.

        In float16 a cotangent could overflow or vanish where no gradient does. It is then kept in float32.
        """
        dtype, spec = self.types.multiplied[0], self.spec
        if dtype != F16 or not spec.options.reads_operands:
            return dtype if is_inexact(dtype) and dtype.itemsize > 1 else BF16
        expression, arrays, slots = spec.epilogue
        stays_in_range = (
            all(x == F16 for x in result_dtypes)
            and not any(x and self.reaches(place) for place, x in enumerate(spec.transforms))
            and keeps_range(expression, [numbers[i] for i in slots], list(map(self.wants, arrays)))
        )
        return F16 if stays_in_range else F32

    def _saving_spec(self, dtypes: tuple[Any, ...]) -> Spec:
        spec, types, count = self.spec, self.types, self.epilogue.saved
        saving = spec._replace(epilogue=spec.epilogue._replace(expression=self.epilogue.forward))
        usual = types_of_any(saving.with_options(out_dtype=(*types.results, *[None] * count)), dtypes)
        saved = usual.results[-count:]
        is_narrow = types.sum_dtype.kind == "f" and types.multiplied[0].itemsize < 4
        has_wide_result = any(x.kind == "f" and x.itemsize >= 4 for x in types.results)
        # A finite result may come from a sum that doesn't fit in float16.
        if types.multiplied[0] == F16 or (is_narrow and has_wide_result and not spec.options.autocast):
            saved = (F32,) * count
        elif not is_inexact(types.sum_dtype):
            saved = tuple([F32 if x == F64 else x for x in saved])
        return saving.with_options(out_dtype=(*types.results, *saved))

    def _for_semiring(self, spec: Spec) -> Spec:
        """Also return each product's indices, or for `logaddexp` its values."""
        assert spec.operator
        count, expression = len(spec.bs), spec.epilogue.expression
        dtypes = spec.options.out_dtype if self.epilogue.saved else self.types.results
        if spec.operator.kind.add_name in SELECTIONS:
            return also_returning_indices(spec).with_options(out_dtype=(*dtypes, *[I32] * count))
        # Where every term is -inf, each must get the weight 0 and not NaN.
        values = [("where", ("equal", f"acc{i}", "#-inf"), "#inf", f"acc{i}") for i in range(count)]
        expression = rewired(expression, results=(*range(expression.outputs), *values))
        spec = spec._replace(epilogue=spec.epilogue._replace(expression=expression))
        return spec.with_options(out_dtype=(*dtypes, *[self.types.sum_dtype] * count))

    def _check(self, dtypes: tuple[Any, ...]) -> None:
        spec = self.spec
        if spec.outs:
            raise refusal("a product with `out=`")
        if spec.tile_epilogue:
            raise refusal("a product with a tile epilogue")
        forms = [form for x in spec.matrices for form in formats_of(x)]
        for form in forms:
            if isinstance(form, LoweredFormat):
                raise refusal(f"a product with a {form.name}")
        if spec.transform_b and any(form.takes_transform for form in forms):
            raise refusal("a grouped product with transform_b")
        reaches_operands = any(map(self.reaches, range(len(spec.operands))))
        if spec.operator and (reaches_operands or isinstance(spec.operator.kind, Operator)):
            _check_operator(spec)
        for x in spec.matrices:
            is_wanted = any(self.wanted[slot] for slot in leaves(x))
            if any(type(form) is BlockScales for form in formats_of(x)) and (is_wanted or reaches_operands):
                raise refusal("a product with scales by blocks")
            is_sampled = any(type(form) in (SampledRows, SampledColumns) for form in formats_of(x))
            has_layout = type(x) is Operand and x.layout and not is_gathered(x)
            if is_wanted and type(x) is Operand and (has_layout or x.encoding or is_sampled):
                raise refusal(
                    "with respect to a Codebook or a Layout's data, or the gradient of sparse blocks"
                )
        functions = [x.expression for x in spec.functions]
        if (
            any(map(is_complex, dtypes))
            or any(x.has_complex_values for x in functions)
            or is_complex(spec.options.out_dtype)
        ):
            if (
                forms
                or len(functions) > 1
                or not all(is_complex(dtypes[next(leaves(x))]) for x in spec.operands)
            ):
                raise refusal("a complex product that has a real operand, a transform or a Layout")
            if others := {x.operation for x in parse(functions[0].text).steps} - _ANALYTIC:
                raise refusal(f"`{min(others)}` in a complex product's epilogue")


derivative_of = lru_cache(maxsize=4096)(Derivative)
