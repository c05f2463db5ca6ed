"""The quantizer that opens other projects' checkpoints, one weight at a time.

transformers still reads the dense tensors, places everything on its device and shows the progress. Of each
quantized weight's tensors it sees one, and when that one's turn comes, `_Import` reads them all.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmsmith.api.importing.entry import ACTIVATION_SCALES, import_weight
from gemmsmith.api.quantized_weight import QuantizedWeight
from gemmsmith.torch.classes import replace_class
from gemmsmith.torch.eligibility import arrangements_in, pieces_of
from gemmsmith.torch.experts import is_experts, why_no_kernel
from gemmsmith.torch.stored import Stored
from gemmsmith.torch.weights import PackedWeight
from gemmsmith.transformers.files import Files
from gemmsmith.transformers.methods import method_for
from gemmsmith.transformers.quantizer import GemmsmithConfig, GemmsmithQuantizer, add_bias

METHOD = "gemmsmith-import"
_READ_ELSEWHERE = "read_by_gemmsmith"  # the key that a quantized weight's other tensors are renamed to
# Attention and its cache aren't quantized, so these tensors are ignored.
_OF_ATTENTION = (
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
    *("q_zero_point", "k_zero_point", "v_zero_point"),
)
_IGNORED = rf"[._]({'|'.join(_OF_ATTENTION + ACTIVATION_SCALES)})$"
_RESCALES = re.compile(r"scale|smooth|rotat|hadamard|transform")

Loader = Callable[[Any], dict[str, Any]]  # takes a device, and returns the model's tensors by their keys


@register_quantization_config(METHOD)
class ImportConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """`source` is the checkpoint's own config. `keywords` override what it says for `gs.import_weight`."""

    def __init__(self, source: dict[str, Any], keywords: dict[str, Any], quant_method: str = METHOD) -> None:
        self.quant_method, self.source, self.keywords = quant_method, source, keywords


@dataclass
class _Source:
    """The checkpoint's tensors for one matrix or stack."""

    name: str  # of the layer in the checkpoint
    # For each expert, the keys by their names in `import_weight`. None stands for a whole matrix or stack.
    keys: dict[int | None, dict[str, str]] = field(default_factory=dict)

    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys.values()]


