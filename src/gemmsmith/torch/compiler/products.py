"""A product in an ATen graph as a Call, whether it is PyTorch's or already ours."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from gemmsmith.core.branches import has_branches
from gemmsmith.core.call import PLAIN, Call, Options, formats_of, leaves, transposed
from gemmsmith.core.dtypes import types_for
from gemmsmith.expression import Recording, record
from gemmsmith.expression.reductions import reduces
from gemmsmith.lang import F32
from gemmsmith.torch.choice import is_ours_faster
from gemmsmith.torch.compiler.nodes import ATEN_PRODUCTS, aten, call_of, value_of
from gemmsmith.torch.compiler.plans import traced_plans
from gemmsmith.torch.compiler.pointwise import FLOATS
from gemmsmith.torch.fusion_report import described
from gemmsmith.torch.precision import allows_tf32

_MOST_COPIED_BYTES = 2**22


class Product(NamedTuple):
    node: Node
    call: Call  # whose arrays are nodes
    results: dict[int, Node]  # the node of each of the epilogue's outputs that is used

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(value_of(next(iter(self.results.values()))).shape)

    @property
    def is_ours(self) -> bool:
        return self.node.target not in ATEN_PRODUCTS

    @property
    def gives_floats(self) -> bool:
        """Whether its values are floats both before and after they are stored, so that rounding can wait."""
        spec, arrays, _ = self.call.flatten()
        computed = types_for(spec, list(map(value_of, arrays))).computed
        return all(computed[i] == F32 and value_of(x).dtype in FLOATS for i, x in self.results.items())

    @property
    def text(self) -> tuple[str, str, str]:
        """M, N, and K with the type, for a report."""
        *lead, n = self.shape
        a = value_of(next(leaves(self.call.a)))
        k = a.shape[-2 if getattr(self.call.a, "transposed", False) else -1]
        return "x".join(map(str, lead)), str(n), described([k], a.dtype)


def product_at(node: Node) -> Product | None:
    """Return the node's product, or None if it has none or its epilogue can't be extended."""
    if node.target in ATEN_PRODUCTS:
        is_constant = not any(isinstance(x, Node) for x in node.kwargs.values())
        is_batch_known = not free_unbacked_symbols(value_of(node).shape[:-2])  # it is compared with 1
        return Product(node, _call_for_aten(node), {0: node}) if is_constant and is_batch_known else None
    call = call_of(node)
    if call is None or call.operator or has_branches(call) or reduces(call.epilogue.expression):
        return None
    families = {form.family for x in call.operands for form in formats_of(x)}
    options = call.options
    if options.subscripts is not None or not options.reads_operands or families - {None, "sparse"}:
        return None
    results = {x.args[1]: x for x in node.users if x.target is operator.getitem}
    is_plain = 0 < len(results) == len(node.users) and all(value_of(x).ndim for x in results.values())
    return Product(node, call, results) if is_plain else None


def is_taken(product: Product) -> bool:
    """Return whether our kernels will compute it."""
    if product.is_ours:
        return True
    a, b = map(value_of, product.node.args[-2:])
    if not is_ours_faster(a, b):
        return False
    # A split K's scratch memory isn't counted, since cuBLAS keeps a larger workspace for that.
    return (
        a.is_cpu
        or sum(size for x in traced_plans(product.call) for size, _ in x.copies) <= _MOST_COPIED_BYTES
    )


def _call_for_aten(node: Node) -> Call:
    *addends, a, b = node.args
    alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    addends = addends if beta != 0 else []  # PyTorch ignores even its NaNs

    def combine(acc: Any, *given: Any) -> Any:
        return sum((x if beta == 1 else beta * x for x in given), acc if alpha == 1 else alpha * acc)

    expression, _, numbers = record(combine, len(addends))
    epilogue = Recording(expression, tuple(addends), numbers) if addends or alpha != 1 else PLAIN
    is_tf32 = value_of(a).dtype == torch.float32 and allows_tf32(value_of(a))
    return Call(_operand(a), (_operand(b),), epilogue, Options(precision="tf32" if is_tf32 else None))


def _operand(node: Node) -> Any:
    """Take a transposition into the Call, which saves making a view at each run."""
    is_transpose = node.target is aten.permute.default and list(node.args[1]) == [1, 0]
    return transposed(_operand(node.args[0])) if is_transpose else node
