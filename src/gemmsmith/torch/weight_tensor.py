"""The `weight` of a quantized or sparse layer: a tensor with no memory of its own.

Its sizes, strides and offset refer to the dense, row-major matrix. A view only changes those. Any other
operation decodes the matrix and runs on it, and one that writes then stores the matrix again.
"""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gemmsmith.torch.read_only import read_only, written_arguments
from gemmsmith.torch.weights.arrangement import Arranged
from gemmsmith.torch.weights.base import is_exporting

# This cache makes `layer.weight is layer.weight` true. The keys are the `id`s of the modules, which the
# values keep alive.
_WEIGHTS: weakref.WeakValueDictionary[int, WeightTensor] = weakref.WeakValueDictionary()


class WeightTensor(torch.Tensor):  # type: ignore[misc]
    """A layer's `weight`, which tracks the layer as a Parameter does, or a view of its current values."""

    matrix: Arranged
    is_view: bool

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, matrix: Arranged, geometry: Any = None) -> Any:
        floats = matrix.floats()
        like = _meta(matrix.shape, floats.dtype) if geometry is None else geometry
        # To PyTorch's C++ it is a meta tensor that reports another device. If it were a CPU or CUDA tensor,
        # `other.data = weight` would pass on its null address, and crash later.
        with torch.inference_mode(False):  # or it couldn't be a view of one that was made outside that mode
            self = torch.Tensor._make_wrapper_subclass(
                cls,
                like.shape,
                like.stride(),
                like.storage_offset(),
                dtype=like.dtype,
                device="meta",
                dispatch_device=True,
            )
        self.matrix, self.is_view, self._device = matrix, geometry is not None, floats.device
        return self

    @staticmethod
    def of(matrix: Arranged) -> Any:
        if torch.compiler.is_compiling():
            return matrix.dense() if is_exporting() else read_only(matrix.dense())
        floats = matrix.floats()
        for module in matrix.weights[0].ties():
            weight = _WEIGHTS.get(id(module))
            if weight is not None and module.floats() is floats and weight._is_current(matrix):
                return weight
        with torch.inference_mode(False):  # which also turns gradients on, as they are for a Parameter
            weight = _Differentiated.apply(floats, matrix) if floats.requires_grad else WeightTensor(matrix)
        _WEIGHTS[id(matrix.weights[0])] = weight
        return weight

    def is_whole(self, like: Arranged) -> bool:
        """Return whether it is all of a matrix that has the class and the shape of `like`."""
        return (
            self.matrix.is_like(like)
            and self.shape == like.shape
            and self.is_contiguous()
            and self.dtype == self.matrix.floats().dtype
        )

    def dequantize(self) -> Any:
        """Return the values as an ordinary tensor."""
        return self.clone()

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        is_ours = isinstance(value, WeightTensor)
        if is_ours and value.matrix.shares_memory_with(self.matrix) and _geometry(value) == _geometry(self):
            return  # `weight.data += x` has already written
        if self.is_view:
            raise RuntimeError("only a layer's own `weight` takes new `data`. On a view of it, use `copy_`.")
        is_whole = is_ours and value.is_whole(self.matrix)
        self.matrix.rebind(value.matrix if is_whole else self.matrix.holding(value.detach().clone()))
        torch.Tensor.data.__set__(self, WeightTensor(self.matrix))  # for the new dtype
        self._device = self.matrix.floats().device

    @property
    def requires_grad(self) -> bool:
        return bool(super().requires_grad if self.is_view else self.matrix.floats().requires_grad)

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if self.is_view:
            return super().requires_grad_(requires_grad)
        if requires_grad and not self.matrix.weights[0].is_trainable:
            raise RuntimeError("a quantized weight can't be trained. Train an adapter, such as LoRA.")
        for weight in self.matrix.weights:
            weight.set_trainable(requires_grad)
        return self

    @property
    def _is_hf_initialized(self) -> bool:
        """After loading, transformers gives random values to every weight that lacks this mark."""
        return getattr(self.matrix.floats(), "_is_hf_initialized", False)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        self.matrix.floats()._is_hf_initialized = value

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # it is a copy
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self) -> str:
        return f"WeightTensor({self.detach().clone()})"

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a quantized or sparse weight has no dense memory. Use `weight.clone()` for a dense copy."
        )

    data_ptr = untyped_storage = storage = __dlpack__ = share_memory_ = apply_ = map_ = map2_ = _refuse

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0]._device
        if func.namespace == "c10d" or torch.Tag.inplace_view in func.tags:  # which need its memory
            next(x for x in tree_leaves((args, kwargs)) if isinstance(x, cls))._refuse()
        # In inference mode, operators such as `reshape` and `to` arrive without being decomposed. Only some
        # of their calls return views.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(args[0], cls):
            return args[0]._view(func, args[1:], kwargs)
        if (name := func.overloadpacket.__name__).endswith("_like") or name.startswith("new_"):
            like = torch.empty_like(args[0]._meta(), device=args[0].device)
            return func(like, *args[1:], **kwargs)
        return _run_dense(func, args, kwargs)

    def _is_current(self, matrix: Arranged) -> bool:
        if not self.matrix.is_like(matrix):
            return False
        floats = self.matrix.floats()
        held = self.dtype, self.device, super().requires_grad
        is_linked = not floats.requires_grad or getattr(self.grad_fn, "values", None) is floats
        return is_linked and held == (floats.dtype, floats.device, floats.requires_grad)

    def _check_unmoved(self) -> None:
        floats = self.matrix.floats()
        if not self.is_view and (self.dtype, self.device) != (floats.dtype, floats.device):
            raise RuntimeError("the layer has changed its dtype or device. Read `layer.weight` again.")

    def _meta(self) -> Any:
        return self._over(_meta(self.matrix.shape, self.matrix.floats().dtype))

    def _over(self, dense: Any) -> Any:
        """Return this view of the dense matrix."""
        self._check_unmoved()
        return dense.view(-1).view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        views = func(self._meta(), *args, **kwargs)
        matrix = self.matrix if self.is_view else self.matrix.alias()
        return tree_map_only(torch.Tensor, lambda view: WeightTensor(matrix, view), views)


