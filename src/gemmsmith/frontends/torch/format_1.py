"""Read the operator's description in a program that gemmsmith 0.3 exported.

    Product(request=Request(a=tensor, rights=(tensor,), params=Params(stages=size)))

Each `tensor` and `size` stands for the next of the operator's. The text is parsed and never evaluated.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from gemmsmith.arrays import numpy_dtype
from gemmsmith.core.call import PLAIN, Call, Operand, Options, Part, Spec, as_operand, leaves
from gemmsmith.core.dtypes import asked_dtypes, types_of
from gemmsmith.core.formats import BlockScales, IndexedLayout
from gemmsmith.core.params import Params
from gemmsmith.expression import Expression, Recording, integer_outputs
from gemmsmith.formats.blocks import BlockPattern, Blocks
from gemmsmith.formats.coding import Coding
from gemmsmith.formats.groups import Groups, SpreadGroups
from gemmsmith.lang import F32


def call_of(tensors: Sequence[Any], sizes: Sequence[Any], description: str) -> Call:
    given = {"tensor": iter(tensors), "size": iter(sizes)}

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Name(id=name) if name in given:
                return next(given[name])
            case ast.Constant(value=constant):
                return constant
            case ast.Tuple(elts=items):
                return tuple(map(value, items))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords) if name in _MAKERS:
                return _MAKERS[name](*map(value, args), **{str(x.arg): value(x.value) for x in keywords})
        raise ValueError(
            f"{ast.unparse(node)!r} is no part of a product. Export it again with this gemmsmith."
        )

    call: Call = value(_tree(description))
    spec, arrays, _ = call.flatten()
    return call.with_options(out_dtype=_out_dtype(spec, tuple([x.dtype for x in arrays])))


@lru_cache(maxsize=1024)
def _out_dtype(spec: Spec, dtypes: tuple[Any, ...]) -> Any:
    """Return the `out_dtype` that gives an old program the result types that it expects.

    In gemmsmith 0.3, an integer output had the product's float type.
    """
    expression, arrays, _ = spec.epilogue
    integers = integer_outputs(expression, F32, [numpy_dtype(dtypes[next(leaves(x))]) for x in arrays])
    if not any(integers):
        return spec.options.out_dtype
    bare = spec._replace(bs=spec.bs[:1], epilogue=PLAIN).with_options(out_dtype=None, subscripts=None)
    (usual,) = types_of(bare, dtypes).results
    if usual.kind in "iu":
        return spec.options.out_dtype
    return tuple([usual if y and x is None else x for x, y in zip(asked_dtypes(spec), integers, strict=True)])


@lru_cache(maxsize=1024)
def _tree(description: str) -> ast.expr:
    return ast.parse(description, mode="eval").body


def _concrete(x: Any) -> Any:
    """Turn symbolic sizes into ints, since sizes that choose a kernel can't stay symbolic."""
    if type(x) is tuple:
        return tuple(map(_concrete, x))
    return int(x) if type(x).__name__ == "SymInt" else x


def _with_concrete_fields(kind: Any) -> Callable[..., Any]:
    return lambda **fields: kind(**{name: _concrete(x) for name, x in fields.items()})


def _request(
    a: Any,
    rights: tuple[Any, ...],
    epilogue: Recording = PLAIN,
    out_dtype: Any = None,
    params: Params | None = None,
    options: dict[str, Any] | None = None,
    block_scales: tuple[Any, ...] = (),
    transforms: tuple[Recording | None, Recording | None] = (None, None),
    reads_a_and_b: bool = True,
) -> Call:
    options, scales, operands = dict(options or {}), iter(block_scales), [a, *rights]
    for place, is_scaled in enumerate(options.pop("block_scaled", ())):
        if is_scaled:
            operands[place] = as_operand(operands[place])._replace(
                encoding=Part(BlockScales(), (next(scales),))
            )
    kept = {
        name: x
        for name, x in options.items()
        if name in ("acc_dtype", "precision", "batch_invariant", "max_sms")
    }
    settings = Options(out_dtype, params, reads_operands=reads_a_and_b, **kept)
    return Call(operands[0], tuple(operands[1:]), epilogue, settings, *transforms)


def _layout(data: Any, shape: tuple[int, int], index: Recording) -> Operand:
    return Operand(data, layout=Part(IndexedLayout(_concrete(shape), index.expression), *index[1:]))


def _matrix(sizes: Any, held_dtype: Any, turned: bool, as_a: Any, as_b: Any) -> Operand:
    form, (data, *arrays) = as_a
    if type(form) is Coding:
        return Operand(data, turned, encoding=Part(form, tuple(arrays)))
    if type(form) is Blocks:
        (by_rows, of_rows), (by_columns, of_columns) = (as_b, as_a) if turned else (as_a, as_b)
        form, arrays = BlockPattern(by_rows, by_columns), [*of_rows[1:], *of_columns[1:]]
    return Operand(data, turned, structure=Part(form, tuple(arrays)))


_MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: _with_concrete_fields(kind) for kind in (Blocks, Coding, Groups, Params, SpreadGroups)},
    "Product": lambda request, subscripts=None: request.with_options(subscripts=subscripts),
    "Request": _request,
    "Options": _with_concrete_fields(dict),
    "Recording": Recording,
    "Expression": Expression,
    "Layout": _layout,
    "FormattedMatrix": _matrix,
    "dtype": numpy_dtype,
    "float": float,
}
