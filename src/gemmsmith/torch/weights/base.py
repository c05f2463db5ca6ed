"""`Weight`, the base of the modules that hold a quantized or sparse matrix."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import nn

from gemmsmith.torch.integrations import is_offloaded

Parts = dict[str, Any]  # contiguous tensors, which is what safetensors takes

_SHARED = "_ties", "_matrix", "_made_of", "_checked_versions", "_checked_pattern"  # among tied modules


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing.

    In PyTorch 2.11, `torch.compiler.is_exporting()` is also true in whatever Dynamo compiles.
    """
    return bool(torch.compiler._is_exporting_flag)


def rows_and_columns(shape: Sequence[int]) -> tuple[int, int]:
    """Return a weight's shape as one matrix, in which a stack's experts lie one below another."""
    return math.prod(shape[:-1]), shape[-1]


def copy_of(x: Any) -> Any:
    return x.detach().clone(memory_format=torch.contiguous_format)


class Weight(nn.Module):  # type: ignore[misc]
    """The tensors of a weight, which are called its parts, and the operand that reads them.

    The operand is the matrix that `gs.linear` takes. It is cached in `_matrix`, because checking
    the parts waits for the GPU. `_made_of` holds the tensors that it was built from.
    """

    names: ClassVar[tuple[str, ...]]  # of the parts. "form" has the shape and the settings.
    float_name: ClassVar[str]  # of the part that has the weight's dtype and device
    is_trainable: ClassVar[bool] = False
    takes_tf32: ClassVar[bool] = True
    _ties: Sequence[Weight] = ()  # every module that shares these parts, if another does
    _first_parameters: Sequence[Any] = ()

    def __init__(self, shape: tuple[int, ...], parts: Parts) -> None:
        super().__init__()
        self.shape = shape  # [n, k], or [g, n, k] for a stack of experts
        for name, x in parts.items():
            if isinstance(x, nn.Parameter):
                self.register_parameter(name, x)
            else:
                self.register_buffer(name, x)
        self._matrix: Any = None
        self._made_of: Parts = dict.fromkeys(self.names)

    @classmethod
    def of(cls, matrix: Any, shape: tuple[int, ...] | None = None) -> Self:
        weight = cls(shape or matrix.shape, cls._parts_of(matrix))
        weight._refresh()
        return weight

    @classmethod
    def blank(cls, like: Any, shapes: Mapping[str, Sequence[int]] | None = None) -> Self:
        """Stand in for a weight on the meta device. Without `shapes`, loading gives the parts their sizes."""
        parts = {}
        for name in cls.names:
            x = like.new_empty(shapes[name] if shapes else 0, dtype=cls._blank_dtype(name, like.dtype))
            parts[name] = nn.Parameter(x) if name == "values" else x
        return cls(tuple(like.shape), parts)

    @classmethod
    def _blank_dtype(cls, name: str, floats: Any) -> Any:
        integers = {"codes": torch.uint8, "indices": torch.int32, "indptr": torch.int32, "form": torch.int64}
        return integers.get(name, floats)

    def parts(self) -> Parts:
        return {name: getattr(self, name) for name in self.names}

    def floats(self) -> Any:
        """Return the part whose dtype, device and `requires_grad` are the weight's."""
        return getattr(self, self.float_name)

    def get(self) -> Any:
        """Return the operand, which reads this module's own memory."""
        if self._is_current():
            return self._matrix
        if self._matrix is not None and is_exporting():
            return self._exported(self.parts())
        self._rebuild()
        return self._matrix

    def forward(self, input: Any) -> tuple[Any, Any]:
        """Return the input and the operand. accelerate's hook on this method puts both on its device."""
        if self._ties and not self._first_parameters:
            # accelerate knows a tied parameter by its first address. If that memory were freed, another
            # weight could be read from disk into it, and accelerate would put this one in its place.
            self._first_parameters = [x for x in self._made_of.values() if isinstance(x, nn.Parameter)]
        return input, self.get()

    def placed(self, input: Any) -> Any:
        """Return the operand, through accelerate's hook if there is one."""
        if "forward" not in self.__dict__:
            return self.get()
        operand = self(input)[1]
        self.release()
        return operand

    def set_trainable(self, requires_grad: bool) -> Self:
        return self.requires_grad_(requires_grad) if self.is_trainable else self

    def format_name(self) -> str:
        raise NotImplementedError

    def release(self) -> None:
        """Drop an operand over tensors that have been swapped out, so that their memory is freed."""
        if not self._is_current():
            self._matrix, self._made_of = None, dict.fromkeys(self.names)

    def dense(self) -> Any:
        """Return the weight as a new, contiguous tensor."""
        raise NotImplementedError

    def write(self, dense: Any) -> None:
        """Store a dense matrix in the present parts, or raise an error and leave them as they are."""
        self._check_resident()
        if not self.floats().is_meta:
            with torch.no_grad():
                self._store(dense)

    def alias(self) -> Self:
        """Return a module over the same memory, as `Tensor.detach` does. A later `rebind` won't change it."""
        other = type(self)(self.shape, self._detached_parts())
        other._matrix, other._made_of = self._matrix, self._made_of
        other._hf_hook = getattr(self, "_hf_hook", None)  # for `_check_resident`
        return other

    def holding(self, dense: Any) -> Self:
        """Return a module of this format with new parts, which hold `dense` in its dtype, on its device."""
        self._check_resident()
        if not dense.is_meta:
            self._settings(self.parts())  # a blank weight has no format to give
        other = copy.deepcopy(type(self)(self.shape, self._detached_parts()))
        other.to(dense.device, dense.dtype).write(dense)
        return other

    def rebind(self, source: Self) -> None:
        """Take another module's memory, as an assignment to `Tensor.data` does."""
        self._check_resident()
        if not self.shares_memory_with(source):
            for name, x in source.parts().items():
                if name in self._parameters and self._parameters[name].is_meta == x.is_meta:
                    own = self._parameters[name]  # an optimizer may hold it
                    if own.shape != x.shape:
                        own.grad = None
                    own.data = x.data
                else:
                    setattr(self, name, x)
            self._refresh()

    def tied(self) -> Self:
        """Return a module that shares the parts, and goes on sharing them after `to` and after loading.

        One module for both layers would break `functional_call`, which restores a shared module wrongly.
        """
        self._check_resident()
        other = type(self)(self.shape, self.parts())
        self._ties = [*self.ties(), other]
        self._update_ties()
        return other

    def ties(self) -> Sequence[Weight]:
        """Return the modules that share these parts, including this one."""
        return self._ties or [self]

    def shares_memory_with(self, other: Weight) -> bool:
        mine, theirs = self.floats(), other.floats()
        return mine is theirs or (mine.data_ptr() != 0 and mine.data_ptr() == theirs.data_ptr())

    def _detached_parts(self) -> Parts:
        return {
            name: nn.Parameter(x.detach(), requires_grad=False) if name == "values" else x
            for name, x in self.parts().items()
        }

    def _check_resident(self) -> None:
        if is_offloaded(self):
            raise RuntimeError(
                "this weight is offloaded, so a change to it would be lost. Change it before you offload it."
            )

    def _is_current(self) -> bool:
        """Return whether the operand reads the present parts, which offloading and `functional_call` swap.

        Every call asks, so this avoids `nn.Module.__getattr__` for the parts that are buffers.
        """
        held = self._buffers
        for name, x in self._made_of.items():
            if (held[name] if name in held else getattr(self, name)) is not x:
                return False
        return True

    def _store(self, dense: Any) -> None:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return "" if self._matrix is None else repr(self._matrix)

    @staticmethod
    def _parts_of(matrix: Any) -> Parts:
        raise NotImplementedError

    def _checked(self, parts: Parts) -> Parts:
        """Check parts that were loaded from a file, and return them as `_over` takes them."""
        raise NotImplementedError

    def _over(self, parts: Parts) -> Any:
        """Return the operand that reads these tensors in place."""
        raise NotImplementedError

    def _exported(self, parts: Parts) -> Any:
        """Return the operand over `torch.export`'s fake tensors, which have no values to check."""
        raise NotImplementedError

    def _settings(self, parts: Parts) -> list[int]:
        """Check the shape in "form", and return the integers after it, such as the bits and the group."""
        form = parts["form"]
        if form.is_meta or not form.numel():
            raise ValueError("this weight has no values yet. Load a state_dict.")
        if form.dtype != torch.int64 or form.ndim != 1:
            raise TypeError(f"form must be a vector of int64, not {form.dtype} of shape {tuple(form.shape)}")
        numbers: list[int] = form.tolist()
        if tuple(numbers[:2]) != (shape := rows_and_columns(self.shape)):
            raise ValueError(f"its shape is {tuple(numbers[:2])}, and the layer's is {shape}")
        return numbers[2:]

    def _rebuild(self) -> None:
        parts = self.parts()
        with torch.inference_mode(False), torch.no_grad():  # a later call may need gradients
            self._matrix = self._over(parts)
        self._made_of = parts

    def _refresh(self) -> None:
        """Rebuild the operand now, since a call in a CUDA graph can't wait for the GPU.

        Any error is left for the next call to report.
        """
        self._made_of = dict.fromkeys(self.names)
        try:
            self._rebuild()
        except (TypeError, ValueError):
            self._matrix = None
        self._update_ties()

    def _update_ties(self) -> None:
        for other in self._ties:
            other._parameters.update(self._parameters)
            other._buffers.update(self._buffers)
            other.__dict__.update({name: vars(self)[name] for name in _SHARED if name in vars(self)})

    def _apply(self, function: Callable[[Any], Any], recurse: bool = True) -> Self:
        super()._apply(function, recurse)
        self._refresh()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_matrix": None, "_made_of": {}, "_first_parameters": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_ties": ()})  # the others may not have their state yet
        self._refresh()
        self._ties = state.get("_ties", ())

    def check(self) -> None:
        """Check parts that a loader has assigned directly, as `load_state_dict` would."""
        self._checked(self.parts())
        self._refresh()

    def become(self, kind: type[Weight], parts: Parts) -> None:
        """Change to the class `kind`, with blank parts shaped like `parts`, which are checked first. Ties
        remain.
        """
        self._check_resident()
        floats = self.floats()
        blank = kind.blank(floats.new_empty(()).expand(self.shape), {x: y.shape for x, y in parts.items()})
        blank._checked(parts)
        for tie in self.ties():
            tie.__class__, tie._buffers, tie._parameters = kind, dict(blank._buffers), {}
            tie._matrix, tie._made_of = None, dict.fromkeys(kind.names)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *more: Any) -> None:
        given = {name: state[prefix + name] for name in self.names if prefix + name in state}
        if given:
            try:
                if not all(isinstance(x, torch.Tensor) for x in given.values()):
                    raise TypeError("its parts must be tensors")
                parts = {name: given.get(name, getattr(self, name)).detach() for name in self.names}
                parts = self._checked(parts)
            except (TypeError, ValueError) as error:
                more[-1].append(f'While loading "{prefix[:-1]}": {error}')
                return
            state = {**state, **{prefix + name: parts[name] for name in given}}
            for name in given:
                if (own := getattr(self, name)).shape != parts[name].shape:
                    own.grad, own.data = None, own.new_empty(parts[name].shape)  # an optimizer may hold it
        super()._load_from_state_dict(state, prefix, *more)
        self._refresh()
