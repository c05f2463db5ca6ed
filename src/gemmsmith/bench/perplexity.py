"""How far each quantized format moves a language model's predictions, beside bitsandbytes' NF4."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import gemmsmith as gs
from gemmsmith.torch.eligibility import arrangements_in, pieces_of

WINDOWS, WINDOW_TOKENS = 12, 256

RoundTrip = Callable[[Any], tuple[Any, int]]  # returns a matrix's decoded values and its stored bytes

_OURS: list[dict[str, Any]] = [
    {"bits": 4},
    {"bits": 4, "group": 64},
    {"format": "int4"},
    {"format": "int4", "group": 64},
    {"format": "nf4"},
    {"format": "mxfp4"},
    {"format": "nvfp4"},
    {"bits": 8},
    {"format": "int8"},
    {"format": "fp8"},
]


@dataclass(frozen=True)
class Perplexity:
    method: str
    bits: float  # for each quantized weight, with its share of the scales
    perplexity: float
    divergence: float  # Kullback-Leibler, from the dense model's predictions, in nats for each token


def default_text() -> str:
    """Return Python's language reference, which comes with every installation."""
    return " ".join(" ".join(topics[name].split()) for name in sorted(topics))


def measure_perplexity(name: str, text: str) -> Iterator[Perplexity]:
    """Quantize every projection but the head from the checkpoint's dtype, and compute in float32."""
    windows = _windows(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    layers = [x for x in model.modules() if arrangements_in(x) and x is not model.get_output_embeddings()]
    originals, dtype = [x.clone() for x in _matrices(layers)], model.dtype
    model.float()

    def predictions(window: Any) -> Any:
        return model(window[None]).logits[0, :-1].log_softmax(-1)

    dense = [predictions(x) for x in windows]

    def scored(method: str, bits: float, found: Any) -> Perplexity:
        losses, divergences = [], []
        for window, expected, logs in zip(windows, dense, found, strict=True):
            losses.append(-logs.gather(1, window[1:, None]).mean())
            divergences.append((expected.exp() * (expected - logs)).sum(1).mean())
        perplexity, divergence = torch.stack(losses).mean().exp(), torch.stack(divergences).mean()
        return Perplexity(method, bits, float(perplexity), float(divergence))

    yield scored(f"dense {str(dtype).removeprefix('torch.')}", 8 * dtype.itemsize, dense)
    for method, round_trip in _methods().items():
        stored = 0
        for matrix, original in zip(_matrices(layers), originals, strict=True):
            values, nbytes = round_trip(original)
            matrix.copy_(values)
            stored += nbytes
        yield scored(method, 8 * stored / sum(x.numel() for x in originals), map(predictions, windows))


def _windows(ids: list[int]) -> Any:
    """Return windows that are spread evenly over the text."""
    if len(ids) < WINDOW_TOKENS:
        raise ValueError(f"the text has {len(ids)} tokens, and a window needs {WINDOW_TOKENS}.")
    count = min(WINDOWS, len(ids) // WINDOW_TOKENS)
    return torch.tensor([ids[i * (len(ids) // count) :][:WINDOW_TOKENS] for i in range(count)])


def _matrices(layers: list[Any]) -> list[Any]:
    """Return a view of [n, k] for each layer and each expert's projection."""
    pieces = [x for layer in layers for x in pieces_of(layer).values()]
    return [matrix for x in pieces for matrix in (x if x.ndim == 3 else [x])]


def _methods() -> dict[str, RoundTrip]:
    methods: dict[str, RoundTrip] = {}
    if importlib.util.find_spec("bitsandbytes"):
        methods["bitsandbytes NF4"] = partial(_by_bitsandbytes, nested=False)
        methods["bitsandbytes NF4, nested"] = partial(_by_bitsandbytes, nested=True)
    for keywords in _OURS:
        methods[", ".join(f"{key}={x!r}" for key, x in keywords.items())] = partial(_by_gemmsmith, **keywords)
    return methods


def _by_gemmsmith(w: Any, **keywords: Any) -> tuple[Any, int]:
    quantized = gs.quantize(w, **keywords)
    return quantized.dequantize(), quantized.nbytes


def _by_bitsandbytes(w: Any, nested: bool) -> tuple[Any, int]:
    functional = importlib.import_module("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(w.contiguous(), compress_statistics=nested, quant_type="nf4")
    scales = [state.absmax, state.state2.absmax] if nested else [state.absmax]
    return functional.dequantize_4bit(codes, state), sum(x.nbytes for x in (codes, *scales))
