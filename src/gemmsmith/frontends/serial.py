"""A call's spec and numbers as JSON, which is how PyTorch's and XLA's programs store it.

    {"format": 2, "numbers": [],
     "call": {"Call": {"a": 0, "bs": [{"Operand": {"data": 1, "transposed": true}}]}}}

An object names its class and lists the fields that differ from their defaults. Exported programs hold this
text, so renaming one of those classes or fields takes a new format number and a migration.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gemmsmith.arrays import numpy_dtype
from gemmsmith.core.call import Call, Operand, Options, Part, Spec
from gemmsmith.core.formats import BlockScales, IndexedLayout
from gemmsmith.core.gathers import GatheredRows
from gemmsmith.core.mma_operators import RecordedMmaOperator
from gemmsmith.core.params import Params
from gemmsmith.core.semirings import RecordedSemiring
from gemmsmith.core.term_sums import TermSum
from gemmsmith.expression import Expression, Recording
from gemmsmith.formats.blocks import BlockPattern, Blocks, SampledColumns, SampledRows
from gemmsmith.formats.coding import Coding
from gemmsmith.formats.groups import GroupRows, Groups, SpreadGroups
from gemmsmith.formats.quantization import Quantization
from gemmsmith.formats.row_sums import Routing, Selection
from gemmsmith.formats.structures import OnlyDiagonal

FORMAT = 2

_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Call, Operand, Options, Part, Recording, Expression, Params, RecordedSemiring, TermSum),
        *(BlockPattern, Blocks, BlockScales, Coding, GroupRows, Groups, IndexedLayout, SpreadGroups),
        *(Quantization, SampledColumns, SampledRows),
        RecordedMmaOperator,
        *(GatheredRows, OnlyDiagonal, Routing, Selection),
    )
}


def serialized(spec: Spec, numbers: Sequence[Any]) -> str:
    """Return the call as JSON. Each of `numbers` is a number, or a list that a front end put in its place."""
    encoded = json.dumps(numbers, default=_encoded_number) if numbers else "[]"
    return f'{{"format": {FORMAT}, "call": {_serialized_spec(spec)}, "numbers": {encoded}}}'


@lru_cache(maxsize=4096)
def parsed(text: str) -> tuple[Spec, tuple[Any, ...]]:
    """Return the spec and the numbers. The text may come from a saved program, so none of it is evaluated."""
    fields = json.loads(text)
    if fields["format"] != FORMAT:
        raise ValueError(f"this program has the format {fields['format']}, and needs a later gemmsmith")
    return _decoded(fields["call"]), _decoded(fields["numbers"])


@lru_cache(maxsize=4096)
def _serialized_spec(spec: Spec) -> str:
    return json.dumps(_encoded(spec))


def _encoded_number(x: Any) -> Any:
    return {"complex": [x.real, x.imag]} if isinstance(x, complex) else x.item()


def _encoded(x: Any) -> Any:
    if x is None or isinstance(x, int | float | str):
        return x
    if type(x) is tuple:
        return list(map(_encoded, x))
    if _CLASSES.get(name := type(x).__name__) is not type(x):
        return numpy_dtype(x).name
    if isinstance(x, tuple):
        defaults = dict.fromkeys(x._fields, dataclasses.MISSING) | x._field_defaults  # type: ignore[attr-defined]
    else:
        defaults = {field.name: field.default for field in dataclasses.fields(x)}
    fields = {key: getattr(x, key) for key, default in defaults.items() if getattr(x, key) is not default}
    return {name: {key: _encoded(value) for key, value in fields.items()}}


def _decoded(x: Any) -> Any:
    if type(x) is list:
        return tuple(map(_decoded, x))
    if type(x) is not dict:
        return x
    ((name, fields),) = x.items()
    if name == "complex":
        return complex(*fields)
    if name not in _CLASSES:
        raise ValueError(f"{name!r} is no part of a product. Export the program again with this gemmsmith.")
    return _CLASSES[name](**{key: _decoded(value) for key, value in fields.items()})
