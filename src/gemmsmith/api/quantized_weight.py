"""QuantizedWeight: a weight, or a stack of experts, in one of the formats that checkpoints use."""

from __future__ import annotations

import dataclasses
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from gemmsmith.api.codebook import decoded_copy, float_dtype
from gemmsmith.api.repacking import (
    copy_of,
    natural_codes,
    new_array,
    one_to_a_byte,
    repacked_codes,
    two_to_a_byte,
    viewed_as,
)
from gemmsmith.api.transfers import array_of, detached, library_for, placed, to_host, view_of
from gemmsmith.arrays import CPU, numpy_dtype
from gemmsmith.core.call import Formatted, Operand, Part
from gemmsmith.core.view import transposed_axes
from gemmsmith.formats.layouts import MOST_ROWS
from gemmsmith.formats.quantization import BITS, EXACT, NF4, Quantization
from gemmsmith.frontends.compiling import dynamo, under_dynamo
from gemmsmith.lang.types import BF16, E4M3, F16, F32, I8, I32, U8, DType
from gemmsmith.runtime.context import current

_new: Any = tuple.__new__  # builds a named tuple in half the time that its constructor takes
_NESTED = "scale_table", "outer_scales", "scale_offset"
_SHARED = "table", "scale_table"  # all the experts of a stack share these arrays
# The sets of further arrays that each format can have, beside "places"
_EXTRAS: dict[str, list[tuple[str, ...]]] = {
    "int4": [(), ("zero_points",)],
    "int8": [(), ("zero_points",)],
    "fp8": [()],
    "mxfp4": [()],
    "nvfp4": [(), ("tensor_scale",), ("tensor_divisor",)],
    "nf4": [("table",), ("table", *_NESTED)],
}


