"""Linear layers: dense, quantized and block-sparse."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import nn

from gemmsmith.api.codebook import Codebook
from gemmsmith.api.keywords import Function
from gemmsmith.api.products import linear
from gemmsmith.api.quantized_weight import QuantizedWeight
from gemmsmith.formats.block_sparse import BlockSparse
from gemmsmith.frontends.compiling import under_dynamo
from gemmsmith.frontends.torch.dispatch import run
from gemmsmith.frontends.torch.guards import is_autocasting
from gemmsmith.torch.choice import are_narrow_on_hopper, leads_on_layer
from gemmsmith.torch.precision import TF32_TYPES, allows_tf32, autocast_operands, check_mixed_types
from gemmsmith.torch.specs import DENSE, specs_of
from gemmsmith.torch.stored import Stored, stored_parameter
from gemmsmith.torch.weights import CodedWeight, PackedWeight, SparseWeight, Weight
from gemmsmith.torch.weights.arrangement import Arrangement

# While a fused parent runs, these functions replace some layers' calls. If one returns None, the layer runs
# as usual.
interceptions: ContextVar[Mapping[Any, Callable[[Any, Any], Any]]] = ContextVar("interceptions", default={})  # noqa: B039


def overrides_functions(kind: Any) -> bool:
    inherited = torch.Tensor.__torch_function__.__func__, nn.Parameter.__torch_function__
    return getattr(kind.__torch_function__, "__func__", kind.__torch_function__) not in inherited


class Layer(nn.Module):  # type: ignore[misc]
    """The forward method of all our linear layers, whether or not they are an `nn.Linear`."""

    arrangements: Mapping[str, Arrangement] = {"weight": Arrangement(("matrix",))}
    is_transposed: ClassVar[bool] = False  # true if `weight` is [in, out]
    epilogue: Function | None
    batch_invariant: bool
    is_drop_in = False  # true if `convert` made it, so that it must never be slower than PyTorch's

    def is_left_to_pytorch(self, input: Any) -> bool:
        """Return whether PyTorch's product would be faster, and nothing needs ours."""
        is_ordinary = self.is_drop_in and self.epilogue is None and not self.batch_invariant
        return is_ordinary and "matrix" not in self._modules and not leads_on_layer(input)

    def operand(self) -> Any:
        """Return the weight as `gs.linear` takes it."""
        return self.weight.T if self.is_transposed else self.weight

    def forward(self, input: Any) -> Any:
        # `nn.Module.__getattr__` costs 0.5 µs, so this reads the dictionaries behind it. Pruning,
        # parametrizations and FSDP take a parameter out of them.
        if input.is_nested:
            return self._nested(input)
        if type(input) is not torch.Tensor and self._overrides_linear(input):
            return nn.functional.linear(input, Layer.operand(self), self.bias)
        is_eager = not under_dynamo()
        if (
            is_eager
            and (intercept := interceptions.get().get(self))
            and (y := intercept(self, input)) is not None
        ):
            return y
        parameters, matrix, is_transposed = self._parameters, None, False
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if "weight" in parameters:
            operand, is_transposed = parameters["weight"], self.is_transposed
        elif (matrix := self._modules.get("matrix")) is None:
            operand = self.operand()
        elif "forward" in matrix.__dict__:  # accelerate has put its hook there
            input, operand = matrix(input)
            matrix.release()
            bias = None if bias is None else bias.to(input.device)
        else:
            operand = matrix.get()

        precision, batch_invariant = None, self.batch_invariant
        # The usual call needs none of the checks below, which take the host a microsecond.
        if not (is_eager and matrix is None and are_narrow_on_hopper(input, operand)):
            if is_eager and self.is_left_to_pytorch(input):
                weight = operand.T if is_transposed else operand
                try:
                    return nn.functional.linear(input, weight, bias)
                except RuntimeError:
                    if input.shape[-1:] == weight.shape[1:]:  # otherwise our own error says more
                        raise
            if is_eager and is_autocasting() and self.is_drop_in and matrix is None:
                input, operand = autocast_operands(input, operand)
            if (matrix is None or type(operand) is BlockSparse) and input.dtype != operand.dtype:
                check_mixed_types(input, operand.dtype)
            if input.dtype in TF32_TYPES and (matrix is None or matrix.takes_tf32) and allows_tf32(input):
                precision = "tf32"
        if self.epilogue is None and is_eager and (matrix is not None or operand.ndim == 2):
            if matrix is None:
                specs, arrays = DENSE[is_transposed], [input, operand]
            else:
                specs = specs_of(operand)
                arrays = [input, *specs.arrays]
            if bias is not None:
                arrays.append(bias)
            try:
                return run(specs[bias is not None, precision, batch_invariant], arrays, ())
            except (TypeError, ValueError):
                pass  # `linear` raises it again, in the words of its own arguments
        keywords: Any = {"precision": precision} if precision else {}
        if batch_invariant:
            keywords["batch_invariant"] = True
        return linear(
            input, operand.T if is_transposed else operand, bias, epilogue=self.epilogue, **keywords
        )

    def _overrides_linear(self, x: Any) -> bool:
        """Return whether `x` has a `__torch_function__` of its own, which expects to see `F.linear`."""
        is_ordinary = self.epilogue is None and not self.batch_invariant
        return is_ordinary and torch.overrides.has_torch_function_unary(x) and overrides_functions(type(x))

    def _nested(self, x: Any) -> Any:
        if x.layout == torch.jagged:
            if x.lengths() is not None or x._ragged_idx != 1 or x.ndim < 3:
                raise ValueError(
                    "a linear layer takes a jagged tensor of shape [batch, ragged, ..., in_features] "
                    f"with no holes, as nn.Linear does. This one has shape {x.shape}"
                    + (" and holes. Call `contiguous()` first." if x.lengths() is not None else ".")
                )
            return torch.nested.nested_tensor_from_jagged(
                self.forward(x.values()),
                x.offsets(),
                min_seqlen=x._maybe_min_seqlen,
                max_seqlen=x._maybe_max_seqlen,
            )
        parts = x.unbind()
        if self.epilogue is not None or x.ndim != 3:  # an epilogue may count a part's rows
            return torch.nested.as_nested_tensor([self.forward(part) for part in parts])
        rows = self.forward(torch.cat(parts))
        return torch.nested.as_nested_tensor(list(rows.split([len(part) for part in parts])))

    def extra_repr(self) -> str:
        text: str = super().extra_repr()
        if self.epilogue is not None and not isinstance(self.epilogue, nn.Module):
            text += f", epilogue={getattr(self.epilogue, '__name__', self.epilogue)}"
        return text + ", batch_invariant=True" * self.batch_invariant


