"""Records a user's function from the nodes that it added to Dynamo's graph.

Dynamo mishandles Python objects in arithmetic: it folds `traced == n` to a constant once `n` is symbolic. It
handles tensors exactly, so the function is called on tensors. The nodes that depend on those are then
replayed on traced values, as an eager call would run them. Others, such as `bias * 2`, stay in the graph.

Dynamo doesn't trace this file. It calls the `allow_in_graph` functions to find their nodes' fake values.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch._dynamo import utils
from torch._dynamo.exc import Unsupported
from torch._dynamo.source import NumpyTensorSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Node, map_arg

from gemmsmith.expression import calls, foreign, functions, record
from gemmsmith.expression.traced import active, apply

RECORDED = "gemmsmith_function"  # the key in a node's `meta` for the flattened function
_IS_DIVISOR = "gemmsmith_divisor"

_NUMPY_WRAPPERS = utils.numpy_to_tensor_wrapper, utils.numpy_method_wrapper, utils.numpy_operator_wrapper
_PAIRS = "max", "min"  # these may give values and indices, which Dynamo can unpack if they have an axis
_QUERIES = "__get__", "__repr__", "dim", "numel", "result_type", "size", "storage_offset", "stride"


class _StandIn(FakeTensor):  # type: ignore[misc]
    """A traced value as a fake tensor. Any operation gives another, whatever PyTorch's type rules say."""

    real = imag = property(lambda self: _new_stand_in())

    def reciprocal(self) -> Any:
        # Under a torch function mode, such as a default device, Dynamo inlines PyTorch's own `n / x`.
        if InstructionTranslator.current_tx().output.current_tx.f_code.co_name == "__rdiv__":
            utils.get_current_node().meta[_IS_DIVISOR] = True
        return _new_stand_in()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if utils.get_current_node() is not None and name not in _QUERIES and not name.startswith("is_"):
            return _new_stand_in(is_pair=name in _PAIRS)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


class _Pair(_StandIn):
    """The result of `max` or `min`.

    Dynamo takes `.values` and `.indices` for a sparse tensor's methods, unless they name inner tensors.
    """

    @property
    def values(self) -> Any:
        with self.fake_mode:
            return _new_stand_in()

    indices = values

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["values", "indices"], None

    @staticmethod
    def __tensor_unflatten__(*_: Any) -> Any:
        return _new_stand_in(is_pair=True)


def _any_method(self: _StandIn, *args: Any, **kwargs: Any) -> Any:
    return _new_stand_in()


for _name in {*foreign.METHODS, "__round__"} - {*_PAIRS} - vars(_StandIn).keys():
    setattr(_StandIn, _name, _any_method)


def is_stand_in(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), _StandIn)


def _new_stand_in(*, is_pair: bool = False) -> Any:
    with torch._C._DisableFuncTorch():  # `torch.func.grad` would wrap the fake tensor in one of its own
        fake = torch.empty((2,) * is_pair, dtype=torch.float32, device="cpu")
    fake.__class__ = _Pair if is_pair else _StandIn
    return fake


@contextlib.contextmanager
def errors_as_graph_breaks() -> Iterator[None]:
    """Turn errors into graph breaks.

    The eager call after the break raises the error again, unless only the operator refuses the product.
    """
    try:
        yield
    except (AttributeError, LookupError, NotImplementedError, TypeError, ValueError) as error:
        raise Unsupported(f"gemmsmith can't compile this product: {error}") from error


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def begin_function() -> Any:
    """Mark the place in the graph where a user's function starts."""
    return _new_stand_in()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def stand_in(kind: str, *operands: Any, **options: Any) -> Any:
    """Return a parameter of a user's function, or the result of one of gemmsmith's elementwise functions."""
    if not any(node.target is begin_function for node in reversed(utils.get_current_node().graph.nodes)):
        raise Unsupported("gemmsmith compiles its elementwise functions only inside an epilogue or the like.")
    return _new_stand_in()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def end_function(start: Any, results: Any) -> Any:
    """Record the function that began at `start`, keep it in this node's `meta`, and retire its nodes."""
    end = utils.get_current_node()
    traced = _traced_nodes(end.args[0], end)
    sources: dict[int, Node] = {}  # the node of each fake tensor and symbolic number, by its id
    with errors_as_graph_breaks():
        count = sum(node.target is stand_in and node.args[0] == "parameter" for node in traced)
        expression, arrays, numbers = record(lambda *xs: _replay(traced, end.args[1], xs, sources), 0, count)
        operands = [tuple(sources.get(id(x), x) for x in group) for group in (arrays, numbers)]
    end.meta[RECORDED] = "function", expression.text, *operands
    for node in (end.args[0], *traced, end):
        node.op, node.target, node.args, node.kwargs = "call_function", retired, (), {}
    return _new_stand_in()