class _Differentiated(torch.autograd.Function):  # type: ignore[misc]
    """Passes the gradient of a sparse layer's `weight` on to its blocks."""

    @staticmethod
    def forward(ctx: Any, values: Any, matrix: Arranged) -> Any:
        ctx.values, ctx.matrix = values, matrix.alias()
        return WeightTensor(matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        (weight,), (piece,) = ctx.matrix.weights, ctx.matrix.arrangement.split(gradient)
        return weight.blocks_of(piece), None


def _run_dense(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator on decoded weights, and store those that it changes."""
    written = [x for x in written_arguments(func, args, kwargs) if isinstance(x, WeightTensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in written):
        raise RuntimeError("this weight requires a gradient. Write to it under `torch.no_grad()`.")

    decoded: list[tuple[Arranged, Any]] = []  # views of one matrix must see each other's writes
    views: dict[int, Any] = {}

    def dense_of(matrix: Arranged) -> Any:
        for other, dense in decoded:
            if other.shares_memory_with(matrix):
                return dense
        decoded.append((matrix, matrix.dense()))
        return decoded[-1][1]

    def unwrap(x: WeightTensor) -> Any:
        return views.setdefault(id(x), x._over(dense_of(x.matrix)))

    with torch.no_grad():
        args, kwargs = tree_map_only(WeightTensor, unwrap, (args, kwargs))
        targets = [(m, dense) for m, dense in decoded if any(x.matrix.shares_memory_with(m) for x in written)]
        originals = [dense.clone() for _, dense in targets]
        result = func(*args, **kwargs)
    for x in written:
        if (shape := views[id(x)].shape) != x.shape:
            raise ValueError(f"the result has shape {tuple(shape)}, and the weight has {tuple(x.shape)}")
    for (matrix, dense), original in zip(targets, originals, strict=True):
        if dense.is_meta or not torch.equal(dense, original):
            matrix.write(dense)
    return tree_map(lambda y: next((x for x in written if views[id(x)] is y), y), result)


def _meta(shape: tuple[int, ...], dtype: Any) -> Any:
    return torch.empty(shape, dtype=dtype, device="meta")


def _geometry(x: Any) -> Any:
    return x.shape, x.stride(), x.storage_offset(), x.dtype
