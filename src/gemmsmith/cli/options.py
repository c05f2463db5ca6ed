"""Options that several commands share, and their values."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from gemmsmith.bench.dtypes import DTYPES

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
TransposeA = Annotated[bool, typer.Option("--transpose-a", help="A is stored [K, M].")]
TransposeB = Annotated[bool, typer.Option("--transpose-b", help="B is stored [N, K], like a layer's weight.")]
OutDtype = Annotated[
    str | None,
    typer.Option(
        metavar="TYPE",
        help="The result's type. Default: the operands' type, bf16 for fp8, or int32 for 8-bit integers.",
    ),
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="split or tf32: lets fp32 use tensor cores. split is also for fp64."),
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the report as JSON.")
]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a .png, .svg or .pdf.")]
Docs = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Rewrite the marked part of a Markdown page.")
]

TYPE_NAMES = ", ".join(DTYPES)
_BOOLEANS = {"true": True, "false": False}


def parse_shape(text: str) -> tuple[int, int, int]:
    sizes = re.split(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*", text.strip())
    if len(sizes) != 3 or not all(re.fullmatch("0*[1-9][0-9]{0,17}", size) for size in sizes):
        raise ValueError(f"--shape is {text!r}. Write MxNxK with sizes of at least 1, such as 512x256x128.")
    m, n, k = map(int, sizes)
    return m, n, k


def parse_dtype(option: str, text: str, allowed: Collection[str] = DTYPES) -> str:
    """Return the command's name for a type. NumPy's names work too: "bfloat16" gives "bf16"."""
    for name in allowed:
        if text.strip().lower() in (name, DTYPES[name].name):
            return name
    raise ValueError(f"{option} is {text!r}. Choose from {', '.join(allowed)}.")


def parse_precision(text: str | None, dtype: str) -> dict[str, Any]:
    """Return the keywords that pass --precision to a product."""
    if text not in (None, "split", "tf32"):
        raise ValueError(f"--precision is {text!r}. Choose from split, tf32.")
    if text and dtype != "fp32":
        raise ValueError(f"--precision is for fp32, and these operands are {dtype}. Add --dtype fp32.")
    return {"precision": text} if text else {}


def parse_params(texts: Iterable[str], known: Collection[str]) -> dict[str, Any]:
    """Parse NAME=VALUE pairs. The code that uses the values checks their types."""
    values: dict[str, Any] = {}
    for text in split_commas(texts):
        name, _, value = (part.strip() for part in text.partition("="))
        if name not in known or not value:
            raise ValueError(f"--params has {text!r}. Write NAME=VALUE, with a name from {', '.join(known)}.")
        values[name] = parse_value(value)
    return values


def parse_value(text: str) -> int | bool | str:
    return int(text) if text.isdecimal() else _BOOLEANS.get(text.lower(), text)


def split_commas(values: Iterable[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",")]
