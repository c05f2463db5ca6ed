"""The branches of a call whose i-th result depends only on its i-th right operand, as q, k and v do.

Each branch is a product of its own, with one right operand and one result. So the right operands may have
different widths.
"""

from __future__ import annotations

from functools import lru_cache

from gemmsmith.core.call import Call, Spec
from gemmsmith.core.dtypes import asked_dtypes
from gemmsmith.expression import Expression, Recording
from gemmsmith.expression.outputs import accumulators_behind, only_output
from gemmsmith.expression.reductions import reduces


def has_different_widths(call: Call) -> bool:
    """Return whether the call can run only as its branches. If it has none, refuse it."""
    if len(call.bs) < 2 or call.options.subscripts is not None:
        return False
    first, *others = [tuple(x.shape) for x in call.bs]
    if (other := next((x for x in others if x != first), None)) is not None and (obstacle := _obstacle(call)):
        raise ValueError(
            f"right operands of different shapes, such as {first} and {other}, must each give one result of "
            f"their own. Here {obstacle}."
        )
    return other is not None


def has_branches(call: Call) -> bool:
    return len(call.bs) > 1 and call.options.subscripts is None and not _obstacle(call)


def branches_of(call: Call) -> list[Call]:
    """Return the branches of a call or of a spec. Their leaves are its own, and each has all its numbers."""
    (expression, arrays, numbers), dtypes = call.epilogue, asked_dtypes(call)
    return [
        call._replace(
            bs=(b,),
            epilogue=Recording(own, tuple([arrays[place] for place in places]), numbers),
            options=call.options._replace(out_dtype=dtype),
            outs=call.outs[i : i + 1],
        )
        for i, (b, dtype, (own, places)) in enumerate(zip(call.bs, dtypes, _outputs(expression), strict=True))
    ]


def flat_branches(spec: Spec) -> list[tuple[Spec, list[int], list[int]]]:
    """Return each branch as a spec of its own, with the places of its arrays and numbers among the call's."""
    return [x.flatten() for x in branches_of(spec)]


def _obstacle(call: Call) -> str | None:
    if call.tile_epilogue:
        return "a tile epilogue takes only one result. Make a call for each"
    if reduces(call.epilogue.expression):
        return "the epilogue has a reduction. Make a call for each"
    if call.operator and len(call.operator.kind.zeros) > 1:
        return "the operator has several accumulators. Make a call for each"
    return _mixing(call.epilogue.expression, len(call.bs))


@lru_cache(maxsize=1024)
def _mixing(expression: Expression, count: int) -> str | None:
    remedy = "Combine the results after the call"
    if expression.outputs != count:
        return f"the epilogue mixes them: it turns {count} accumulators into {expression.outputs}. {remedy}"
    for i in range(count):
        if others := [x for x in accumulators_behind(expression, i) if x != i]:
            return f"the epilogue mixes them: its output {i} reads accumulator {others[0]}. {remedy}"
    return None


@lru_cache(maxsize=1024)
def _outputs(expression: Expression) -> list[tuple[Expression, list[int]]]:
    return [only_output(expression, i) for i in range(expression.outputs)]
