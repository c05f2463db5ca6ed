"""Build a Call from a public function's arguments, and run it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from gemmsmith.api.keywords import Function
from gemmsmith.api.namespaces import without_lists
from gemmsmith.api.scaling import with_scales
from gemmsmith.arrays import library_of, numpy_dtype
from gemmsmith.core.call import DEFAULTS, PLAIN, Call, Formatted, Options, Part, leaves
from gemmsmith.core.dtypes import types_for
from gemmsmith.core.fragments import TileEpilogue, TileFunction
from gemmsmith.core.mma_operators import MmaOperator
from gemmsmith.core.operators import PLUS_TIMES, Operator
from gemmsmith.core.params import Params
from gemmsmith.core.semirings import RecordedSemiring, Semiring
from gemmsmith.expression import Recording, line_of_array, record
from gemmsmith.expression.limits import check_right_operands
from gemmsmith.frontends.routing import dispatch
from gemmsmith.lang import F32
from gemmsmith.lowering.entry import is_real_and_dense
from gemmsmith.lowering.indices import with_indices
from gemmsmith.planner.launches import Recipe

# The arrays that `epilogue`, `transform_a` and `transform_b` take as parameters, after their own values.
Parameters: TypeAlias = tuple[Sequence[Any], Sequence[Any], Sequence[Any]]

_NO_PARAMETERS: Parameters = (), (), ()
_new: Any = tuple.__new__  # builds a named tuple in half the time that its constructor takes


def each(*accumulators: Any) -> tuple[Any, ...]:
    """Return every accumulator. This is the default epilogue for a tuple of right operands."""
    return accumulators


def check_function(name: str, given: Any) -> None:
    if given is not None and not callable(given):
        raise TypeError(f"{name} can't be {given!r:.60}. Pass a function, such as `gs.relu` or a lambda.")


def right_operands(b: Any, epilogue: Function | None) -> tuple[tuple[Any, ...], Function | None]:
    """Return the tuple of right operands, and the epilogue that gives the results the form of `b`."""
    if not isinstance(b, tuple):
        return (b,), epilogue
    if not b:
        raise ValueError("the tuple of right operands is empty")
    if isinstance(b[0], int | float | complex | tuple):
        raise TypeError(
            "a tuple holds several right operands. Pass one matrix or vector as an array or a list."
        )
    check_right_operands(len(b))
    return b, each if epilogue is None else epilogue


def call_of(
    a: Any,
    bs: tuple[Any, ...],
    epilogue: Function | Recording | None,
    out: Any,
    out_dtype: Any,
    params: Params | None,
    keywords: Any,
    parameters: Parameters = _NO_PARAMETERS,
    accumulators: int = 0,
) -> Call:
    """Record the user's functions, and return the Call.

    The epilogue takes an accumulator for each of `bs`, unless `accumulators` gives their number.
    """
    if type(a) is list or (bs and type(bs[0]) is list):
        a, *others = without_lists((a, *bs))
        bs = tuple(others)
    options = DEFAULTS
    if out_dtype is not None or params is not None:
        if not isinstance(params, Params | Recipe | None):
            raise TypeError(f"params must be a gs.Params, not {type(params).__name__}")
        options = Options(tuple(out_dtype) if type(out_dtype) is list else out_dtype, params)
    if keywords:
        call = _with_keywords(Call(a, bs, PLAIN, options), epilogue, parameters, accumulators, **keywords)
        call = with_indices(call) if keywords.get("return_indices") else call
    else:
        recording = (
            PLAIN
            if epilogue is None
            else _recorded("epilogue", epilogue, parameters[0], accumulators or len(bs))
        )
        call = _new(Call, (a, bs, recording, options, None, None, None, None, ()))
    if out is not None:
        call = with_out(call, out)
    return _with_tile(call, keywords["tile_epilogue"]) if keywords and keywords.get("tile_epilogue") else call


def with_out(call: Call, out: Any) -> Call:
    is_tuple = isinstance(out, tuple)
    if is_tuple != call.epilogue.expression.returns_tuple:
        raise TypeError("out must be a tuple of arrays if the epilogue returns a tuple, and else one array")
    if is_tuple and not out:
        raise ValueError(f"the epilogue has {call.epilogue.expression.outputs} outputs, and out is for 0")
    return _new(Call, (*call[:-1], tuple(out) if is_tuple else (out,)))  # type: ignore[no-any-return]


def point_at_line(
    error: Exception, call: Call, epilogue: Any, keywords: Any, parameters: Parameters = _NO_PARAMETERS
) -> None:
    """If `error` blames an array that a user's function closes over, raise it with the user's line."""
    slot, arrays = getattr(error, "slot", None), call.flatten()[1]
    if slot is None or not 0 <= slot < len(arrays):
        return
    operator = call.operator and call.operator.kind
    sums = (
        1 if call.options.subscripts is not None else len(call.bs) * len(operator.zeros if operator else (0,))
    )
    functions = epilogue, keywords.get("transform_a"), keywords.get("transform_b")
    for function, own, accumulators in zip(functions, parameters, (sums, 1, 1), strict=True):
        closed_over = record(function, len(own), accumulators).arrays if callable(function) else ()
        for place, x in enumerate(closed_over, start=len(own)):
            if arrays[slot] is next(leaves(x), None) and (
                line := line_of_array(function, place, len(own), accumulators)
            ):
                raise type(error)(f"{error}\nThe array is used at {line}") from None


def run_call(
    call: Call, out: Any, epilogue: Any, keywords: Any, parameters: Parameters = _NO_PARAMETERS
) -> Any:
    """Dispatch the call, and return `out` or the new results. The other arguments only serve errors."""
    try:
        result = dispatch(call)
    except (TypeError, ValueError) as error:
        point_at_line(error, call, epilogue, keywords, parameters)
        raise
    return result if out is None else out


def _recorded(name: str, function: Any, parameters: Sequence[Any], accumulators: int) -> Recording:
    if type(function) is Recording:
        return function
    if not callable(function):
        check_function(name, function)
    recording = record(function, len(parameters), accumulators)
    if not parameters:
        return recording
    return Recording(recording.expression, (*parameters, *recording.arrays), recording.numbers)


def _with_keywords(
    call: Call,
    epilogue: Any,
    parameters: Parameters,
    accumulators: int,
    /,
    *,
    transform_a: Function | None = None,
    transform_b: Function | None = None,
    operator: Semiring | MmaOperator | Operator | None = None,
    return_indices: bool = False,
    tile_epilogue: TileEpilogue | None = None,
    acc_dtype: Any = None,
    precision: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    batch_invariant: bool = False,
    max_sms: int | None = None,
    **unknown: Any,
) -> Call:
    if unknown:
        raise TypeError(f"a product has no keyword {min(unknown)!r}")
    if tile_epilogue is not None and not isinstance(tile_epilogue, TileEpilogue):
        raise TypeError(
            f"tile_epilogue must be a gs.TileEpilogue, not {type(tile_epilogue).__name__}. "
            "Pass a function of each element, such as `gs.relu`, as epilogue."
        )
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant must be True or False, not {batch_invariant!r}")
    if batch_invariant and tile_epilogue:
        raise TypeError(
            "batch_invariant=True takes no tile_epilogue, whose fragments and their order depend on M"
        )
    a, bs, accumulators, has_scales = (
        call.a,
        call.bs,
        accumulators or len(call.bs),
        scale_a is not None or scale_b is not None,
    )
    part = None if operator is None or operator is PLUS_TIMES else _operator_part(operator)
    precisions = (None, "tf32") if isinstance(operator, MmaOperator) else (None,)
    if part and (precision not in precisions or has_scales):
        raise TypeError(
            "precision, scale_a and scale_b are for the plain product, not for an operator. "
            "Only a gs.MmaOperator takes precision='tf32'."
        )
    if part and len(part.kind.zeros) > 1:
        accumulators, epilogue = accumulators * len(part.kind.zeros), each if epilogue is None else epilogue
    if has_scales:
        check_function("epilogue", epilogue)
        a, bs, epilogue = with_scales(a, bs, scale_a, scale_b, epilogue)
    max_sms = None if max_sms is None else checked_sms(max_sms)
    return Call(
        a,
        bs,
        PLAIN if epilogue is None else _recorded("epilogue", epilogue, parameters[0], accumulators),
        Options(*call.options[:2], acc_dtype, precision, batch_invariant, max_sms),
        None if transform_a is None else _recorded("transform_a", transform_a, parameters[1], 1),
        None if transform_b is None else _recorded("transform_b", transform_b, parameters[2], 1),
        part,
    )


def _operator_part(operator: Any) -> Part:
    if not isinstance(operator, Semiring | MmaOperator | Operator):
        raise TypeError(
            "operator must be a gs.Semiring, such as gs.MIN_PLUS, a gs.MmaOperator or a gs.Operator, "
            f"not {operator!r}"
        )
    recorded = operator if isinstance(operator, Operator) else operator.recorded()
    numbers = recorded.numbers
    if numbers and isinstance(recorded, RecordedSemiring):  # a compiler's symbols can't be in a spec
        recorded = replace(recorded, numbers=(0,) * len(numbers))
    return Part(recorded, (), numbers)


def checked_sms(max_sms: Any) -> int:
    if isinstance(max_sms, bool) or not hasattr(type(max_sms), "__index__"):
        raise TypeError(f"max_sms must be a whole number of SMs or None, not {max_sms!r}")
    if (count := int(max_sms)) < 1:
        raise ValueError(f"max_sms must be 1 or more, not {count}. For no limit, pass None.")
    return count


def _with_tile(call: Call, tile: TileEpilogue) -> Call:
    """Add a tile epilogue to the call. It is traced for the type that the elementwise epilogue gives."""
    spec, arrays, _ = call.flatten()
    own = (*tile.reads, *tile.writes)
    for x in (*arrays, *own):
        if isinstance(x, Formatted) or not (hasattr(x, "dtype") and hasattr(x, "shape")):
            library_of(type(x))  # refuses what is no array
    # Lowering refuses a tile epilogue on any other product, so the type doesn't matter there.
    dtype = types_for(spec, arrays).computed[0] if is_real_and_dense(spec, arrays) else F32
    described = tuple([(numpy_dtype(x.dtype), len(x.shape)) for x in own])
    return call._replace(
        tile_epilogue=Part(TileFunction.of(tile.function, described, len(tile.reads), dtype), own)
    )
