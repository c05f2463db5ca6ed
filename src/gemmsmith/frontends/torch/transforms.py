"""A product under `torch.func` (`grad`, `vmap`, `jvp` and the rest) and in forward mode."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from gemmsmith.arrays.torch_tensors import has_tangent
from gemmsmith.autodiff.batching import can_batch, has_vectors, run_as_matrices, run_batched
from gemmsmith.autodiff.derivative import refusal
from gemmsmith.autodiff.operations import Framework, Operations
from gemmsmith.autodiff.rules import AnyDerivative, jvp, vjp
from gemmsmith.core.call import Spec, formats_of
from gemmsmith.formats.structures import DualParts, LoweredFormat, SplitParts
from gemmsmith.frontends.torch.autograd import as_in_forward_pass, derivative_for
from gemmsmith.frontends.torch.outs import into_outs, listed
from gemmsmith.runtime.context import Context, current


def is_transformed(tensors: Sequence[Any]) -> bool:
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(map(has_tangent, tensors))


def run(framework: Framework, spec: Spec, tensors: list[Any], numbers: Sequence[Any]) -> Any:
    functorch = torch._C._functorch
    kinds = {x.key() for x in functorch.get_interpreter_stack() or ()}
    if functorch.TransformType.Functionalize in kinds:
        raise TypeError("gemmsmith takes tensors that have memory of their own, not those of `functionalize`")
    forms = [form for x in spec.matrices for form in formats_of(x) if isinstance(form, LoweredFormat)]
    if kinds == {functorch.TransformType.Vmap}:
        _check_under_vmap(spec, forms)
        if spec.outs:  # only PyTorch knows a batched one's layout
            return into_outs(partial(run, framework), spec, tensors, numbers)
    elif spec.outs or spec.tile_epilogue:
        raise refusal("a product with `out=` or a tile epilogue, in forward mode or inside torch.func")
    elif forms:
        raise refusal(f"a product with a {forms[0].name}, in forward mode or inside torch.func")
    if has_vectors(call := spec.bind(tensors, numbers)):
        return run_as_matrices(framework, call)
    results = _Product.apply(_Settings(framework, spec, numbers, current.get()), *tensors)
    return results if spec.epilogue.expression.returns_tuple else results[0]


def _check_under_vmap(spec: Spec, forms: Sequence[LoweredFormat]) -> None:
    causes = [
        *["a tile epilogue"] * bool(spec.tile_epilogue),
        *(f"a {form.name}" for form in forms if type(form) in (DualParts, SplitParts)),
        *(f"a {form.name} as `out`" for x in spec.outs for form in formats_of(x)),
    ]
    if causes:
        raise NotImplementedError(
            f"gemmsmith can't run a product with {causes[0]} under `vmap`. Call it outside `vmap`, with a "
            "batch axis or in a loop."
        )


@dataclass(frozen=True)
class _Settings:
    """A call's settings. This isn't a tuple, since `torch.func` would flatten one."""

    framework: Framework
    spec: Spec
    numbers: Sequence[Any]
    context: Context

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        return listed(self.framework.run(self.spec, list(tensors), self.numbers))

    def saved(self, derivative: AnyDerivative, tensors: Sequence[Any]) -> list[Any]:
        """Compute the values that the derivative reads. An outer transform must see how they were made."""
        count = derivative.saved
        return (
            [*self.framework.run(derivative.saving_spec, list(tensors), self.numbers)[-count:]]
            if count
            else []
        )


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(settings: _Settings, *tensors: Any) -> tuple[Any, ...]:
        return tuple([x.detach() if x._is_view() else x for x in settings.run(tensors)])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        ctx.settings, *tensors = inputs
        ctx.results = [(x.shape, x.dtype) for x in outputs]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for x in outputs if not (x.is_floating_point() or x.is_complex())])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        settings, tensors = ctx.settings, ctx.saved_tensors
        derivative = derivative_for(settings.spec, tensors, ctx.needs_input_grad[1:])
        with as_in_forward_pass(settings.context):
            ops, saved = Operations(settings.framework), settings.saved(derivative, tensors)
            return None, *vjp(derivative, ops, tensors, settings.numbers, saved, cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        settings = ctx.settings
        # PyTorch turns forward mode off here, and an outer `jvp` would then silently find zeros.
        with as_in_forward_pass(settings.context), forward_ad._set_fwd_grad_enabled(True):
            tensors = [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
            derivative = derivative_for(settings.spec, tensors, [x is not None for x in tangents])
            ops, saved = Operations(settings.framework), settings.saved(derivative, tensors)
            found = jvp(derivative, ops, tensors, settings.numbers, saved, tangents)
            # An in-place change of a result changes its tangent, so no other tensor may have the same one.
            for i, x in enumerate(found):
                if x is not None and any(x is y for y in (*tangents, *found[:i])):
                    found[i] = x.clone()
            return tuple(
                tensors[0].new_zeros(shape, dtype=dtype)
                if x is None and (dtype.is_floating_point or dtype.is_complex)
                else x
                for x, (shape, dtype) in zip(found, ctx.results, strict=True)
            )

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], settings: _Settings, *given: Any) -> tuple[Any, int]:
        batched = {slot for slot, axis in enumerate(axes[1:]) if axis is not None}
        tensors = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(given, axes[1:], strict=True)]
        if can_batch(settings.spec, batched):
            results = run_batched(settings.framework, settings.spec, tensors, settings.numbers, batched)
            return tuple(listed(results)), 0
        if not info.batch_size:  # one call on zeros gives the results their shapes
            zeros = [x.new_zeros(x.shape[1:]) if slot in batched else x for slot, x in enumerate(tensors)]
            return tuple([x[None][:0] for x in settings.run(zeros)]), 0
        each = [
            settings.run([x[i] if slot in batched else x for slot, x in enumerate(tensors)])
            for i in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*each, strict=True))), 0
