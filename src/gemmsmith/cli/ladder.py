"""`gemmsmith ladder`: its options, and which of them go together."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from gemmsmith.bench.step_rows import as_list
from gemmsmith.cli.options import Docs, Json, Output, Plot, split_commas
from gemmsmith.cli.reports import require_outputs, save_report, show_reports

# An option that chooses what the command does, and all that it goes with.
_COMPANIONS = {
    "--copy": (),
    "--diff": (),
    "--source": ("--arch", "--params"),
    "--from": ("--plot", "--docs", "--json"),
    "--simulate": ("--params", "--fp16-sums", "--resources", "--output", "--json"),
}


def ladder(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[FAMILY|STEP|FILE]",
            help="Such as fma, fma.naive, naive or mine.py. Default: every step that the GPU can run.",
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option(metavar="N,...", help="Sizes to time. Default: doubling from 512 to the headline size."),
    ] = None,
    params: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Pin params, such as block_m=64,block_k=16."),
    ] = None,
    fp16_sums: Annotated[
        bool, typer.Option("--fp16-sums", help="Also run the steps that can add in fp16, with such sums.")
    ] = False,
    simulate: Annotated[
        str | None, typer.Option(metavar="ARCH", help="Use the simulator: sm_90, sm_80, gfx1100 or gfx942.")
    ] = None,
    resources: Annotated[
        bool,
        typer.Option("--resources", help="Show registers and occupancy even when simulating several steps."),
    ] = False,
    copy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Start your own copy of a step, such as mine.py.")
    ] = None,
    diff: Annotated[bool, typer.Option("--diff", help="Print only the change from the parent step.")] = False,
    source: Annotated[bool, typer.Option("--source", help="Print only a step's CUDA or HIP.")] = False,
    arch: Annotated[
        str | None, typer.Option("--arch", metavar="ARCH", help="For --source. Default: the GPU's, or sm_90.")
    ] = None,
    output: Output = None,
    plot: Plot = None,
    docs: Docs = None,
    saved: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Run nothing: show a saved report.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check the steps from the naive kernel to the library's own, and time or simulate them."""
    given = {
        "--copy": copy,
        "--diff": diff,
        "--source": source,
        "--from": saved,
        "--simulate": simulate,
        "--arch": arch,
        "--sizes": sizes,
        "--params": params,
        "--fp16-sums": fp16_sums,
        "--resources": resources,
        "--output": output,
        "--plot": plot,
        "--docs": docs,
        "--json": as_json,
    }
    for mode, companions in _COMPANIONS.items():
        for option, value in given.items():
            if given[mode] and value and option not in (mode, *companions):
                raise ValueError(f"{mode} doesn't go with {option}.")
    if arch and not source:
        raise ValueError("--arch goes with --source. To check the steps for another GPU, use --simulate.")
    require_outputs("ladder", [saved], output, plot, docs)
    from gemmsmith.cli import steps

    if docs and steps.is_file(name):
        raise ValueError("--docs links to the library's own steps, so it doesn't go with a file of yours.")
    if copy:
        steps.start_copy(name, copy)
        return
    if diff:
        steps.print_diffs(name)
        return
    if source:
        steps.print_source(name, arch, params or [])
        return
    if saved:
        report = steps.read(saved, name)
        if (plot or docs) and report.peer is None:
            raise ValueError("--plot and --docs need times, and this report is from the simulator.")
    else:
        cubes = _parse_sizes(sizes or [])
        device, peer = steps.place(simulate, needs_gpu=bool(sizes or plot or docs))
        entries = steps.enter(name, device, params or [], fp16_sums)
        is_single = steps.is_file(name) or len({entry.step for entry in entries}) == 1
        report = steps.run(entries, peer, cubes, resources or is_single)
        save_report(report, output)
        if is_single and not as_json:
            steps.print_opening(entries[-1] if steps.is_file(name) else entries[0])
        if peer is None and not as_json:
            steps.print_published(report)
    show_reports("ladder", [report], as_list(report.steps) if as_json else None, plot, docs)


def _parse_sizes(texts: list[str]) -> list[int]:
    for text in split_commas(texts):
        if not re.fullmatch("0*[1-9][0-9]{0,5}", text):
            raise ValueError(f"--sizes has {text!r}. Write sizes from 1 to 999999, such as 1000,4096.")
    return sorted(set(map(int, split_commas(texts))))
