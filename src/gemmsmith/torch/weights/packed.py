"""A QuantizedWeight as a module."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gemmsmith.api.products import matmul
from gemmsmith.api.quantized_weight import QuantizedWeight, quantization_of
from gemmsmith.arrays import numpy_dtype
from gemmsmith.core.problem import VECTOR_BYTES
from gemmsmith.kernels import round_up
from gemmsmith.torch.weights.base import Parts, Weight
from gemmsmith.torch.weights.repacking import requantize

_FORM_BYTES = 512  # a fixed size lets a weight on the meta device stand in for any of its format
_FIELDS = "format", "shape", "block", "dtype", "extras", "activations"
_DTYPES = {name: getattr(torch, name) for name in ("uint8", "int32", "float16", "bfloat16", "float32")}

Places = dict[str, tuple[slice, Any, tuple[int, ...]]]  # each array's bytes, dtype and shape


class PackedWeight(Weight):
    """Its parts are bytes, so that neither `half()` nor a loader can round the checkpoint's scales.

    `scales` has all the arrays but the codes, one after another, and `form` describes them in JSON.
    `unit` is the number 1. It is the only float, so it follows the model's dtype.
    """

    names, float_name = ("codes", "scales", "form", "unit"), "unit"

    @staticmethod
    def parts_over(matrix: QuantizedWeight, dtype: Any) -> Parts:
        """Return parts that share the matrix's codes, for a model of `dtype`."""
        form, arrays = _form_of(matrix), matrix.arrays
        codes, places = arrays.pop("codes"), _places_for(form)
        text = json.dumps(form, separators=(",", ":")).encode().ljust(_FORM_BYTES)
        parts = {
            "codes": codes,
            "scales": codes.new_zeros(_size(places)),
            "form": torch.frombuffer(bytearray(text), dtype=torch.uint8).to(codes.device, copy=True),
            "unit": codes.new_ones(1, dtype=dtype),
        }
        views = _arrays(parts, places)
        for name, x in arrays.items():
            views[name].copy_(x)
        return parts

    @staticmethod
    def shapes_for(shape: Sequence[int], sample: QuantizedWeight) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the parts for a weight that has the format of `sample`."""
        form: dict[str, Any] = _form_of(sample) | {"shape": shape}
        codes = quantization_of(*(form[key] for key in _FIELDS)).array_shapes["codes"]
        return {"codes": codes, "scales": (_size(_places_for(form)),), "form": (_FORM_BYTES,), "unit": (1,)}

    @classmethod
    def _blank_dtype(cls, name: str, floats: Any) -> Any:
        return floats if name == "unit" else torch.uint8

    def format_name(self) -> str:
        return "packed" if self._matrix is None else str(self._matrix.format)

    @staticmethod
    def _parts_of(matrix: QuantizedWeight) -> Parts:
        if matrix.metadata["transposed"]:
            raise ValueError("a layer takes a QuantizedWeight whose rows are its outputs, not a transpose")
        if not isinstance(matrix.dtype, torch.dtype):
            matrix = matrix.to(torch.empty(0, device="cpu"))
        parts = PackedWeight.parts_over(matrix, matrix.dtype)
        return parts | {"codes": parts["codes"].clone()}

    def _settings(self, parts: Parts) -> Any:
        """Check "form", and return what it says."""
        if (text := parts["form"]).is_meta or not text.numel():
            raise ValueError("this weight has no values yet. Load a state_dict.")
        try:
            form = json.loads(bytes(text.tolist()))
            shape, _ = tuple(form["shape"]), _places_for(form)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"form doesn't describe a quantized weight: {error}") from None
        if shape != self.shape:
            raise ValueError(f"its shape is {shape}, and the layer's is {self.shape}")
        return form

    def _rebuild(self) -> None:
        for name in ("codes", "scales"):  # a loader may hand over a view of its file
            x = self._buffers.get(name)
            if type(x) is torch.Tensor and (x.data_ptr() % VECTOR_BYTES or x.storage_offset() % VECTOR_BYTES):
                self._buffers[name] = x.clone()
        super()._rebuild()

    def _over(self, parts: Parts) -> QuantizedWeight:
        form = self._settings(parts)
        return QuantizedWeight.from_arrays(form, _arrays(parts, _places_for(form)))

    def _exported(self, parts: Parts) -> Any:
        return self._matrix.with_arrays(_arrays(parts, _places_for(_form_of(self._matrix))))

    def _checked(self, parts: Parts) -> Parts:
        arrays = self._over(parts | {"scales": parts["scales"].clone()}).arrays
        if not all(x.isfinite().all() for x in arrays.values() if x.is_floating_point()):
            raise ValueError("the scales must be finite")
        places = arrays.get("places")  # the kernels index with these
        if places is not None and (places.sort().values != torch.arange(self.shape[-1]).to(places)).any():
            raise ValueError("its order must hold each column once")
        if not parts["unit"].is_floating_point() or parts["unit"].shape != (1,):
            raise ValueError("unit must be one float")
        return parts

    def dense(self) -> Any:
        unit = self.unit
        if unit.is_meta:
            return unit.new_empty(self.shape)
        if torch.compiler.is_compiling():  # a graph can hold a product, but no `dequantize`
            return matmul(self.get(), torch.eye(self.shape[-1], device=unit.device)).to(unit.dtype)
        return self.get().dequantize(torch.float32 if unit.dtype == torch.float64 else unit.dtype).to(unit)

    def _store(self, dense: Any) -> None:
        if not dense.isfinite().all():
            raise ValueError("non-finite weights can't be quantized")
        matrix = self.get()
        olds = [matrix[i] for i in range(len(dense))] if dense.ndim == 3 else [matrix]
        news = [requantize(old, x) for old, x in zip(olds, dense.reshape(-1, *self.shape[-2:]), strict=True)]
        for old, new in zip(olds, news, strict=True):
            for name, x in old.arrays.items():
                x.copy_(new.arrays[name])


def _form_of(matrix: QuantizedWeight) -> dict[str, Any]:
    dtypes = {name: numpy_dtype(x.dtype).name for name, x in matrix.arrays.items() if name != "codes"}
    return {key: matrix.metadata[key] for key in _FIELDS} | {"dtypes": dtypes}


def _places_for(form: Mapping[str, Any]) -> Places:
    places, start = {}, 0
    for name, shape in quantization_of(*(form[key] for key in _FIELDS)).array_shapes.items():
        if name != "codes":
            dtype = _DTYPES[form["dtypes"][name]]
            end = start + math.prod(shape) * dtype.itemsize
            places[name], start = (slice(start, end), dtype, shape), round_up(end, VECTOR_BYTES)
    return places


def _size(places: Places) -> int:
    return max(int(where.stop) for where, _, _ in places.values())


def _arrays(parts: Parts, places: Places) -> dict[str, Any]:
    scales = parts["scales"]
    if scales.dtype != torch.uint8 or scales.shape != (_size(places),):
        raise ValueError(
            f"scales must be {_size(places):,} bytes, not {scales.dtype} of {tuple(scales.shape)}"
        )
    views = {name: scales[where].view(dtype).view(shape) for name, (where, dtype, shape) in places.items()}
    return {"codes": parts["codes"], **views}