def _traced_nodes(start: Node, end: Node) -> list[Node]:
    """Return the nodes between the two that depend on a stand-in."""
    found: dict[Node, None] = {}
    node = start.next
    while node is not end:
        if node.target is stand_in or any(x in found for x in node.all_input_nodes):
            found[node] = None
        node = node.next
    return list(found)


def retired() -> None:
    """Take the place of a recorded node. Dynamo may still refer to that node, so it can't be erased."""


def _replay(nodes: list[Node], results: Any, parameters: tuple[Any, ...], sources: dict[int, Node]) -> Any:
    values: dict[Node, Any] = {}

    def value_of(node: Node) -> Any:
        if node in values:
            return values[node]
        if is_stand_in(node):
            raise TypeError("this traced value belongs to another call of an epilogue or other function")
        fake = node.meta["example_value"]
        sources[id(fake)] = node
        return _numpy_scalar(origin, fake) if _is_numpy(origin := _origin(node)) else fake

    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        if node.target is stand_in:
            values[node] = _our_function(parameters, *args, **kwargs)
        else:
            values[node] = _eager_target(node)(*args, **kwargs)
    return map_arg(results, value_of)


def _our_function(parameters: tuple[Any, ...], kind: str, name: Any, *operands: Any, **options: Any) -> Any:
    if kind == "parameter":
        return parameters[name]
    if kind == "numpy":
        return attrgetter(name)(np)(*operands, **options)
    if kind == "position":
        return getattr(functions, name)()
    return apply(name, *operands) if kind == "operation" else calls.CALLS[name](apply, *operands, **options)


def _eager_target(node: Node) -> Callable[..., Any]:
    """Return what the user called. Dynamo wraps the methods and operators of NumPy's scalars."""
    target = node.target
    if _IS_DIVISOR in node.meta:  # `x.reciprocal() * n` would round twice
        return lambda x: x
    if any(_IS_DIVISOR in x.meta for x in node.all_input_nodes):
        return lambda x, n: n / x
    if node.op == "call_method" or isinstance(target, utils.numpy_method_wrapper):
        name = getattr(target, "method", target)
        return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)
    if isinstance(target, utils.numpy_operator_wrapper):
        return target.op  # type: ignore[no-any-return]
    return getattr if target is utils.numpy_attr_wrapper else target


def _origin(node: Node) -> Node:
    """Return the outer graph's node for an input of a subgraph, such as a checkpoint's."""
    tracer = InstructionTranslator.current_tx().output.current_tracer
    while tracer is not None:
        node = next((outer.node for outer, x in tracer.lifted_freevars.items() if x.node is node), node)
        tracer = tracer.parent
    return node


def _is_numpy(node: Node) -> bool:
    """Return whether a tensor of the graph stands for a NumPy array or scalar."""
    if "grapharg" in node.meta:
        return isinstance(node.meta["grapharg"].source, NumpyTensorSource)
    return isinstance(node.target, _NUMPY_WRAPPERS) or node.target is utils.numpy_attr_wrapper


def _is_numpy_alone(node: Node) -> bool:
    return _is_numpy(node) and all(map(_is_numpy_alone, node.all_input_nodes))


def _numpy_scalar(node: Node, fake: Any) -> Any:
    """Return a NumPy scalar as a number, as in an eager call, though the graph holds it in a tensor."""
    if fake.ndim:
        raise TypeError("a compiled product takes PyTorch's tensors, not NumPy's arrays")
    if torch.compiler.is_exporting() and _is_numpy_alone(node):  # export would save that tensor as zeros
        with unset_fake_temporarily():
            return utils.get_real_value(node, InstructionTranslator.current_tx().output.root_tracer).item()
    assert active.tape is not None
    kind = complex if fake.is_complex() else float if fake.is_floating_point() else int
    return active.tape.deferred_number(bool if fake.dtype == torch.bool else kind, fake)
