"""Logits that are computed only if something reads them. A cross-entropy loss is computed without them."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gemmsmith.api.cross_entropy import linear_cross_entropy
from gemmsmith.api.cross_entropy_sizes import LossSizes
from gemmsmith.api.products import linear, matmul
from gemmsmith.torch.read_only import written_arguments

aten = torch.ops.aten
_RESHAPES = aten.view.default, aten._unsafe_view.default
_SOFT_CAP = [aten.div.Tensor, aten.tanh.default, aten.mul.Tensor]
_SIGNATURE = inspect.signature(cross_entropy)
_NEED_MEMORY = (
    *("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_", "record_stream"),
    *("__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__repr__", "__format__"),
)


class Head:
    """The operands of a layer's product, which have autocast's type already."""

    def __init__(self, hidden: Any, weight: Any, bias: Any) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.is_computed = False
        self.tensors: list[weakref.ref[DeferredLogits]] = []

    def logits(self) -> Any:
        return _Product.apply(self.hidden, self.weight, self.bias, self)

    def keep_values(self) -> None:
        """Copy the parameters, since an optimizer may change them before the logits are read."""
        if not self.is_computed and any(x() is not None for x in self.tensors):
            parameters = self.weight, self.bias
            self.weight, self.bias = (
                x.clone() if isinstance(x, torch.nn.Parameter) else x for x in parameters
            )


class DeferredLogits(torch.Tensor):  # type: ignore[misc]
    """A layer's result, or what a few simple operators make of it. Any other operator computes its values."""

    head: Head
    step: tuple[Any, DeferredLogits, Any, Any] | None  # the operator, its tensor, and its other arguments
    value: Any

    def __new__(cls, head: Head, like: Any, step: Any = None) -> Any:
        self = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=head.hidden.device
        )
        self.head, self.step, self.value = head, step, None
        head.tensors.append(weakref.ref(self))
        return self

    def computed(self) -> Any:
        """Return the values, as a plain tensor with no gradient."""
        if self.value is None:
            head = self.head
            with torch.inference_mode(self.is_inference()), torch.no_grad(), torch._C._DisableAutocast():
                if self.step is None:
                    self.value = linear(head.hidden, head.weight, head.bias)
                    head.is_computed, head.weight, head.bias = True, None, None
                else:
                    func, source, args, kwargs = self.step
                    self.value, self.step = func(source.computed(), *args, **kwargs), None
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is cross_entropy:
                given = _SIGNATURE.bind(*args, **kwargs)
                given.apply_defaults()
                if (loss := _fused_loss(**given.arguments)) is not None:
                    return loss
            elif getattr(func, "__name__", "") in _NEED_MEMORY and isinstance(args[0], cls):
                return func(args[0].computed(), *args[1:], **kwargs)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "aten" and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode, operators such as `reshape` and `to` arrive whole
        is_deferred = args and isinstance(args[0], cls) and not args[0].head.is_computed
        if is_deferred and (like := _result_of(func, args[0], args[1:], kwargs)) is not None:
            return cls(args[0].head, like, (func, args[0], args[1:], kwargs))
        ours = [x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
        written = written_arguments(func, args, kwargs)
        if func.is_view or any(isinstance(x, cls) for x in written):
            # Tensors derived from these logits must not see a later write to them, so they are computed now.
            for reference in (x for y in ours for x in y.head.tensors):
                if (other := reference()) is not None:
                    other.computed()
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map(
            lambda y: next((x for x in written if isinstance(x, cls) and x.value is y), y), result
        )


def _result_of(func: Any, x: Any, args: Any, kwargs: Any) -> Any:
    """Return a meta tensor like an operator's result, or None if the operator needs the values now."""
    if func in (*_RESHAPES, aten.slice.Tensor, aten.detach.default, aten.alias.default):
        memory = torch.empty(2**48, dtype=x.dtype, device="meta")  # as large as any that it is a view of
        result = func(memory.as_strided(x.shape, x.stride(), x.storage_offset()), *args, **kwargs)
        return result if result.shape[-1:] == x.shape[-1:] else None
    is_copy = func is aten.clone.default or (func is aten._to_copy.default and kwargs.keys() == {"dtype"})
    is_scalar = func in _SOFT_CAP and not kwargs and all(type(y) in (int, float) for y in args)
    if (is_copy or is_scalar) and (dtype := kwargs.get("dtype", x.dtype)) in (x.dtype, torch.float32):
        return torch.empty(x.shape, dtype=dtype, device="meta")
    return None


def is_worth_fusing(x: Any, weight: Any, dtype: Any, loss_itemsize: int = 4) -> bool:
    """`dtype` is the product's. Until the loss is called, it is assumed to take float32 logits."""
    is_dense = isinstance(weight, torch.Tensor)
    learns = is_dense and weight.requires_grad and torch.is_grad_enabled()
    sizes = LossSizes(x.numel() // x.shape[-1], weight.shape[0], x.shape[-1], dtype.itemsize, learns)
    return sizes.wins_eagerly(must_repeat=not is_dense or dtype == torch.float16, loss_itemsize=loss_itemsize)


def _fused_loss(input: Any, target: Any, size_average: Any, reduce: Any, **settings: Any) -> Any:
    """Return the loss from the head's operands, or None if it must come from the logits."""
    if (
        not isinstance(input, DeferredLogits)
        or input.head.is_computed
        or (size_average, reduce) != (None, None)
    ):
        return None
    if input.ndim != 2 or target.dtype != torch.int64 or target.shape != input.shape[:1]:
        return None
    head, chain = input.head, [input]
    while chain[0].step is not None:
        chain.insert(0, chain[0].step[1])
    if any(x.requires_grad != chain[0].requires_grad or x._backward_hooks or x.retains_grad for x in chain):
        return None
    hidden, arithmetic, is_autocasting = head.hidden, [], torch.is_autocast_enabled(input.device.type)
    if input.is_cuda and not is_worth_fusing(
        hidden, head.weight, hidden.dtype, 4 if is_autocasting else input.itemsize
    ):
        return None
    for x in chain[1:]:
        assert x.step is not None
        func, _, args, _ = x.step
        if func in _RESHAPES:
            hidden = hidden.reshape(*x.shape[:-1], hidden.shape[-1])
        elif func is aten.slice.Tensor and x.shape != x.step[1].shape:
            hidden = func(hidden, *args)
        elif func in _SOFT_CAP:
            arithmetic.append((func, *args))
    softcap = arithmetic[0][-1] if arithmetic else None
    if arithmetic and arithmetic != [(_SOFT_CAP[0], softcap), (_SOFT_CAP[1],), (_SOFT_CAP[2], softcap)]:
        return None
    with torch.set_grad_enabled(torch.is_grad_enabled() and input.requires_grad):
        loss = linear_cross_entropy(
            hidden, head.weight, target, linear_bias=head.bias, softcap=softcap, **settings
        )
    return loss if is_autocasting else loss.to(input.dtype)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """The autograd node of the logits, for a caller that computes some other loss from them."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, head: Head) -> Any:
        ctx.quantized = None if isinstance(weight, torch.Tensor) else weight
        ctx.save_for_backward(hidden, weight if ctx.quantized is None else None)
        like = torch.empty((*hidden.shape[:-1], weight.shape[0]), dtype=hidden.dtype, device="meta")
        return DeferredLogits(head, like)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        (hidden, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        with torch._C._DisableAutocast():
            return (
                matmul(gradient, ctx.quantized if weight is None else weight) if needs[0] else None,
                matmul(rows.T, hidden.reshape(-1, hidden.shape[-1])) if needs[1] else None,
                rows.sum(0) if needs[2] else None,
                None,
            )
