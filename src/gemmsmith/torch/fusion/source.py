"""What a method's source says about the order of its calls, and about what could write to a tensor."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

# These methods of tensors write to nothing, and neither do PyTorch's functions of the same names.
_READERS = frozenset(
    """view view_as reshape transpose permute movedim contiguous flatten unflatten squeeze unsqueeze expand
    chunk split unbind repeat repeat_interleave clone detach to type_as float half bfloat16 size dim
    sigmoid tanh gelu softmax clamp""".split()  # noqa: SIM905
)
_CONDITIONAL = ast.If, ast.IfExp, ast.BoolOp, ast.Compare
_HARMLESS = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Starred),
    *(ast.BinOp, ast.UnaryOp, ast.keyword, ast.Expr, ast.Pass),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context),
)


class Step(NamedTuple):
    # A "call" step calls an attribute of `self`, and an "assign" step sets a variable. An "unknown" step
    # could do anything.
    kind: Literal["call", "assign", "return", "unknown"]
    name: str = ""  # of the attribute or the variable
    argument: str | None = None  # a variable, if the call always happens and has no other argument
    lines: range = range(0)  # of a call, in its file


class Method(NamedTuple):
    blocks: list[list[Step]]  # the steps of each block of statements, starting with the method's body
    calls: Counter[str]  # how many places call each attribute of `self`


_UNKNOWN = Step("unknown")


@cache
def read_method(function: Any) -> Method:
    try:
        lines, start = inspect.getsourcelines(function.__code__)
        (definition,) = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), start - 1).body
        owner = definition.args.args[0].arg  # type: ignore[attr-defined]
    except (AttributeError, IndexError, OSError, SyntaxError, TypeError, ValueError):
        return Method([[_UNKNOWN]], Counter())
    nodes = list(ast.walk(definition))
    blocks = [block for x in nodes for y in ("body", "orelse") if type(block := getattr(x, y, None)) is list]
    return Method(
        [[step for x in block for step in _steps(x, owner)] for block in blocks],
        Counter(name for x in nodes if (name := _called_attribute(x, owner))),
    )


def _steps(node: ast.AST, owner: str) -> Iterator[Step]:
    """Yield a node's steps in the order in which Python takes them."""
    children, last = list(ast.iter_child_nodes(node)), None
    match node:
        case ast.Assign(targets, value):
            children = [value, *targets]
        case ast.AnnAssign(target, _, ast.expr() as value):
            children = [value, target]
        case ast.Name(name, ast.Store()):
            last = Step("assign", name)
        case ast.Return():
            last = Step("return")
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) | ast.keyword("out" | None):
            last = _UNKNOWN
        case ast.Call():
            last = _call_step(node, owner)
        case _ if not isinstance(node, _HARMLESS + _CONDITIONAL):
            children, last = [], _UNKNOWN
    for child in children:
        for step in _steps(child, owner):
            yield step._replace(argument=None) if isinstance(node, _CONDITIONAL) else step
    if last:
        yield last


def _call_step(call: ast.Call, owner: str) -> Step | None:
    """Return the step for a call, or None if the call only reads."""
    if name := _called_attribute(call, owner):
        match call:
            case ast.Call(args=[ast.Name(argument)], keywords=[]):
                return Step("call", name, argument, range(call.lineno, (call.end_lineno or 0) + 1))
        return Step("call", name)
    match call.func:
        case ast.Name("len"):
            return None
        case ast.Attribute(receiver, name) if name in _READERS:
            while isinstance(receiver, ast.Attribute):
                receiver = receiver.value
            return _UNKNOWN if isinstance(receiver, ast.Name) and receiver.id == owner else None
    return _UNKNOWN


def _called_attribute(node: ast.AST, owner: str) -> str | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), attribute)) if name == owner:
            return attribute
    return None
