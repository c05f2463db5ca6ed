"""The elements of a Codebook or a QuantizedWeight, for the kernels that load them by position."""

from __future__ import annotations

from typing import TypeAlias

from gemmsmith.backends.interface import Argument
from gemmsmith.core.problem import FormatArrays
from gemmsmith.formats.coding import Coding
from gemmsmith.kernels import codebook, quantized
from gemmsmith.lang import Arguments

Coded: TypeAlias = codebook.Coded | quantized.Quantized


def _is_codebook(storage: FormatArrays) -> bool:
    return isinstance(storage.format, Coding)


def kind_of(storage: FormatArrays) -> Coded:
    return codebook.Coded.of(storage) if _is_codebook(storage) else quantized.Quantized.of(storage)


def longest_run(storage: FormatArrays) -> int:
    return codebook.longest_run(storage) if _is_codebook(storage) else quantized.longest_run(storage)


def arguments(name: str, storage: FormatArrays) -> dict[str, Argument]:
    return codebook.arguments(name, storage) if _is_codebook(storage) else quantized.arguments(name, storage)


def declare(name: str, kind: Coded, args: Arguments) -> codebook.Elements | quantized.Elements:
    if isinstance(kind, codebook.Coded):
        return codebook.Elements(name, kind, args)
    return quantized.Elements(name, kind, args)
