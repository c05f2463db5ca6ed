"""PyTorch's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from gemmsmith.arrays.interface import (
    COMPLEX32,
    CPU,
    Allocator,
    Description,
    Library,
    numpy_dtype,
)
from gemmsmith.arrays.numpy_arrays import array_at
from gemmsmith.arrays.read_only_tensor import ReadOnlyTensor
from gemmsmith.lang.types import Array, DType

_mode_count, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_increment_version = torch._C._increment_version
# torch.compile's generated code uses this module's fast allocator too
_compiled: Any = torch._C._dynamo.guards


_NOT_PLAIN = "gemmsmith takes strided tensors that have memory of their own, not sparse, nested or freed ones"


class _PyTorch(Library):
    name = "PyTorch"
    strides_count_bytes = False

    def inspect(self, x: Any) -> tuple[Any, int, Description]:
        if _mode_count() or _is_tracing():
            _refuse_tracers()
        if x.requires_grad or forward_ad._current_level >= 0:
            _refuse_derivatives(x)
        if x.is_neg() or x.is_conj():
            x = x.resolve_neg().resolve_conj()
        if not (x.is_cuda or x.is_cpu):
            raise TypeError(f"gemmsmith takes tensors on a CPU or a CUDA GPU, not on {x.device}")
        try:
            address, strides = x.data_ptr(), x.stride()
        except RuntimeError as reason:
            raise TypeError(_why_no_address(x)) from reason
        if address == x.storage_offset() * x.itemsize and x.numel():  # its storage is at address 0
            raise TypeError(_NOT_PLAIN)
        return x, address, (x.dtype, x.shape, strides, x.get_device(), address & 15)

    def inspect_output(self, x: Any) -> tuple[int, Description]:
        same, address, description = self.inspect(x)
        if same is not x:
            raise ValueError("out can't be a lazily negated or conjugated view")
        return address, description

    def describe(self, x: Any) -> Description:
        if torch._C._functorch.is_functorch_wrapped_tensor(x):  # `torch.func` hides its address
            return x.dtype, x.shape, x.stride(), x.get_device(), 0
        return self.inspect(x)[2]

    def note_write(self, x: Any) -> None:
        _increment_version((x,))  # otherwise a backward pass that saved it would silently use the new values

    def read_only(self, x: Any) -> Any:
        return x.as_subclass(ReadOnlyTensor)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocator:
        native = native_dtype(dtype)
        place, empty = torch.device("cpu") if device == CPU else torch.device("cuda", device), torch.empty

        def allocate() -> tuple[Any, int]:
            x = empty(shape, dtype=native, device=place)
            return x, x.data_ptr()

        if device == CPU or not torch.cuda.is_initialized():
            return allocate
        sizes = tuple(map(int, shape))
        strides = tuple(math.prod(max(size, 1) for size in sizes[i + 1 :]) for i in range(len(sizes)))
        current_device, empty_there = torch._C._cuda_getDevice, _compiled._empty_strided_cuda

        def allocate_directly() -> tuple[Any, int]:
            if current_device() != device or _mode_count():
                return allocate()
            x = empty_there(sizes, strides, native)
            return x, x.data_ptr()

        return allocate_directly

    def view(
        self, x: Any, shape: tuple[int, ...], strides: tuple[int, ...], *, offset: int = 0, dtype: Any = None
    ) -> Any:
        """With a `dtype`, the view shows the memory as it is, without any lazy conjugation or negation."""
        if dtype is None:
            return (
                x.as_strided(shape, strides, x.storage_offset() + offset)
                if offset
                else x.as_strided(shape, strides)
            )
        start, rest = divmod(x.storage_offset() * x.itemsize, dtype.itemsize)
        if rest:
            raise ValueError(f"this tensor doesn't start at a multiple of the size of {dtype}")
        blank = torch.empty(0, dtype=native_dtype(dtype), device=x.device)
        return blank.set_(x.untyped_storage(), start + offset, shape, strides)

    def stream(self, device: int) -> int:
        # torch.cuda.current_stream would cost more than the launch.
        return 0 if device == CPU else int(torch._C._cuda_getCurrentRawStream(device))

    def stream_getter(self, device: int) -> Callable[[], int]:
        return (lambda: 0) if device == CPU else partial(torch._C._cuda_getCurrentRawStream, device)

    def to_host(self, x: Any) -> Array:
        return _numpy_view(self.inspect(x.detach())[0].cpu())

    def from_host(self, values: Array, device: int) -> Any:
        x, _ = self.allocator(values.shape, values.dtype, CPU)()
        _numpy_view(x)[...] = values
        return x if device == CPU else x.to(torch.device("cuda", device))


def _numpy_view(x: Any) -> Array:
    # `x.numpy()` would forbid resizing the tensor's storage for good, and FSDP resizes it.
    return array_at(x.data_ptr(), numpy_dtype(x.dtype), tuple(x.shape), x.stride(), owner=x.detach())


@cache
def native_dtype(dtype: DType) -> Any:
    native = getattr(torch, "complex32" if dtype == COMPLEX32 else dtype.name, None)
    if native is None:
        raise TypeError(f"PyTorch has no {dtype}")
    return native


def _why_no_address(x: Any) -> str:
    if torch._C._functorch.is_legacy_batchedtensor(x):
        return (
            "gemmsmith can't take the tensors of `vectorize=True` or `is_grads_batched=True`. "
            "Use `torch.func.jacrev`, `hessian` or `vmap`."
        )
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        return (
            "this tensor belongs to a `torch.func` transform, so its values can't be read here. "
            "Quantize, convert or decode the matrix outside the transform."
        )
    return _NOT_PLAIN


def _refuse_tracers() -> None:
    keys = torch._C._TorchDispatchModeKey
    if _is_tracing() or any(torch._C._get_dispatch_mode(x) for x in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)):
        raise NotImplementedError(
            "this tracer would leave the product out. torch.jit.trace sees none of gemmsmith's, and make_fx, "
            "torch.export and fake tensors only those of real numbers, with no operator or tile epilogue. "
            "Use torch.compile or a CUDA graph."
        )


def has_tangent(x: Any) -> bool:
    """Return whether `x` has a forward-mode tangent.

    Below autograd, as in a dispatch mode's handler, tangents have already been handled, and PyTorch can't be
    asked for them.
    """
    is_below_autograd = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)
    return not is_below_autograd and forward_ad.unpack_dual(x).tangent is not None


def _refuse_derivatives(x: Any) -> None:
    if has_tangent(x):
        raise NotImplementedError("gemmsmith can't differentiate this call in forward mode.")
    if x.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "gemmsmith can't differentiate this call, and one of these tensors requires a gradient. "
            "If you need none, call it under `torch.no_grad()` or pass `x.detach()`."
        )


_LIBRARY = _PyTorch()


def library_for(kind: Any) -> Library:
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # its memory isn't its values
        raise TypeError(f"gemmsmith takes plain tensors, not {kind.__name__}")
    return _LIBRARY
