"""Options that several commands share, and their values."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Annotated

import typer

from gemmsmith.bench.dtypes import DTYPES

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
TransposeA = Annotated[bool, typer.Option("--transpose-a", help="A is stored [K, M].")]
TransposeB = Annotated[bool, typer.Option("--transpose-b", help="B is stored [N, K], like a layer's weight.")]


def parse_shape(text: str) -> tuple[int, int, int]:
    sizes = re.split(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*", text.strip())
    if len(sizes) != 3 or not all(re.fullmatch("0*[1-9][0-9]{0,17}", size) for size in sizes):
        raise ValueError(f"--shape is {text!r}. Write MxNxK with sizes of at least 1, such as 512x256x128.")
    m, n, k = map(int, sizes)
    return m, n, k


def parse_dtype(option: str, text: str, allowed: Collection[str] = DTYPES) -> str:
    """Takes NumPy's names too: "bfloat16" gives "bf16"."""
    for name in allowed:
        if text.strip().lower() in (name, DTYPES[name].name):
            return name
    raise ValueError(f"{option} is {text!r}. Choose from {', '.join(allowed)}.")


def split_commas(values: Iterable[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",")]
