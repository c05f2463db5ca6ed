"""`gemmsmith bench --suite quality`."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from gemmsmith.bench.quality import ASYMMETRIC, FITTED, NF4, SYMMETRIC, measure_quality, read_matrices
from gemmsmith.bench.tables import Column, Table, printable
from gemmsmith.cli.output import note, print_json, print_tables
from gemmsmith.lang.types import Array

QUALITY = "quality"
TITLES = {FITTED: "Fitted", NF4: "NF4", SYMMETRIC: "Uniform", ASYMMETRIC: "Uniform with an offset"}


def show_perplexity(model: str, text: Path | None, as_json: bool) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ValueError("--model needs PyTorch and transformers: pip install torch transformers")
    from gemmsmith.bench.perplexity import default_text, measure_perplexity

    found = []
    for one in measure_perplexity(model, text.read_text(encoding="utf-8") if text else default_text()):
        note(f"{one.method}: {one.perplexity:.2f}")
        found.append(one)
    if as_json:
        print_json({"model": model, "rows": [*map(asdict, found)]})
        return
    columns = [Column("Method"), *(Column(x, numeric=True) for x in ("Bits", "Perplexity", "KL divergence"))]
    rows = [[x.method, f"{x.bits:.2f}", f"{x.perplexity:.2f}", f"{x.divergence:.4f}"] for x in found]
    print_tables([Table(f"Predictions of {printable(model)}", columns, rows)])


def show_quality(path: Path, pattern: str, stored_kn: bool, as_json: bool) -> None:
    sizes = {}

    def matrices() -> Iterator[Array]:
        for name, w in read_matrices(path, pattern, stored_kn=stored_kn):
            note(f"{printable(name)}: N={w.shape[0]}, K={w.shape[1]}")
            sizes[name] = w.size
            yield w

    qualities = measure_quality(matrices())
    if as_json:
        print_json({"matrices": [*sizes], "weights": sum(sizes.values()), "rows": [*map(asdict, qualities)]})
        return
    titles = "Bits", "Group", *TITLES.values(), "Fitted is lowest in"
    rows = [
        [
            str(one.bits),
            str(one.group or "a row"),
            *(f"{one.errors[method]:.3%}" if method in one.errors else "" for method in TITLES),
            f"{one.lowest_in} of {len(sizes)}",
        ]
        for one in qualities
    ]
    title = f"Relative error of {sum(sizes.values()):,} weights"
    print_tables([Table(title, [Column(name, numeric=True) for name in titles], rows)])
    print("With an offset, each group stores two numbers. The other methods store one.")