class QuantizedWeight(Formatted):
    """A weight of [n, k], or a stack of [g, n, k], whose elements are a code's value times a block's scale.

    `codes` has the weight's shape. With `packed=True`, each byte instead holds two 4-bit codes, the first in
    its low bits. `block` gives the rows and columns that share an element of `scales`, and None there means
    the whole axis. The arrays are copied into the order that the kernels read. docs/quantized.md describes
    the other arguments.
    """

    attributes = "dtype", "_codes", "_others", "_transposed", "_form"

    def __init__(
        self,
        format: str,
        codes: Any,
        scales: Any,
        *,
        block: Sequence[int | None],
        dtype: Any = None,
        packed: bool = False,
        zero_points: Any = None,
        tensor_scale: Any = None,
        tensor_divisor: Any = None,
        table: Any = None,
        nested: Sequence[Any] | None = None,
        order: Any = None,
        activations: str | None = None,
    ) -> None:
        check_format(format)
        codes = _as_codes(format, detached(codes), "codes")
        if packed and BITS[format] != 4:
            raise ValueError(f"packed=True is for 4-bit codes, and {format} has 8 bits")
        _check_codes(format, codes, "codes", is_packed=packed)
        scales = _as_scales(format, _beside(scales, codes, "scales"), is_nested=nested is not None)
        table = NF4 if table is None and format == "nf4" else table
        numbers = {"tensor_scale": tensor_scale, "tensor_divisor": tensor_divisor, "table": table}
        numbers |= dict(zip(_NESTED, nested, strict=True)) if nested is not None else {}
        given = {"zero_points": zero_points, **numbers, "places": order}
        if dtype is None:
            dtype = scales.dtype if view_of(scales).dtype in (F16, BF16) else BF16
        shape = (*codes.shape[:-1], codes.shape[-1] * 2) if packed else codes.shape
        extras = [name for name, x in given.items() if x is not None]
        form = quantization_of(format, shape, block, dtype, extras, activations)
        if activations:  # the fp8 tensor cores' main loop reads float32
            scales = placed(to_host(scales).astype(F32), codes)
        arrays = {"scales": copy_of(_for_blocks(scales, form, "scales"))}
        if "largest_scale" in form.array_names:
            arrays["largest_scale"] = placed(_largest_scales(arrays["scales"], form), codes)
        if zero_points is not None:
            zeros = _as_codes(format, _beside(zero_points, codes, "zero_points"), "zero_points")
            _check_codes(format, zeros, "zero_points", is_packed=False)
            zeros = _for_blocks(zeros, form, "zero_points")
            arrays["zero_points"] = two_to_a_byte(zeros) if form.bits == 4 else copy_of(zeros)
        for name, x in numbers.items():
            if x is not None:
                arrays[name] = placed(_floats(x, form.array_shapes[name], name), codes)
        if order is not None:
            order = _checked_order(order, form)
            arrays["places"] = placed(order.argsort().astype(I32).reshape(form.array_shapes["places"]), codes)
            order = placed(order, codes)
        arrays["codes"] = repacked_codes(form, codes, order, is_packed=packed)
        self._hold(form, arrays, transposed=False)

    @classmethod
    def from_arrays(cls, metadata: Mapping[str, Any], arrays: Mapping[str, Any]) -> Self:
        """Return the weight that has this `metadata` and these `arrays`, which are used in place."""
        keys = "format", "shape", "block", "dtype", "extras", "activations"
        if missing := [key for key in keys if key not in metadata]:
            raise ValueError(f"a QuantizedWeight's metadata lacks {', '.join(missing)}")
        form = quantization_of(*(metadata[key] for key in keys))
        _check_arrays(form, arrays)
        weight = object.__new__(cls)
        weight._hold(form, arrays, transposed=bool(metadata.get("transposed")))
        return weight

    def _hold(self, form: Quantization, arrays: Mapping[str, Any], *, transposed: bool) -> None:
        self._codes, self._others = arrays["codes"], tuple([arrays[x] for x in form.array_names[1:]])
        self._form, self._transposed = form, transposed
        is_tensor = type(self._codes.dtype).__module__ == "torch"
        self.dtype = getattr(sys.modules["torch"], form.dtype) if is_tensor else numpy_dtype(form.dtype)

    @property
    def metadata(self) -> dict[str, Any]:
        """Everything about the weight except its arrays, as data that JSON can hold."""
        return dataclasses.asdict(self._form) | {"transposed": self._transposed}

    @property
    def arrays(self) -> dict[str, Any]:
        """The stored arrays by name. Each is contiguous, and of bytes, int32 or floats."""
        return self._form.named((self._codes, *self._others))

    def with_arrays(self, arrays: Mapping[str, Any]) -> Self:
        return self.from_arrays(self.metadata, arrays)

    def unpacked(self) -> dict[str, Any]:
        """Return the keywords from which the constructor makes this weight, before any transposition."""
        form, arrays = self._form, self.arrays
        codes, found = natural_codes(form, arrays.pop("codes")), self.metadata
        if (places := arrays.pop("places", None)) is not None:
            rows = zip(codes, places, strict=True) if self.ndim == 3 else [(codes, places)]
            codes, arrays["order"] = new_array(form.shape, U8, codes), places.argsort()
            for target, (source, columns) in zip(codes if self.ndim == 3 else [codes], rows, strict=True):
                target[...] = source[:, columns]
        if "zero_points" in arrays:
            arrays["zero_points"] = self._zero_points().swapaxes(-1, -2)
        arrays.pop("largest_scale", None)
        if "scale_table" in arrays:
            arrays["nested"] = tuple([arrays.pop(name) for name in _NESTED])
        arrays |= {"codes": codes, "scales": arrays["scales"].swapaxes(-1, -2)}
        return {key: found[key] for key in ("format", "block", "dtype", "activations")} | arrays

    def _zero_points(self) -> Any:
        zeros = self.arrays["zero_points"]
        return one_to_a_byte(zeros, self._form.blocks[0]) if self._form.bits == 4 else zeros

    @property
    def format(self) -> str:
        return self._form.format

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns of the untransposed weight that share a scale."""
        return self._form.block

    @property
    def activations(self) -> str | None:
        return self._form.activations

    @property
    def shape(self) -> tuple[int, ...]:
        return transposed_axes(self._form.shape, 1) if self._transposed else self._form.shape

    @property
    def ndim(self) -> int:
        return len(self._form.shape)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * numpy_dtype(x.dtype).itemsize for x in self.arrays.values())

    @property
    def mT(self) -> Self:  # noqa: N802
        """The transpose of each matrix, which shares this weight's arrays."""
        return self.replaced(_transposed=not self._transposed)

    T = mT

    def __repr__(self) -> str:
        more = f", activations={self.activations!r}" if self.activations else ""
        sizes = f"shape={self.shape}, block={self.block}"
        return f"QuantizedWeight({self.format!r}, {sizes}, dtype={self._form.dtype}{more})"

    def as_operand(self) -> Operand:
        encoding = _new(Part, (self._form, self._others, ()))
        return _new(Operand, (self._codes, self._transposed, None, encoding, None))  # type: ignore[no-any-return]

    def dequantize(self, dtype: Any = None) -> Any:
        """Return the dense weight: each value times its scale in float32, rounded to `dtype`."""
        if under_dynamo():
            return dynamo().call_eagerly(QuantizedWeight.dequantize, self, dtype)
        if self._transposed:
            return self.mT.dequantize(dtype).swapaxes(-1, -2)
        dtype = float_dtype(self.dtype if dtype is None else dtype, "dtype")
        if 0 in self.shape or (view_of(self._codes).device == CPU and current.get().simulator is None):
            dense = self._form.read([to_host(x) for x in self.arrays.values()], F32)
            with np.errstate(over="ignore"):
                return placed(dense.astype(dtype, copy=False).reshape(self.shape), self._codes)
        form = dataclasses.replace(self._form, activations=self.activations and EXACT)
        return decoded_copy(self.replaced(_form=form), F32, dtype)

    def to(self, like: Any) -> Self:
        """Return a copy with the library and the device of `like`, which is an array or another weight."""
        like = array_of(like)
        return self.with_arrays({name: placed(to_host(x), like) for name, x in self.arrays.items()})

    def __getitem__(self, index: Any) -> Self:
        """Return an expert, a slice of the experts, or a slice of each matrix's rows, as in `w[:, ::2]`."""
        keys = index if isinstance(index, tuple) else (index,)
        if self.ndim == 3 and len(keys) == 1:
            return self._experts(keys[0])
        if self._transposed or len(keys) != self.ndim - 1 or not isinstance(keys[-1], slice):
            raise IndexError("a QuantizedWeight takes an index of its experts, and a slice of its rows")
        return (self._experts(keys[0]) if self.ndim == 3 else self)._rows(keys[-1])

    def _experts(self, key: Any) -> Self:
        key = key if isinstance(key, slice) else operator.index(key)
        is_strided = isinstance(key, slice) and key.step not in (None, 1)
        arrays = {
            name: x if name in _SHARED else copy_of(x[key]) if is_strided else x[key]
            for name, x in self.arrays.items()
        }
        shape = *arrays["codes"].shape[:-1], self._form.shape[-1]
        return self.from_arrays(self.metadata | {"shape": shape}, arrays)

    def _rows(self, key: slice) -> Self:
        form, arrays = self._form, self.arrays
        n, height = form.shape[-2], form.block[0]
        rows = np.arange(n)[key]
        is_aligned = len(rows) > 0 and key.step in (None, 1) and (rows[0] % height == 0 or height == n)
        blocks = placed(rows[:: height if is_aligned else 1] // height, self._codes)
        extras = [name for name in form.extras if name not in _NESTED]
        if "scale_table" in arrays:  # outer scales follow the order of the whole matrix
            scales = form.float_scales({name: to_host(x) for name, x in arrays.items() if name != "codes"})
            arrays["scales"] = placed(scales.reshape(form.array_shapes["scales"]), self._codes)
        arrays["codes"] = copy_of(arrays["codes"][..., placed(rows, self._codes), :])
        arrays["scales"] = copy_of(arrays["scales"][..., blocks])
        if "zero_points" in arrays:
            zeros = self._zero_points()[..., blocks]
            arrays["zero_points"] = two_to_a_byte(zeros) if form.bits == 4 else copy_of(zeros)
        shape, block = (
            (*form.shape[:-2], len(rows), form.shape[-1]),
            (height if is_aligned else 1, form.block[1]),
        )
        metadata = self.metadata | {"shape": shape, "block": block, "extras": extras}
        return self.from_arrays(metadata, {name: x for name, x in arrays.items() if name not in _NESTED})


def check_format(format: Any) -> None:
    if not isinstance(format, str) or format not in BITS:
        raise ValueError(f"format must be one of {', '.join(map(repr, BITS))}, not {format!r}")


def quantization_of(
    format: str,
    shape: Sequence[int],
    block: Sequence[int | None],
    dtype: Any,
    extras: Sequence[str],
    activations: str | None,
) -> Quantization:
    check_format(format)
    sizes = tuple(map(operator.index, shape))
    if len(sizes) not in (2, 3) or min(sizes) < 0 or max(math.prod(sizes[:-1]), sizes[-1]) > MOST_ROWS:
        raise ValueError(
            f"a QuantizedWeight is [n, k] or [g, n, k], with up to {MOST_ROWS:,} columns and as many rows "
            f"in all, not {sizes}"
        )
    n, k = (max(size, 1) for size in sizes[-2:])
    if not isinstance(block, Sequence) or len(block) != 2:
        raise ValueError(f"block must be the rows and the columns that share a scale, not {block!r}")
    rows, cols = (whole if x is None else operator.index(x) for x, whole in zip(block, (n, k), strict=True))
    if rows < 1 or cols < 1 or (cols % 16 and cols < k):
        raise ValueError(
            f"a block has 1 or more rows, and a multiple of 16 columns or all {k}, not {rows} by {cols}"
        )
    if tuple([x for x in extras if x != "places"]) not in _EXTRAS[format]:
        allowed = " or ".join(" and ".join(x) or "nothing" for x in _EXTRAS[format])
        raise ValueError(f"beside codes and scales, {format} takes {allowed}, not {' and '.join(extras)}")
    if activations not in (None, "fp8") or (activations and format != "fp8"):
        raise ValueError(f"activations is None, or 'fp8' for fp8 weights, not {activations!r} for {format}")
    if (count := math.prod(sizes[:-2]) * -(-n // rows) * -(-k // cols)) > 2**30:
        raise ValueError(f"a QuantizedWeight has up to {2**30:,} scales, not {count:,}. Split it.")
    block = rows if rows == 128 else min(rows, n), k if cols % 16 or cols > MOST_ROWS else cols
    return Quantization(format, sizes, block, float_dtype(dtype, "dtype").name, tuple(extras), activations)


def _stored_dtypes(form: Quantization, name: str) -> tuple[DType, ...]:
    if name == "scales":
        return (
            (U8,) if form.format in ("mxfp4", "nvfp4") or "scale_table" in form.extras else (F16, BF16, F32)
        )
    return ({"codes": U8, "zero_points": U8, "places": I32}.get(name, F32),)


def _check_arrays(form: Quantization, arrays: Mapping[str, Any]) -> None:
    if set(arrays) != set(form.array_names):
        raise ValueError(f"this weight's arrays are {', '.join(form.array_names)}, not {', '.join(arrays)}")
    for name, shape in form.array_shapes.items():
        x, dtypes = arrays[name], _stored_dtypes(form, name)
        if tuple(x.shape) != shape or numpy_dtype(x.dtype) not in dtypes:
            raise ValueError(
                f"for {form.format} of shape {form.shape}, {name} must be {' or '.join(map(str, dtypes))} of "
                f"shape {shape}, not {x.dtype} of shape {tuple(x.shape)}"
            )


def _beside(x: Any, codes: Any, name: str) -> Any:
    x = detached(x)
    if library_for(x) is not library_for(codes) or view_of(x).device != view_of(codes).device:
        raise ValueError(f"{name} must be of the same library as the codes, and on their device")
    return x


def _as_codes(format: str, x: Any, name: str) -> Any:
    """Return unsigned bytes. A signed int8 code becomes that number plus 128."""
    dtype, other = view_of(x).dtype, {"int8": I8, "fp8": E4M3}.get(format, U8)
    if dtype not in (U8, other):
        allowed = " or ".join(map(str, dict.fromkeys((other, U8))))
        raise TypeError(f"{name} for {format} must be {allowed}, not {dtype}")
    return x if dtype == U8 else viewed_as(x, U8) ^ 128 if dtype == I8 else viewed_as(x, U8)


def _check_codes(format: str, codes: Any, name: str, *, is_packed: bool) -> None:
    if 0 in codes.shape or is_packed or format == "int8":
        return
    if format == "fp8" and (int(codes.max()) == 255 or int(viewed_as(codes, I8).max()) == 127):
        raise ValueError("these fp8 codes hold NaN, which a QuantizedWeight can't. Replace it first.")
    if format != "fp8" and (most := int(codes.max())) > 15:
        raise ValueError(f"{name} for {format} run from 0 to 15, and one of these is {most}")


def _as_scales(format: str, scales: Any, *, is_nested: bool) -> Any:
    dtype, names = view_of(scales).dtype, ["float16", "bfloat16", "float32"]
    if format in ("mxfp4", "nvfp4") or is_nested:
        names = ["uint8", *{"mxfp4": ["float8_e8m0fnu"], "nvfp4": [E4M3.name]}.get(format, [])]
    if dtype.name not in names:
        raise TypeError(f"scales for {format} must be {' or '.join(names)}, not {dtype}")
    return viewed_as(scales, U8) if dtype.itemsize == 1 else scales


def _for_blocks(x: Any, form: Quantization, name: str) -> Any:
    """Return an array that has a number for each block, with K as its outer axis."""
    wanted = (*form.shape[:-2], *form.blocks)
    if [size for size in x.shape if size != 1] != [size for size in wanted if size != 1]:
        raise ValueError(
            f"a weight of shape {form.shape} in blocks of {form.block[0]} by {form.block[1]} has {name} of "
            f"shape {wanted}, not {tuple(x.shape)}"
        )
    return x.reshape(wanted).swapaxes(-1, -2)


def _largest_scales(scales: Any, form: Quantization) -> Any:
    each = scales.reshape(math.prod(form.shape[:-2]), math.prod(form.blocks))
    if form.format == "mxfp4":
        largest = [2.0 ** (min(int(x.max()), 254) - 127) if len(x) else 0 for x in each]
    else:
        largest = np.fmax.reduce(abs(to_host(each).astype(F32)), axis=1, initial=0).tolist()
    return np.array(largest, F32).reshape(form.array_shapes["largest_scale"])


def _on_host(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, int | float | np.generic | Sequence) else to_host(x)


def _floats(x: Any, shape: tuple[int, ...], name: str) -> Any:
    values = _on_host(x).astype(F32)
    if values.size == 1 and shape[-1] == 1:  # all the experts share it
        return np.full(shape, values.item(), F32)
    if values.size != math.prod(shape):
        raise ValueError(f"{name} must have {math.prod(shape)} values, not the shape {values.shape}")
    return values.reshape(shape)


def _checked_order(order: Any, form: Quantization) -> Any:
    """Check that `order` is a permutation of the columns, and return it with a row for each matrix."""
    order, (*stack, _, k) = _on_host(order), form.shape
    if order.dtype.kind not in "iu" or order.shape not in ((k,), (*stack, k)):
        raise ValueError(f"order must be integers of shape {(*stack, k)}, not {order.dtype} of {order.shape}")
    if (np.sort(order) != np.arange(k)).any():
        raise ValueError(f"order must hold each column from 0 to {k - 1} once")
    return np.broadcast_to(order, (math.prod(stack), k)).astype(np.int64)
