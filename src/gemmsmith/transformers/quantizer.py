"""The quantization method "gemmsmith", through which `save_pretrained` and `from_pretrained` keep our layers.

The checkpoint is the model's `state_dict`, and its config lists the layers with the shapes of their parts.
Without gemmsmith, transformers would only log the unknown method and the missing weights, and make up random
ones. So each quantized or sparse layer also saves an empty `weight`, whose shape transformers then refuses.

For some models, transformers joins or cuts tensors as it saves and loads them, such as q, k and v into one.
That would destroy codes and blocks, so for our checkpoints it only renames tensors.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmsmith.torch.classes import dequantize_layer, replace_class
from gemmsmith.torch.converting import leave_fused_paths
from gemmsmith.torch.eligibility import arrangements_in, is_ours, pieces_of, weights_of
from gemmsmith.torch.fusion.entry import fuse, fused_as
from gemmsmith.torch.stored import Stored
from gemmsmith.torch.weights import kind_with

METHOD = "gemmsmith"
PART = re.compile(r"\.((gate|up|down)_)?matrix\.\w+$")


@register_quantization_config(METHOD)
class GemmsmithConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """`layers` maps the name of each of our layers to its description. `fused` names the fused modules."""

    def __init__(self, layers: dict[str, Any], fused: Sequence[str] = (), quant_method: str = METHOD) -> None:
        self.quant_method, self.layers, self.fused = quant_method, layers, list(fused)


@register_quantizer(METHOD)
class GemmsmithQuantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # which means that it only opens checkpoints. `convert` does the quantizing.
    is_trainable = is_qat_trainable = is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        return model.state_dict() | self.prepare_to_save(model), {}

    def prepare_to_save(self, model: Any) -> dict[str, Any]:
        """List the layers in the model's config, and return the tensors that its `state_dict` also needs."""
        layers, tensors, owners = dict[str, Any](), {}, dict[int, str]()
        for name, layer in model.named_modules(remove_duplicate=False):
            if not is_ours(layer):
                continue
            has_epilogue = getattr(layer, "epilogue", None) is not None
            settings = {"batch_invariant": layer.batch_invariant, "has_epilogue": has_epilogue}
            settings["has_bias"] = getattr(layer, "bias", None) is not None
            saved = layers[name] = {key: True for key, x in settings.items() if x}
            if not isinstance(layer, Stored):
                continue
            for key in layer.arrangements:
                tensors[f"{name}.{key}"] = torch.empty(0, 0, dtype=torch.uint8, device="cpu")
            saved["shapes"] = {}
            for child, weight in layer.stored_weights().items():
                parts = weight.parts()
                saved["shapes"][child] = {key: list(x.shape) for key, x in parts.items()}
                if (owner := owners.setdefault(id(weight.floats()), name)) != name:
                    saved["tied_to"] = owner  # safetensors takes no shared memory, so these are copies
                    tensors |= {f"{name}.{child}.{key}": x.detach().clone() for key, x in parts.items()}
        if tensors:
            fused = [name for name, module in model.named_modules() if fused_as(module)]
            model.config.quantization_config = self.quantization_config = GemmsmithConfig(layers, fused)
            model._weight_conversions = _only_renamings(_conversions_to_undo(model))
        else:
            vars(model.config).pop("quantization_config", None)
        return tensors

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        if not _has_our_weights(checkpoint_files, self.quantization_config.layers):
            self.quantization_config = GemmsmithConfig({})  # a dense model with a converted one's config
        placeholders = set()
        for name, layer, saved in self._layers_in(model):
            if saved.get("has_epilogue") and getattr(layer, "epilogue", None) is None:
                raise ValueError(
                    f"{name} was saved with an epilogue, which a checkpoint can't hold. "
                    "Build the model with its layers, and use `load_state_dict`."
                )
            if saved.get("has_bias"):
                add_bias(layer)
            weights = {}
            if shapes := saved.get("shapes"):
                placeholders |= {re.escape(f"{name}.{key}") + "$" for key in arrangements_in(layer)}
                for child, like in pieces_of(layer).items():
                    weights[child] = kind_with(shapes[child]).blank(like, shapes[child])
            replace_class(layer, saved.get("batch_invariant", False), weights)
        for saved_name in self.quantization_config.fused:
            if (local := _local_name(model, saved_name, lambda module: True)) is not None:
                fuse(model.get_submodule(local))
        self.prepare_to_load(model, placeholders)

    def prepare_to_load(self, model: Any, ignored: set[str]) -> None:
        """Update the model's loading state for its new layers. `ignored` has patterns for keys to skip."""
        leave_fused_paths(model)
        for module in _pretrained_models_in(model):
            module.all_tied_weights_keys = {
                target: source
                for target, source in module.all_tied_weights_keys.items()
                if not any(_is_stored(module, x.rpartition(".")[0]) for x in (target, source))
            }
        model._keys_to_ignore_on_load_unexpected = ignored.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )
        self._dtypes = {name: x.dtype for name, x in model.state_dict().items() if x.is_floating_point()}

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Keep only the conversions that rename tensors, unless the checkpoint has turned out to be dense."""
        return _only_renamings(weight_conversions) if self.quantization_config.layers else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._cast_renamed_tensors(model)
        for name, layer in model.named_modules():
            if isinstance(layer, Stored):
                _check_loaded(name, layer)
            elif getattr(layer, "out_features", 1) and any(x.shape == (0, 0) for x in weights_of(layer)):
                raise ValueError(f"{name} was saved quantized or sparse, but the config doesn't list it")
        for _, layer, saved in self._layers_in(model):
            owner = _local_name(model, saved["tied_to"]) if "tied_to" in saved else None
            # A weight with a hook has already been placed by accelerate, so it isn't tied again.
            if owner is not None and not any("forward" in vars(x) for x in layer.stored_weights().values()):
                for key in layer.arrangements:
                    setattr(layer, key, getattr(model.get_submodule(owner), key))
        model.is_quantized = False  # or it would refuse `half` and `float`, which our layers take

    def _cast_renamed_tensors(self, model: Any) -> None:
        """Cast renamed tensors, which transformers 5.17 leaves in the file's dtype under a quantizer."""
        plan = model._get_dtype_plan(model.config.dtype)
        for name, x in model.state_dict(keep_vars=True).items():
            if x.is_floating_point() and x.dtype != self._dtypes.get(name, x.dtype):
                planned = (dtype for key, dtype in plan.items() if re.search(key.replace("*", ".*"), name))
                x.data = x.data.to(next(planned, self._dtypes[name]))

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dtype = (
            getattr(torch, dtype) if isinstance(dtype, str) else dtype
        )  # saving leaves a name in the config
        for layer in [x for x in model.modules() if isinstance(x, Stored)]:
            dequantize_layer(layer)
            layer.to(dtype)
        return model

    def _layers_in(self, model: Any) -> list[tuple[str, Any, dict[str, Any]]]:
        """Return the saved layers that this model has. Its head may differ from the saved one."""
        found = []
        for saved_name, saved in self.quantization_config.layers.items():
            if (name := _local_name(model, saved_name)) is not None:
                found.append((name, model.get_submodule(name), saved))
        return found


