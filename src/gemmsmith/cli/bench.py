"""`gemmsmith bench`."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gemmsmith.bench import kinds, models, tables
from gemmsmith.bench.cases import DRAWN, GROUPS, NAMES, cases_of, suites_of
from gemmsmith.bench.cases.case import Case
from gemmsmith.bench.dtypes import KERNEL_DTYPES
from gemmsmith.bench.fresh import FRESH, fresh_shapes, new_seed
from gemmsmith.bench.rows import MODES
from gemmsmith.bench.shapes import SHIPPED, Shape, read_shapes
from gemmsmith.cli.measurement import Work, measure
from gemmsmith.cli.options import Docs, Json, Output, Plot, parse_dtype, split_commas
from gemmsmith.cli.output import print_json, print_tables
from gemmsmith.cli.quality import QUALITY, show_perplexity, show_quality
from gemmsmith.cli.reports import read_reports, require_outputs, show_reports

OVERHEADS = "overheads"
BUDGET = 12  # the default number of the tuner's candidates for each shape


def bench(
    suite: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="square, models, decode, unaligned, narrow, deepbench; all (those six, the default); "
            f"{', '.join(kinds.KINDS)}; types (those nine); "
            + "".join(f"{', '.join(suites)}; {group} (all of those); " for group, suites in GROUPS.items())
            + f"{models.SUITE}, or {models.SUITE}/SECTION for one of {', '.join(models.SECTIONS)}; "
            + "fresh; overheads; quality. With --shapes, that file's suites. Repeat it, or use commas.",
        ),
    ] = None,
    shapes: Annotated[
        Path | None,
        typer.Option(
            metavar="CSV", help="Your own shapes: m, n, k and any of suite, name, trans_a, trans_b, batch."
        ),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TYPES", help="bf16 (the default), fp16, or bf16,fp16. For shapes and overheads."
        ),
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option(
            "--mode", metavar="MODE", help="burst, sustained, both of those (the default), or neighbours."
        ),
    ] = None,
    skip_slow: Annotated[
        bool, typer.Option("--skip-slow", help="Leave out peers that take long to compile.")
    ] = False,
    triton: Annotated[
        bool, typer.Option("--triton", help="Also race each shape against a tuned Triton matmul.")
    ] = False,
    tuned: Annotated[
        bool, typer.Option("--tuned", help="Also race each shape against the tuner's best. Saves no winners.")
    ] = False,
    budget: Annotated[
        int | None,
        typer.Option(metavar="COUNT", help=f"For --tuned: candidates for each shape ({BUDGET} by default)."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(metavar="NUMBER", help="For the suites that are drawn. The default is random."),
    ] = None,
    output: Output = None,
    plot: Plot = None,
    density_plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the sparse suite's speed against density.")
    ] = None,
    docs: Docs = None,
    saved: Annotated[
        list[Path] | None,
        typer.Option(
            "--from",
            metavar="PATH",
            help="Measure nothing: show a saved report, or a folder of them. Needs no GPU. Repeatable.",
        ),
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Measure nothing: list the chosen rows.")] = False,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For --suite quality: a model's .safetensors file.")
    ] = None,
    tensors: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="For --weights: only the matrices that match, as in '*.mlp.*'."),
    ] = None,
    stored_kn: Annotated[
        bool,
        typer.Option("--stored-kn", help="For --weights: the matrices are [K, N], as in GPT-2, not [N, K]."),
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For --suite quality: a language model, for perplexity."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For --model: the text to predict.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Race gemmsmith against cuBLAS and PyTorch. Measuring needs an NVIDIA GPU, and PyTorch with CUDA."""
    measuring = dtype or mode or skip_slow or triton or tuned or budget is not None or seed is not None
    if QUALITY in split_commas(suite or []) and not shapes:
        timing = measuring or output or plot or density_plot or docs or saved or list_only
        is_mixed = (weights or tensors or stored_kn) if model else text
        if not (weights or model) or is_mixed or timing or {*split_commas(suite or [])} != {QUALITY}:
            raise ValueError(
                "--suite quality needs --weights, which goes only with --tensors, --stored-kn and --json, "
                "or --model, which goes only with --text and --json."
            )
        if weights:
            show_quality(weights, tensors or "*", stored_kn, as_json)
        elif model:
            show_perplexity(model, text, as_json)
        return
    if weights or tensors or stored_kn or model or text:
        raise ValueError("--weights, --tensors, --stored-kn, --model and --text are for --suite quality.")
    if saved and (suite or shapes or measuring or output or list_only):
        raise ValueError("--from shows saved reports, and goes only with the plots, --docs and --json.")
    if list_only and (output or plot or density_plot or docs):
        raise ValueError("--list measures nothing, so it doesn't go with --output, a plot or --docs.")
    if budget is not None and (not tuned or budget < 2):
        raise ValueError("--budget goes with --tuned, and is at least 2: the planner's choice and one other.")
    require_outputs("bench", [shapes, *(saved or ())], output, plot, docs, density_plot)

    if saved:
        reports = read_reports(saved)
        listed = [report.as_dict() for report in reports] if as_json else None
        show_reports("bench", reports, listed, plot, docs, density_plot)
    else:
        chosen, typed, overheads = choose_shapes(shapes, suite or ["all"], [*NAMES, *models.NAMES, FRESH])
        names = [] if shapes else split_commas(suite or [])
        if FRESH in names or {*DRAWN} & {*suites_of(names)}:
            seed = new_seed() if seed is None else seed
            chosen += fresh_shapes(seed) if FRESH in names else []
        elif seed is not None:
            raise ValueError(f"--seed draws the suites {', '.join([FRESH, *DRAWN])}. Add one to --suite.")
        if (triton or tuned) and not chosen:
            raise ValueError("--triton and --tuned are for the suites of shapes, and --suite chooses none.")
        cases = _choose_cases(names, skip_slow, seed or 0)
        sections = models.sections_of(names)
        dtypes = [parse_dtype("--dtype", name, KERNEL_DTYPES) for name in split_commas(dtype or ["bf16"])]
        if dtype and (typed or cases or sections) and not (chosen or overheads):
            raise ValueError("These suites each have a type of their own. Leave out --dtype.")
        modes = _modes(mode or "both")
        if list_only:
            _list(chosen + typed, cases, sections, as_json)
            return
        if plot and not (chosen or typed):
            raise ValueError("--plot draws shapes, and --suite chooses none.")
        if density_plot and not any(case.suite == "sparse" for case in cases):
            raise ValueError("--density-plot draws the suite sparse. Add it to --suite.")
        work = Work(
            shapes=chosen,
            typed=typed,
            cases=cases,
            sections=sections,
            overheads=overheads,
            dtypes=list(dict.fromkeys(dtypes)),
            modes=modes,
            triton=triton,
            budget=(budget or BUDGET) if tuned else None,
            seed=seed,
        )
        report = measure(work, output)
        show_reports("bench", [report], report.as_dict() if as_json else None, plot, docs, density_plot)


