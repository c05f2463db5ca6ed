"""Other projects' quantization methods: what a checkpoint's config says about reading each layer.

A checkpoint that asks for fp8 activations gets them, with the scales that our kernel finds for each token or
block. Those also replace a static scale, which would clip the outliers that its calibration didn't see.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

Config = Mapping[str, Any]  # a checkpoint's `quantization_config`
Reading = tuple[str, dict[str, Any]]  # the format and the keywords for `gs.import_weight`
Method = Callable[[str], Reading]  # takes a layer's name in the checkpoint

_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"),
)
# With such a setting, a layer's weight is right only together with some other computation. Examples are
# GPTQModel's `rotation` and `adapter`, and compressed-tensors' `transform_config`.
_CHANGES_MEANING = re.compile(
    r"rotat|hadamard|quarot|spinquant|transform(?!er)|pre_quant_scale|adapter|moe_sparsity"
)


def method_for(config: Config) -> Method:
    """Return how to read the checkpoint's layers, or refuse a config that gemmsmith can't follow."""
    name = config.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in config else None)
    name = str(getattr(name, "value", name)).lower()
    if name not in _METHODS:
        raise ValueError(
            f"this checkpoint's quantization method is {name!r}, and gemmsmith reads {', '.join(_METHODS)}"
        )
    for key, value in config.items():
        if _CHANGES_MEANING.search(key) and _is_set(value):
            raise ValueError(
                f"this {name} checkpoint has {key}={value!r:.100}, which gemmsmith doesn't apply. "
                "Its weights would give wrong results without that."
            )
    return _METHODS[name](config)


def _is_set(value: Any) -> bool:
    return any(map(_is_set, value.values())) if isinstance(value, Mapping) else bool(value)


def _require(method: str, key: str, value: Any, *allowed: Any) -> None:
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise ValueError(
            f"this {method} checkpoint has {key}={value!r}, and gemmsmith reads "
            f"{' or '.join(map(repr, allowed))}"
        )


def _awq(config: Config) -> Method:
    _require("AWQ", "version", config.get("version", config.get("format", "gemm")), "gemm")
    _require("AWQ", "bits", config.get("bits", config.get("w_bit", 4)), 4)
    if config.get("backend") == "llm-awq":  # which packs its words in another order
        _require("AWQ", "backend", config["backend"], "autoawq")
    return lambda name: ("awq", {"group_size": config.get("group_size")})


def _gptq(config: Config) -> Method:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    _require("GPTQ", "checkpoint_format", layout, "gptq", "gptq_v2")
    _require("GPTQ", "is_marlin_format", config.get("is_marlin_format", False), False)
    _require("GPTQ", "bits", config.get("bits", 4), 4, 8)
    keywords = {"version": 2 if layout.lower() == "gptq_v2" else 1}
    if not config.get("dynamic"):  # which gives some layers other settings. The tensors tell those.
        keywords |= {key: config[key] for key in ("bits", "group_size", "desc_act") if key in config}
    return lambda name: ("gptq", keywords)


def _fp8(config: Config) -> Method:
    _require("FP8", "fmt", config.get("fmt", "e4m3"), "e4m3")
    return lambda name: ("fp8", {"block": config.get("weight_block_size"), "activations": "fp8"})


def _bitsandbytes(config: Config) -> Method:
    _require("bitsandbytes", "load_in_8bit", config.get("load_in_8bit", False), False)
    return lambda name: ("nf4", {})


def _modelopt(config: Config) -> Method:
    _require("ModelOpt", "quant_algo", algorithm := str(config.get("quant_algo")), "nvfp4", "fp8")
    return lambda name: (algorithm.lower(), {"activations": "fp8"} if algorithm.lower() == "fp8" else {})


def _compressed_tensors(config: Config) -> Method:
    method, schemes = "compressed-tensors", (config.get("config_groups") or {}).items()
    groups = [x if isinstance(x, Mapping) else _preset(name, x) for name, x in schemes]
    _require(
        method, "a sparsity format", (config.get("sparsity_config") or {}).get("format", "dense"), "dense"
    )
    for each in (config, *groups):
        if each.get("format") is not None:
            _require(method, "format", each["format"], *_COMPRESSED_FORMATS)

    def reading(name: str) -> Reading:
        named = [x for x in groups if any(_matches(target, name) for target in x.get("targets", ()))]
        group: Config = next(iter(named + [x for x in groups if "Linear" in x.get("targets", ())]), {})
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
        keywords = {"block": weights.get("block_structure")} if weights.get("strategy") == "block" else {}
        is_in_bytes_or_words = weights.get("type") == "int" or weights.get("num_bits") == 8
        if is_in_bytes_or_words and weights.get("strategy") == "group" and (named or len(groups) == 1):
            keywords["group_size"] = weights.get("group_size")  # shapes don't show a short last group
        if (inputs.get("type"), inputs.get("num_bits")) == ("float", 8):
            keywords["activations"] = "fp8"
        return method, keywords

    return reading


def _preset(name: str, targets: Any) -> Config:
    """A preset's name stands for its settings. The tensors tell all but the type of the activations."""
    is_fp8 = name.upper() in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")
    return {"targets": targets, "input_activations": {"type": "float", "num_bits": 8} if is_fp8 else None}


def _matches(target: str, name: str) -> bool:
    return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name


_METHODS: dict[str, Callable[[Config], Method]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda config: lambda name: ("mxfp4", {}),
}
