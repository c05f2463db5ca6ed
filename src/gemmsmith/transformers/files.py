"""A checkpoint's files, and the quantized weights among their tensors."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open

# A tensor with such a name is part of a quantized weight.
QUANTIZED = re.compile(
    r"\.(qweight|qzeros|weight_(packed|scale\w*)|weight\.\w*absmax)$|_proj_(blocks|scale\w+)$"
)
_OF_EXPERTS = re.compile(r"(.*experts\.\w+_proj)(?:_(blocks|scales|scale_inv))?")
_OF_LAYER = re.compile(r"(.*?)\.(weight\..*|\w+)")
_FUSED_NAMES = {None: "weight", "scale_inv": "weight_scale_inv"}


class Files:
    """Reads one tensor at a time, from whichever shard has it."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._tensors: dict[str, Any] = {}  # safetensors' slices, or tensors that are mapped from a file
        for path in map(str, paths):
            if path.endswith(".safetensors"):
                file: Any = safe_open(path, framework="pt")  # type: ignore[no-untyped-call, unused-ignore]
                self._tensors |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            else:
                self._tensors |= torch.load(path, map_location="cpu", mmap=True, weights_only=True)

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def read(self, key: str) -> Any:
        return self._tensors[key][...]

    def nbytes(self, key: str) -> int:
        x = self._tensors[key]
        return math.prod(x.shape if isinstance(x, torch.Tensor) else x.get_shape()) * self._itemsize(key)

    def quantized_weights(self) -> dict[str, dict[str, str]]:
        """Return the keys of each quantized weight's tensors, by their names in `gs.import_weight`.

        The weight is listed under the key that it would have in a dense checkpoint.
        """
        weights, quantized = defaultdict[str, dict[str, str]](dict), set()
        for key in self._tensors:
            if match := _OF_EXPERTS.fullmatch(key):
                dense, name = match[1], _FUSED_NAMES.get(match[2], match[2])
            elif (match := _OF_LAYER.fullmatch(key)) and match[2] != "bias":
                dense, name = f"{match[1]}.weight", match[2]
            else:
                continue
            weights[dense][name] = key
            if QUANTIZED.search(key) or (name == "weight" and self._itemsize(key) == 1):
                quantized.add(dense)
        return {dense: keys for dense, keys in weights.items() if dense in quantized}

    def _itemsize(self, key: str) -> int:
        x = self._tensors[key]
        if isinstance(x, torch.Tensor):
            return int(x.itemsize)
        bits = re.search(r"\d+", x.get_dtype())  # as in "BF16" and "F8_E4M3"
        return max(1, int(bits[0]) // 8) if bits else 1
