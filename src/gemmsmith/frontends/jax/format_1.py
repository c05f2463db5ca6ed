"""Read a product in a function that `jax.export` saved with gemmsmith 0.3."""

from __future__ import annotations

import itertools
import json
from typing import Any

from gemmsmith.core.call import Call, Operand, Options, Part
from gemmsmith.core.formats import BlockScales
from gemmsmith.core.params import Params
from gemmsmith.core.semirings import RecordedSemiring
from gemmsmith.expression import Expression, Recording
from gemmsmith.formats.groups import in_groups, spread


def call_of(text: str) -> Call:
    """Return the saved call, with each array replaced by its index among the job's inputs.

    Those inputs have already been transposed.
    """
    kind, counts, _, functions, out_dtype, params, options, reads = _frozen(json.loads(text))
    places = itertools.count()
    (a,), bs, *function_arrays, others = (tuple(itertools.islice(places, count)) for count in counts)
    operands: list[Any] = [a, *bs]
    if kind == "grouped":
        operands[1:] = [in_groups(b, *others) for b in bs]
    elif kind == "outer":
        operands[0] = spread(a, *others)
    else:
        scaled = [place for place, flag in enumerate(options["block_scaled"]) if flag]
        for place, scales in zip(scaled, others, strict=True):
            operands[place] = Operand(operands[place], encoding=Part(BlockScales(), (scales,)))
    of_a, of_b, epilogue = (
        x and Recording(Expression(x[0]), arrays, x[1])
        for x, arrays in zip(functions, function_arrays, strict=True)
    )
    operator = None
    if options["operator"]:
        add, multiply, zero, numbers = options["operator"]
        operator = Part(RecordedSemiring(Expression(add), Expression(multiply), zero, numbers), (), numbers)
    kept = {name: options[name] for name in ("acc_dtype", "precision", "batch_invariant", "max_sms")}
    settings = Options(out_dtype, None if params is None else Params(**params), reads_operands=reads, **kept)
    return Call(operands[0], tuple(operands[1:]), epilogue, settings, of_a, of_b, operator)


def _frozen(x: Any) -> Any:
    if isinstance(x, dict):
        return complex(*x["complex"]) if "complex" in x else {name: _frozen(y) for name, y in x.items()}
    return tuple(map(_frozen, x)) if isinstance(x, list) else x
