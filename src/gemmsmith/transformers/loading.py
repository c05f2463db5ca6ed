"""`from_pretrained`: a dense or quantized checkpoint as a model that runs on gemmsmith."""

from __future__ import annotations

import copy
import json
import os
import re
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from gemmsmith.torch.accounting import shown
from gemmsmith.torch.converting import convert
from gemmsmith.torch.weights.packed import PackedWeight
from gemmsmith.transformers import importer, quantizer
from gemmsmith.transformers.files import QUANTIZED
from gemmsmith.transformers.methods import method_for

_HUB_KEYWORDS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
_MODEL_KEYWORDS = "dtype", "torch_dtype", "attn_implementation", "experts_implementation"


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    model_class: Any = None,
    activations: str | None = "auto",
    **keywords: Any,
) -> Any:
    """Open a checkpoint, and return the model with gemmsmith's layers. Quantized weights stay quantized.

    `model_class` is the one that saved the checkpoint, unless you give another. `activations` is "fp8" or
    None, as in `gs.import_weight`, and "auto" follows the checkpoint. The other keywords, such as `dtype` and
    `device_map`, are those of transformers' `from_pretrained`.
    """
    if activations not in ("auto", "fp8", None):
        raise ValueError(f"activations must be 'auto', 'fp8' or None, not {activations!r}")
    if "quantization_config" in keywords:
        raise TypeError(
            "from_pretrained takes no quantization_config. To quantize a dense model, use `convert`."
        )
    hub = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}
    config, keywords = _config(name_or_folder, keywords)
    source = _take_quantization(config) or _modelopt_config(name_or_folder, hub)
    is_imported = bool(source and source.get("quant_method") != quantizer.METHOD)
    if source and is_imported:
        method_for(source)  # which refuses an unknown one before anything is downloaded
        overrides = {} if activations == "auto" else {"activations": activations}
        source = importer.ImportConfig(source, overrides).to_dict()
    if source:
        config.quantization_config = source

    wants_report = keywords.pop("output_loading_info", False)
    model, report = (model_class or _saved_class(config)).from_pretrained(
        name_or_folder, config=config, output_loading_info=True, **keywords
    )
    unread, missing = sorted(report["unexpected_keys"]), sorted(report["missing_keys"])
    if not source:
        _check_is_dense(unread)
    if is_imported and (needed := importer.keys_that_change_weights(model, unread)):
        raise ValueError(
            f"this checkpoint has {shown(needed)}, which gemmsmith doesn't apply. "
            "Its weights would give wrong results without that."
        )
    # Another class may have a new head, but it shares the numbered layers.
    lacked = [key for key in missing if model_class is None or re.search(r"(layers?|h|blocks?)\.\d", key)]
    if source and lacked:
        raise ValueError(f"this checkpoint lacks {shown(lacked)}")
    if not is_imported and activations != "auto":
        _check_saved_activations(model, activations)
    convert(model)
    return (model, report) if wants_report else model


def _check_saved_activations(model: Any, asked: str | None) -> None:
    """Our own checkpoints aren't repacked, and the order of fp8 codes depends on their activations."""
    for name, x in model.named_modules():
        matrix = x._matrix if isinstance(x, PackedWeight) else None  # an offloaded weight has none
        if matrix is not None and matrix.format == "fp8" and matrix.activations != asked:
            raise ValueError(
                f"gemmsmith saved {name} with activations={matrix.activations!r}, so it can't be opened "
                f"with activations={asked!r}. Leave that out, or open the original checkpoint."
            )


def _check_is_dense(unread: list[str]) -> None:
    """Refuse quantized tensors that weren't read. transformers would log them and use random weights."""
    if theirs := list(filter(QUANTIZED.search, unread)):
        raise ValueError(f"this checkpoint has {shown(theirs)}, and its config has no quantization_config")
    if ours := list(filter(quantizer.PART.search, unread)):
        raise ValueError(
            f"this checkpoint has {shown(ours)}, and its config doesn't list those layers, as gemmsmith "
            "0.3.0 didn't. Build the model, `convert` it as before, and use `load_state_dict`."
        )


def _config(name_or_folder: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the model's config, and the keywords that weren't settings for it."""
    given = keywords.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), keywords
    for_config = {key: x for key, x in keywords.items() if key not in _MODEL_KEYWORDS}
    config, unused = transformers.AutoConfig.from_pretrained(
        given or name_or_folder, return_unused_kwargs=True, **for_config
    )
    shared = *_HUB_KEYWORDS, *_MODEL_KEYWORDS, "trust_remote_code"
    return config, {key: x for key, x in keywords.items() if key in unused or key in shared}


def _take_quantization(config: Any) -> dict[str, Any] | None:
    """Remove the quantization_config, which may be the text model's, and return it."""
    found = [vars(x).pop("quantization_config", None) for x in (config, config.get_text_config(decoder=True))]
    source = found[0] or found[1]
    return source and dict(source.to_dict() if hasattr(source, "to_dict") else source)


def _modelopt_config(name_or_folder: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    """Return the config in `hf_quant_config.json`, where older releases of ModelOpt put it, or None."""
    path = cached_file(
        name_or_folder,
        "hf_quant_config.json",
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )
    if path is None:
        return None
    return {"quant_method": "modelopt", **json.loads(Path(path).read_bytes()).get("quantization", {})}


def _saved_class(config: Any) -> Any:
    name = (config.architectures or [""])[0]
    return getattr(transformers, name, None) or transformers.AutoModelForCausalLM
