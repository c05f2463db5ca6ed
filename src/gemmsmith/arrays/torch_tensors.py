"""PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from gemmsmith.arrays.interface import CPU, Description, HostLibrary, numpy_dtype
from gemmsmith.lang.types import Array, DType


class _PyTorch:
    name = "PyTorch"
    strides_count_bytes = False

    def inspect(self, x: Any) -> tuple[Any, int, Description]:
        if x.requires_grad or forward_ad._current_level >= 0:
            _refuse_derivatives(x)
        if x.is_neg() or x.is_conj():
            x = x.resolve_neg().resolve_conj()
        if not (x.is_cuda or x.is_cpu):
            raise TypeError(f"gemmsmith takes tensors on a CPU or a CUDA GPU, not on {x.device}")
        try:
            address = x.data_ptr()
            return x, address, (x.dtype, x.shape, x.stride(), x.get_device(), address & 15)
        except RuntimeError as reason:
            raise TypeError(
                "gemmsmith takes plain strided tensors: not sparse or nested ones, and not inside torch.func"
            ) from reason

    def inspect_output(self, x: Any) -> tuple[int, Description]:
        same, address, description = self.inspect(x)
        if same is not x:
            raise ValueError("out can't be a lazily negated or conjugated view")
        torch.autograd.graph.increment_version(x)  # or a backward pass that saved it would use the new values
        return address, description

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Callable[[], tuple[Any, int]]:
        native = getattr(torch, dtype.name, None)
        if native is None:
            raise TypeError(f"PyTorch has no {dtype}")
        place, empty = torch.device("cpu") if device == CPU else torch.device("cuda", device), torch.empty

        def allocate() -> tuple[Any, int]:
            x = empty(shape, dtype=native, device=place)
            return x, x.data_ptr()

        return allocate

    def stream(self, device: int) -> int:
        # torch.cuda.current_stream would cost more than the launch.
        return 0 if device == CPU else int(torch._C._cuda_getCurrentRawStream(device))

    def as_numpy(self, x: Any) -> Array:
        # NumPy has bf16 and fp8 only by ml_dtypes, which PyTorch doesn't know.
        carrier = {1: torch.int8, 2: torch.int16}.get(x.element_size(), x.dtype)
        view: Array = x.detach().view(carrier).numpy().view(numpy_dtype(x.dtype))
        return view


def _refuse_derivatives(x: Any) -> None:
    if (x.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(x).tangent is not None:
        raise NotImplementedError(
            "gemmsmith can't differentiate a product, and one of these tensors requires a gradient. "
            "For inference, call it under `torch.no_grad()` or pass `x.detach()`."
        )


_LIBRARY = _PyTorch()


def library_for(kind: Any) -> HostLibrary:
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # its memory isn't its values
        raise TypeError(f"gemmsmith takes plain tensors, not {kind.__name__}")
    return _LIBRARY