@register_quantizer(METHOD)
class Importer(GemmsmithQuantizer):
    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        self._model, self._files = model, Files(checkpoint_files or ())
        self._method = method_for(self.quantization_config.source)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Give the model its quantized layers, now that its names for the checkpoint's keys are known."""
        model, renamings = self._model, [x for x in weight_conversions if isinstance(x, WeightRenaming)]
        targets, loaders = dict[str, str](), dict[str, Loader]()
        for (name, parameter), sources in self._replace_layers(weight_conversions).items():
            for piece, source in sources.items():
                keys, module = source.all_keys(), model.get_submodule(name)
                if arrangement := arrangements_in(module).get(parameter):
                    children = arrangement.names if piece is None else arrangement.names[piece : piece + 1]
                    first, target = min(keys, key=self._files.nbytes), f"{name}.{children[0]}.codes"
                    loaders[target] = partial(self._load, source, name, parameter, children)
                else:
                    first, target = source.keys[None].get("weight", keys[0]), f"{name}.{parameter}"
                    loaders[target] = partial(self._load_dense, source, target)
                for key in keys:
                    targets[rename_source_key(key, renamings, [])[0]] = (
                        target if key == first else _READ_ELSEWHERE
                    )
        self.prepare_to_load(model, {_READ_ELSEWHERE, _IGNORED, *self._zero_biases})
        return [_Import(targets, loaders), *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        del self._model, self._files, self._method
        model.config.quantization_config = self.quantization_config = GemmsmithConfig({})
        model.quantization_method = self.quantization_config.quant_method
        super()._process_model_after_weight_loading(model, **kwargs)

    def _replace_layers(self, conversions: list[Any]) -> dict[tuple[str, str], dict[int | None, _Source]]:
        """Put blank weights in the model, and return their sources as `_sources` does."""
        found, sizes = self._sources(conversions), defaultdict[str, dict[str, int]](dict)
        self._zero_biases: set[str] = set()
        for (name, parameter), sources in found.items():
            if arrangement := arrangements_in(self._model.get_submodule(name)).get(parameter):
                size = sum(self._files.nbytes(key) for x in sources.values() for key in x.all_keys())
                children = (
                    arrangement.names if None in sources else [arrangement.names[i or 0] for i in sources]
                )
                sizes[name] |= dict.fromkeys(children, size // len(children))
                for source in sources.values():
                    self._follow_biases(name, source)
        for name, own_sizes in sizes.items():
            layer = self._model.get_submodule(name)
            pieces = pieces_of(layer)
            if reason := (is_experts(layer) and why_no_kernel(layer)):
                raise ValueError(f"gemmsmith can't run the experts {name}, since {reason}")
            if own_sizes.keys() != pieces.keys():
                raise ValueError(f"the checkpoint has only some projections of {name} in quantized form")
            # The device map is made from sizes alone, so until a weight is read, its parts need only add up
            # to its size.
            shapes = {
                x: {"codes": [size], "scales": [0], "form": [0], "unit": [1]} for x, size in own_sizes.items()
            }
            replace_class(layer, False, {x: PackedWeight.blank(y, shapes[x]) for x, y in pieces.items()})
        return found

    def _sources(self, conversions: list[Any]) -> dict[tuple[str, str], dict[int | None, _Source]]:
        """Return the checkpoint's sources for each (module name, parameter).

        They are keyed by piece (gate or up), or by None if one source has the whole parameter.
        """
        model, found = self._model, defaultdict[tuple[str, str], dict[int | None, _Source]](dict)
        renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        converters, state = [x for x in conversions if isinstance(x, WeightConverter)], model.state_dict()
        for dense, keys in self._files.quantized_weights().items():
            target, pattern = rename_source_key(dense, renamings, converters, model.base_model_prefix, state)
            if target not in state and dense in state:
                target, pattern = dense, None
            if target not in state:
                continue  # transformers reports its tensors as unexpected
            name, _, parameter = target.rpartition(".")
            piece = expert = None
            if pattern is not None:
                converter = next(x for x in converters if pattern in x.source_patterns)
                if not (is_experts(model.get_submodule(name)) and _only_stacks(converter)):
                    raise ValueError(
                        f"transformers rearranges {dense} as it loads it ({converter.operations}), "
                        "which gemmsmith can't do to a quantized weight"
                    )
                piece, expert = (
                    converter.source_patterns.index(pattern),
                    int(re.findall(r"\.(\d+)\.", dense)[-1]),
                )
            source = found[name, parameter].setdefault(piece, _Source(dense.removesuffix(".weight")))
            source.keys[expert] = keys
        if not found:
            raise ValueError("this checkpoint's config says that it is quantized, and none of its weights is")
        return found

    def _follow_biases(self, name: str, source: _Source) -> None:
        """Add a bias that the checkpoint has and the model lacks, or ignore it if it is zero.

        GPTQ's tools save a bias for every layer, which is zero unless they have corrected the layer.
        """
        layer, key = self._model.get_submodule(name), f"{source.name}.bias"
        if isinstance(layer, nn.Linear) and layer.bias is None and key in self._files:
            if self._files.read(key).any():
                add_bias(layer)
            else:
                self._zero_biases.add(re.escape(".".join(name.split(".")[-2:])) + r"\.bias$")
        for expert, keys in source.keys.items():
            key = f"{min(keys.values(), key=len).rpartition('.')[0]}.bias"
            if expert is not None and key in self._files:
                if self._files.read(key).any():
                    raise ValueError(
                        f"the checkpoint's {key} isn't zero, and the model's experts have no bias"
                    )
                self._zero_biases.add(r"experts\.\d+\.\w+\.bias$")

    def _read(self, source: _Source, shape: Sequence[int], device: Any) -> QuantizedWeight:
        format, keywords = self._method(source.name)
        try:
            tensors = self._tensors(source, shape, device)
            if not any(x.dtype == torch.float8_e4m3fn for name, x in tensors.items() if name == "weight"):
                keywords = keywords | {"activations": None}
            else:
                keywords = keywords | self.quantization_config.keywords
            weight = import_weight(format, **tensors, **keywords)
        except (TypeError, ValueError) as error:
            raise ValueError(f"in the checkpoint's {source.name}, {error}") from None
        if weight.shape != tuple(shape):
            raise ValueError(
                f"the checkpoint's {source.name} has the shape {weight.shape}, "
                f"and the model's has {tuple(shape)}"
            )
        return weight

    def _tensors(self, source: _Source, shape: Sequence[int], device: Any) -> dict[str, Any]:
        """Read a weight's tensors. Those of experts that were saved apart are stacked."""
        read = self._files.read
        if None in source.keys:
            return {
                name: read(key).to(device)
                for name, key in source.keys[None].items()
                if name not in _OF_ATTENTION
            }
        if source.keys.keys() != set(range(shape[0])):
            raise ValueError(f"{len(source.keys)} experts are quantized, and the model has {shape[0]}")
        if any(keys.keys() != source.keys[0].keys() for keys in source.keys.values()):
            raise ValueError("the experts don't all have the same tensors")
        tensors = {}
        for name in source.keys[0]:
            each = [read(source.keys[expert][name]) for expert in range(shape[0])]
            if "quant_state" in name:
                tensors[name] = each
            elif len({(x.shape, x.dtype) for x in each}) > 1:
                raise ValueError(f"the experts' {name} don't all have one shape and type")
            else:
                tensors[name] = torch.stack(each).to(device)
        return tensors

    def _load(
        self, source: _Source, name: str, parameter: str, children: Sequence[str], device: Any
    ) -> dict[str, Any]:
        layer, tensors = self._model.get_submodule(name), {}
        blanks = [layer.get_submodule(child) for child in children]
        *stack, rows, columns = blanks[0].shape
        weight = self._read(source, (*stack, rows * len(children), columns), device)
        for i, (child, blank) in enumerate(zip(children, blanks, strict=True)):
            if len(children) == 1:
                piece = weight
            elif layer.arrangements[parameter].interleaved:
                piece = weight[:, i :: len(children)]
            else:
                piece = weight[:, i * rows : (i + 1) * rows]
            for part, x in PackedWeight.parts_over(piece, blank.floats().dtype).items():
                setattr(blank, part, torch.empty_like(x, device="meta"))  # which loaders compare with
                tensors[f"{name}.{child}.{part}"] = x
        return tensors

    def _load_dense(self, source: _Source, key: str, device: Any) -> dict[str, Any]:
        """Decode a weight that no layer of ours can hold, such as an embedding's or a router's."""
        like = self._model.get_parameter(key)
        return {key: self._read(source, like.shape, device).dequantize(torch.float32).to(like.dtype)}


def keys_that_change_weights(model: Any, unread: Iterable[str]) -> list[str]:
    """Return those of a checkpoint's unread keys without which the model would compute something else.

    They lie inside a quantized layer, as an adapter's or a rotation's do, or they rescale another module, as
    AWQ's `act.scales` does. Those of a module that this model lacks, such as another head, are harmless.
    """
    modules, prefix = dict(model.named_modules(remove_duplicate=False)), f"{model.base_model_prefix}."
    modules |= {
        alias: x for name, x in modules.items() for alias in (prefix + name, name.removeprefix(prefix))
    }

    def matters(key: str) -> bool:
        *path, last = key.split(".")
        owners = [modules.get(".".join(path[: i + 1])) for i in range(len(path))]
        is_in_model = bool(owners) and owners[-1] is not None
        return any(isinstance(x, Stored) for x in owners) or (is_in_model and bool(_RESCALES.search(last)))

    return sorted(filter(matters, unread))


def _only_stacks(converter: Any) -> bool:
    """Return whether a converter makes a stack of experts, with gate's rows before up's."""
    steps = [(type(x), getattr(x, "dim", None)) for x in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


class _Import(WeightConverter):  # type: ignore[misc]
    """Claims the tensors of quantized weights. `targets` maps their keys to the model's."""

    def __init__(self, targets: dict[str, str], loaders: dict[str, Loader]) -> None:
        super().__init__(_READ_ELSEWHERE, _READ_ELSEWHERE, [None])  # `convert` needs no operation
        self.targets, self.loaders = targets, loaders

    def __deepcopy__(self, memo: Any) -> _Import:  # transformers makes one for each target
        return _Import(self.targets, self.loaders)

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (
            (self.targets[source_key], _READ_ELSEWHERE) if source_key in self.targets else (source_key, None)
        )

    def convert(self, layer_name: str, **kwargs: Any) -> dict[str, Any]:
        (placed,) = self.materialize_tensors()[_READ_ELSEWHERE]
        return self.loaders[layer_name](placed.device)
