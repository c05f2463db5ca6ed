"""A product as a node of autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from gemmsmith.arrays.torch_tensors import native_dtype
from gemmsmith.autodiff.derivative import is_inexact, refusal
from gemmsmith.autodiff.operations import Framework, Tape, getter
from gemmsmith.autodiff.reverse import Outline
from gemmsmith.autodiff.rules import AnyDerivative, derivative_of, vjp
from gemmsmith.core.call import Spec, formats_of, leaves
from gemmsmith.expression import with_pytorch_slopes
from gemmsmith.expression.reductions import returns_only_indices
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.frontends.torch.direct_tape import DirectTape
from gemmsmith.frontends.torch.guards import Recognizer, is_autocasting, recognizer
from gemmsmith.runtime.binding import BoundPlan
from gemmsmith.runtime.context import Context, current

_MOST_REPLAYS = 8  # Layers of one shape share a Node, and their cotangents' strides may differ.
_is_grad_enabled = torch.is_grad_enabled


def framework_with(run: Callable[[Spec, list[Any], Sequence[Any]], Any]) -> Framework:
    return Framework(
        run=run,
        empty=lambda shape, dtype, like: like.new_empty(shape, dtype=native_dtype(dtype)),
        arange=lambda count, like: torch.arange(count, device=like.device),
        broadcast_to=torch.broadcast_to,
        concatenate=torch.cat,
        sum=lambda x, axes, dtype: x.sum(axes, dtype=native_dtype(dtype)),
        conjugate=torch.conj,
    )


def wants_gradient(tensors: Sequence[Any]) -> bool:
    return bool(_is_grad_enabled()) and any(x.requires_grad for x in tensors)


def with_remedy(error: NotImplementedError) -> NotImplementedError:
    return NotImplementedError(
        f"{error} One of these tensors requires a gradient. If you need none, call it under "
        "`torch.no_grad()` or pass `x.detach()`."
    )


def derivative_for(spec: Spec, tensors: Sequence[Any], wanted: Sequence[bool]) -> AnyDerivative:
    try:
        return derivative_of(_with_slopes(spec), tuple([x.dtype for x in tensors]), tuple(wanted))
    except NotImplementedError as error:
        raise with_remedy(error) from None


@lru_cache(maxsize=4096)
def _with_slopes(spec: Spec) -> Spec:
    return spec.with_expressions(lambda x: with_pytorch_slopes(x.expression))


@contextmanager
def as_in_forward_pass(context: Context) -> Iterator[None]:
    """Restore the forward pass's context, and turn autocast off.

    A derivative may run on another thread, under another autocast, or after its `gs.simulate` has ended.
    """
    token = current.set(context if current.get().simulator is None else current.get())
    try:
        with torch._C._DisableAutocast():
            yield
    finally:
        current.reset(token)


class Node:
    """All that the forward and backward passes of a call know before they see its tensors.

    `bind(spec)` gives the plan that runs a spec on those tensors with no gradient.
    """

    def __init__(
        self, framework: Framework, spec: Spec, tensors: Sequence[Any], bind: Callable[[Spec], BoundPlan]
    ) -> None:
        self.framework, self.returns_tuple = framework, spec.epilogue.expression.returns_tuple
        self.wanted = [x.requires_grad for x in tensors]
        self.derivative = derivative = derivative_for(spec, tensors, self.wanted)
        self.count, self.saves_values = len(derivative.types.results), derivative.saved > 0
        self.whole = [i for i, dtype in enumerate(derivative.types.results) if not is_inexact(dtype)]
        # An output such as an index has no gradient. A float that was rounded to an integer would silently
        # lose its gradient, so that call is refused.
        is_asked = spec.options.out_dtype is not None and not spec.options.autocast
        is_rounded = is_asked or any(x is not None for x in spec.epilogue.expression.casts)
        has_no_floats = len(self.whole) == self.count
        is_rounded = is_rounded and not returns_only_indices(spec.epilogue.expression)
        if has_no_floats and (is_rounded or not is_inexact(derivative.types.sum_dtype)):
            raise with_remedy(refusal("a result of integers or booleans"))
        self.forward = bind(derivative.saving_spec if self.saves_values else spec)
        self.is_simple = not (self.returns_tuple or self.saves_values or derivative.is_einsum)

        # With saved values it keeps every tensor, since a second derivative computes those values again.
        read = range(len(tensors)) if self.saves_values else derivative.read_slots()
        # A quantized or sparse matrix may have been made in inference mode, and autograd can't save its
        # tensors.
        in_formats = {slot for x in spec.matrices if any(formats_of(x)) for slot in leaves(x)}
        self.held = [slot for slot in read if slot in in_formats and tensors[slot].is_inference()]
        self.kept = [slot for slot in read if slot not in self.held]
        self.kept_in = getter(self.kept)
        self.is_simple &= not self.held
        self.outlines = [Outline(tuple(x.shape), x.dtype) for x in tensors]
        self.column_major = [
            slot
            for slot, x in enumerate(tensors)
            if self.wanted[slot] and x.ndim > 1 and x.stride(-2) == 1 and x.stride(-1) != 1
        ]
        self.last_replay: tuple[Any, Any] = None, None
        self.direct_replays: list[tuple[Any, Recognizer, Callable[[list[Any]], list[Any]]]] = []

    def recompute_saved(self, values: list[Any], numbers: Sequence[Any]) -> None:
        """Replace the saved values in `gradients`' list with ones that a second derivative can follow."""
        kept = len(self.kept)
        tensors = dict(
            zip(self.kept + self.held, values[:kept] + values[len(values) - len(self.held) :], strict=True)
        )
        results = self.framework.run(
            self.derivative.saving_spec, [tensors[i] for i in sorted(tensors)], numbers
        )
        values[kept : kept + len(results) - self.count] = results[self.count :]

    def gradients(self, values: list[Any], numbers: Sequence[Any], *, has_own_context: bool) -> list[Any]:
        """Return the gradient of each tensor.

        `values` lists the kept tensors, saved values, cotangents and held tensors. The list is cleared.
        `has_own_context` is true if the current context is the forward pass's.
        """
        inputs = len(values) - self.count - len(self.held)
        # The recorded steps depend on which results have a cotangent, and have the numbers built in.
        key = self.count > 1 and [x is None for x in values[inputs:]], numbers and repr(numbers)
        given, recognize = [x for x in values if x is not None], None
        if has_own_context and not _is_grad_enabled():
            for known, recognize, replay in self.direct_replays:
                if known == key and recognize(given):
                    del given
                    return replay(values)
            recognize = recognizer(given, ())
        del given
        if not recognize and key == self.last_replay[0]:
            return self.last_replay[1](values)  # type: ignore[no-any-return]
        # A tape identifies tensors by id, so one that comes again is replaced by a view of it.
        first = {id(x): place for place, x in reversed([*enumerate(values)])}
        values[:] = [x if x is None or first[id(x)] == i else x.view_as(x) for i, x in enumerate(values)]
        tensors = list(self.outlines)
        for slot, x in zip(
            self.kept + self.held, values[: len(self.kept)] + values[inputs + self.count :], strict=True
        ):
            tensors[slot] = x
        saved, cotangents = values[len(self.kept) : inputs], values[inputs : inputs + self.count]
        tape = (DirectTape if recognize else Tape)(self.framework, values)
        values.clear()
        found = vjp(self.derivative, tape, tensors, numbers, saved, cotangents, self.column_major)
        like = next((x for x in cotangents if x is not None), None)
        for slot, (shape, dtype) in enumerate(self.outlines):
            if found[slot] is None and self.wanted[slot] and like is not None:  # as after `floor`
                found[slot] = tape.apply(
                    lambda x, shape=shape, dtype=dtype: x.new_zeros(shape, dtype=dtype), like
                )
        if recognize:
            self.direct_replays = [
                (key, recognize, tape.replayer(found)),
                *self.direct_replays[:_MOST_REPLAYS],
            ]
        else:
            self.last_replay = key, tape.replayer(found)
        return found


class Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: tuple[Node, list[int], Sequence[Any]], *tensors: Any) -> Any:
        node, addresses, numbers = call  # in one argument, since autograd keeps a record of each
        results = node.forward(tensors, addresses, numbers)
        if node.is_simple:
            ctx.to_save = node.kept_in(tensors)  # which is all that `save_for_backward` does
            ctx.state = node, numbers, current.get(), ()
            return results
        results = results if type(results) is tuple else (results,)
        outputs = [x.detach() if x._is_view() else x for x in results[: node.count]]  # so they can be changed
        if node.count > 1:
            ctx.mark_non_differentiable(*[outputs[i] for i in node.whole])
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*node.kept_in(tensors), *results[node.count :])
        ctx.state = node, numbers, current.get(), [tensors[slot] for slot in node.held]
        return tuple(outputs) if node.returns_tuple else outputs[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        if under_dynamo():  # as in compiled autograd, after an eager forward pass
            return dynamo().call_eagerly(Product.backward, ctx, *cotangents)  # type: ignore[no-any-return]
        node, numbers, context, held = ctx.state
        values = [*ctx.saved_tensors, *cotangents, *held]
        if node.saves_values:
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained. The products need the room.
        must_recompute = node.saves_values and _is_grad_enabled()
        if context is current.get() and not (must_recompute or is_autocasting()):
            return None, *node.gradients(values, numbers, has_own_context=True)
        with as_in_forward_pass(context):
            if must_recompute:
                node.recompute_saved(values, numbers)
            gradients = node.gradients(values, numbers, has_own_context=context is current.get())
            return None, *gradients


# `Function.apply` adds Python of its own, which only tensors from `torch.func` need.
apply_to_plain_tensors = super(torch.autograd.Function, Product).apply
