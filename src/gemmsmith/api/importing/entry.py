"""import_weight: a checkpoint's tensors as a QuantizedWeight."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from gemmsmith.api.importing import bitsandbytes, floats, integers
from gemmsmith.api.importing.tensors import Arguments, is_array
from gemmsmith.api.quantized_weight import QuantizedWeight
from gemmsmith.api.transfers import detached, library_for, view_of
from gemmsmith.frontends.compiling import dynamo, under_dynamo

# These say how to quantize the activations with a fixed scale. They don't change what the weight means.
ACTIVATION_SCALES = (
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "activation_scale"),
    *("output_scale", "output_zero_point"),
)
_ON_ANY_DEVICE = "weight_shape", "quant_state"


def import_weight(
    format: str, /, *, dtype: Any = None, activations: str | None = None, **tensors: Any
) -> QuantizedWeight:
    """Return one layer of a checkpoint as a weight of [n, k], with no rounding.

    `format` is "awq", "gptq", "compressed-tensors", "fp8", "mxfp4", "nvfp4" or "nf4". The tensors have their
    names in the checkpoint, and docs/checkpoints.md lists them. With one more axis in front they are a stack
    of experts. The weight has its own copy of them, in their library and on their device.
    """
    if under_dynamo():
        given = {"dtype": dtype, "activations": activations, **tensors}
        return dynamo().call_eagerly(import_weight, format, **given)  # type: ignore[no-any-return]
    if not isinstance(format, str) or format not in _READERS:
        raise ValueError(
            f"import_weight reads {', '.join(map(repr, _READERS))}, and not the format {format!r}"
        )
    named = {_short(format, name): detached(x) for name, x in tensors.items() if x is not None}
    named = {name: x for name, x in named.items() if name not in ACTIVATION_SCALES}
    reader = _READERS[format](named)
    _check_names(format, reader, named)
    try:
        _check_devices(named)
        arguments = reader(**named)
        if dtype is not None:
            arguments["dtype"] = dtype
        return QuantizedWeight(**arguments, activations=activations)
    except (TypeError, ValueError) as error:
        raise type(error)(f"this {format} weight can't be read: {error}") from None


def _compressed_tensors(named: dict[str, Any]) -> Callable[..., Arguments]:
    """Return the reader for one of compressed-tensors' formats, which the tensors' types tell apart."""
    codes, scales = named.get("weight_packed", named.get("weight")), named.get("weight_scale")
    if "weight_packed" not in named:
        return floats.read_bytes
    if not is_array(codes) or not is_array(scales) or view_of(codes).dtype.itemsize != 1:
        return integers.read_pack_quantized
    is_nvfp4 = "weight_global_scale" in named or "e4m3" in view_of(scales).dtype.name
    return floats.read_compressed_nvfp4 if is_nvfp4 else floats.read_compressed_mxfp4


_READERS: dict[str, Callable[[dict[str, Any]], Callable[..., Arguments]]] = {
    "awq": lambda named: integers.read_awq,
    "gptq": lambda named: integers.read_gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": lambda named: floats.read_bytes if "weight_scale" in named else floats.read_fp8_blocks,
    "mxfp4": lambda named: floats.read_compressed_mxfp4 if "weight_scale" in named else floats.read_mxfp4,
    "nvfp4": lambda named: floats.read_compressed_nvfp4 if "weight_packed" in named else floats.read_nvfp4,
    "nf4": lambda named: bitsandbytes.read_nf4,
}


def _short(format: str, name: str) -> str:
    """Return a tensor's name without what the checkpoint puts around it."""
    if format == "nf4":
        return name.removeprefix("weight.").partition(".bitsandbytes__")[0]
    return name.rpartition("_")[2] if format == "mxfp4" and name.endswith(("_blocks", "_scales")) else name


def _check_names(format: str, reader: Callable[..., Arguments], named: dict[str, Any]) -> None:
    parameters = inspect.signature(reader).parameters
    needed = [name for name, x in parameters.items() if x.default is x.empty]
    missing, unknown = [x for x in needed if x not in named], [x for x in named if x not in parameters]
    if missing or unknown:
        faults = [f"{x} is missing" for x in missing] + [f"{x} is unknown" for x in unknown]
        optional = ", ".join(x for x in parameters if x not in needed) or "nothing more"
        raise TypeError(
            f"a weight in {format} needs {', '.join(needed)}, and may have {optional}. "
            f"Here {' and '.join(faults)}."
        )


def _check_devices(named: dict[str, Any]) -> None:
    arrays = {name: x for name, x in named.items() if is_array(x) and name not in _ON_ANY_DEVICE}
    places = {name: (library_for(x), view_of(x).device) for name, x in arrays.items()}
    first = next(iter(places), "")
    for name, place in places.items():
        if place != places[first]:
            raise ValueError(f"{first} and {name} must be of one library, and on one device")