def add_bias(layer: Any) -> None:
    """Make room for a bias that the checkpoint has, if the model's class builds the layer without one."""
    if layer.bias is None:
        layer.bias = torch.nn.Parameter(layer.weight.new_empty(layer.out_features))


def attach_quantizers(model: Any) -> None:
    """Give our quantizer to each transformers model in `model` that has a quantized or sparse layer."""
    for module in _pretrained_models_in(model):
        if getattr(module, "hf_quantizer", None) is None and any(map(_is_stored, module.modules())):
            module.hf_quantizer = GemmsmithQuantizer(GemmsmithConfig({}))


def catch_unprepared_save(state: dict[str, Any]) -> None:
    """Complete a `save_pretrained` of a model that has no quantizer. Our layers' `state_dict` calls this.

    `convert` can't reach the model when it is given only a part, such as `model.lm_head`, and users also
    place layers by hand. transformers has no hook for that, and would write a checkpoint that it reopens with
    random weights. So this looks for the save among its callers.
    """
    frame = inspect.currentframe()
    while frame is not None and not (
        frame.f_code.co_name == "save_pretrained"
        and frame.f_globals["__name__"] == "transformers.modeling_utils"
    ):
        frame = frame.f_back
    if frame is None:
        return
    arguments = frame.f_locals
    model = arguments["self"]
    quantizer = getattr(model, "hf_quantizer", None)
    if isinstance(quantizer, GemmsmithQuantizer) or getattr(model, "_hf_peft_config_loaded", False):
        return  # in the second case, only the adapters are saved
    if quantizer is not None:
        raise ValueError(
            f"a checkpoint has one quantization method, and this model has gemmsmith's layers as well as a "
            f"{type(quantizer).__name__}. Save its `state_dict` instead."
        )
    attach_quantizers(model)
    state.update(model.hf_quantizer.prepare_to_save(model))
    if arguments["is_main_process"]:
        model.config.save_pretrained(arguments["save_directory"])


def _conversions_to_undo(model: Any) -> list[Any]:
    """Return what `save_pretrained` undoes: the conversions that loaded the model, or else its class's."""
    used: list[Any] | None = getattr(model, "_weight_conversions", None)
    if used is not None:
        return used
    defaults = get_model_conversion_mapping(model, add_legacy=False)
    return [x for x in defaults if not isinstance(x, PrefixChange)]


def _only_renamings(conversions: Sequence[Any]) -> list[Any]:
    return [x for x in conversions if not isinstance(x, WeightConverter)]


def _pretrained_models_in(model: Any) -> list[Any]:
    return [x for x in model.modules() if isinstance(x, transformers.PreTrainedModel)]


def _is_stored(module: Any, name: str = "") -> bool:
    return isinstance(module.get_submodule(name), Stored)


def _check_loaded(name: str, layer: Stored) -> None:
    for weight in layer.stored_weights().values():
        if not any(x.is_meta for x in weight.parts().values()):
            try:
                weight.check()
            except (TypeError, ValueError) as error:
                raise ValueError(f"the checkpoint's weight for {name} is damaged: {error}") from None


def _local_name(model: Any, name: str, fits: Callable[[Any], Any] = arrangements_in) -> str | None:
    """Return this model's name for a saved layer. A model with a head has a prefix that a bare one lacks."""
    prefix = f"{model.base_model_prefix}."
    for candidate in (name, name.removeprefix(prefix), prefix + name):
        try:
            if fits(model.get_submodule(candidate)):
                return candidate
        except AttributeError:
            continue
    return None


def _has_our_weights(files: Sequence[str] | None, layers: dict[str, Any]) -> bool:
    """Return whether the checkpoint has the layers' parts. It is an error to have only some of them."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        return True
    found = 0
    for file in files:
        with safe_open(file, framework="pt") as opened:
            found += sum(bool(PART.search(key)) for key in opened.keys())  # noqa: SIM118
    listed = sum(len(parts) for saved in layers.values() for parts in saved.get("shapes", {}).values())
    if 0 < found < listed:
        raise ValueError(f"the config lists {listed} quantized or sparse tensors, and the files have {found}")
    return found > 0