def choose_shapes(
    path: Path | None, suites: Sequence[str], others: Sequence[str] = ()
) -> tuple[list[Shape], list[Shape], bool]:
    """Return the named suites' shapes, the number-type suites' shapes, and whether to measure overheads.

    `others` are the names of built-in suites that the caller handles itself.
    """
    shapes = list(dict.fromkeys(read_shapes(path or SHIPPED)))
    known = [*dict.fromkeys(shape.suite for shape in shapes), "all", OVERHEADS]
    known += [] if path else [*kinds.KINDS, kinds.GROUP, *others]
    names = [name for text in suites for name in ([text] if text in known else split_commas([text]))]
    for name in names:
        if name not in known:
            raise ValueError(f"There is no suite {name!r}. Choose from {', '.join(known)}.")
    typed = [
        x
        for name in kinds.KINDS
        if not path and {name, kinds.GROUP} & {*names}
        for x in kinds.shapes_of(name)
    ]
    return [shape for shape in shapes if "all" in names or shape.suite in names], typed, OVERHEADS in names


def _choose_cases(names: Sequence[str], skip_slow: bool, seed: int) -> list[Case]:
    if (named := {*names} & {*NAMES}) and not importlib.util.find_spec("torch"):
        raise RuntimeError(f"--suite {min(named)} needs PyTorch, even with --list. Install it.")
    return [
        replace(case, peers=[peer for peer in case.peers if not (peer.slow and skip_slow)])
        for case in cases_of(names, seed)
    ]


def _modes(text: str) -> Sequence[str]:
    if text not in (*MODES, "both"):
        raise ValueError(f"--mode is {text!r}. Choose from {', '.join(MODES)}, both.")
    return ["burst", "sustained"] if text == "both" else [text]


def _list(shapes: Sequence[Shape], cases: Sequence[Case], sections: Sequence[str], as_json: bool) -> None:
    keys = "suite", "name", "size", "dtype"
    if as_json:
        listed = [{key: vars(c)[key] for key in keys} | {"peers": [p.name for p in c.peers]} for c in cases]
        print_json([*map(vars, shapes), *listed, *({"suite": models.SUITE, "name": x} for x in sections)])
        return
    if shapes or not (cases or sections):
        columns = [tables.Column(title) for title in ("Suite", "Name", "MxNxK")]
        print_tables([tables.Table("Shapes", columns, [[s.suite, s.name, s.size] for s in shapes])])
    if cases:
        columns = [tables.Column(title) for title in ("Suite", "Case", "Size", "Type", "Peers")]
        rows = [[*(vars(c)[key] for key in keys), "; ".join(p.name for p in c.peers)] for c in cases]
        print_tables([tables.Table("Cases", columns, rows)])
    if sections:
        columns = [tables.Column(title) for title in ("Section", "Measures")]
        print_tables([tables.Table("Whole models", columns, [[x, models.SECTIONS[x]] for x in sections])])