class Linear(Layer, nn.Linear):  # type: ignore[misc]
    """`nn.Linear` through `gs.linear`, with the same parameters and `state_dict`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        epilogue: Function | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.epilogue, self.batch_invariant = epilogue, batch_invariant


class StoredLayer(Stored, Layer):
    """A layer whose weight is stored in the child module `matrix`."""

    weight = stored_parameter("weight")

    def operand(self) -> Any:
        return self.matrix.get()


class TransposedLayer(Layer):
    """What `convert` adds to transformers' `Conv1D`. It is no `nn.Linear`, since its weight is [in, out]."""

    arrangements: Mapping[str, Arrangement] = {"weight": Arrangement(("matrix",), transposed=True)}
    is_transposed = True
    __repr__ = nn.Module.__repr__

    def extra_repr(self) -> str:
        return f"nf={self.out_features}, nx={self.in_features}{super().extra_repr()}"


class StoredTransposedLayer(StoredLayer, TransposedLayer):
    """A quantized or sparse `Conv1D`."""


class _StoredLinear(StoredLayer, Linear):
    # This maps each class that the constructor takes as `weight` to the class of `matrix`.
    keeps: ClassVar[Mapping[type, type[Weight]]]

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        epilogue: Function | None = None,
        batch_invariant: bool = False,
    ) -> None:
        kind = next((kind for taken, kind in self.keeps.items() if isinstance(weight, taken)), None)
        if kind is None:
            names = " or a ".join(f"gs.{x.__name__}" for x in self.keeps)
            raise TypeError(f"weight must be a {names}, not {type(weight).__name__}")
        if len(weight.shape) != 2:
            raise ValueError(f"a linear layer takes one matrix, not a stack of shape {weight.shape}")
        if bias is not None and tuple(bias.shape) != weight.shape[:1]:
            raise ValueError(f"bias must have one element for each row of {weight}, not {tuple(bias.shape)}")
        nn.Module.__init__(self)
        self.matrix = kind.of(weight)
        self.out_features, self.in_features = self.matrix.shape
        self.register_parameter(
            "bias", bias if isinstance(bias, nn.Parameter | None) else nn.Parameter(torch.as_tensor(bias))
        )
        self.epilogue, self.batch_invariant = epilogue, batch_invariant


class QuantizedLinear(_StoredLinear):
    """A layer with a frozen copy of a `gs.QuantizedWeight` or a `gs.Codebook` of shape [out, in]."""

    keeps: ClassVar = {QuantizedWeight: PackedWeight, Codebook: CodedWeight}


class SparseLinear(_StoredLinear):
    """A layer with a copy of a `gs.BlockSparse` of shape [out, in]. `matrix.values` is a Parameter."""

    keeps: ClassVar = {BlockSparse: SparseWeight}
