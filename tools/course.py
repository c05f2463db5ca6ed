"""Rewrite the generated parts of the course, in docs/course/. Run it with no arguments.

A part lies between `<!-- KIND STEP -->` and `<!-- end -->`. The keys of `PARTS` are the kinds.
"""

import ast
import contextlib
import difflib
import re
import tempfile
import textwrap
from dataclasses import astuple
from pathlib import Path

from course_solutions import SOLUTIONS

from gemmsmith.backends.device import MODELS
from gemmsmith.bench.ladder.entry import Entry
from gemmsmith.bench.ladder.published import published_report
from gemmsmith.bench.ladder.simulation import simulate
from gemmsmith.bench.step_tables import COUNTERS, counter_cells
from gemmsmith.bench.tables import figure
from gemmsmith.ladder import FAMILIES, STEPS
from gemmsmith.ladder.own_step import load_step, starting_text

PAGES = sorted(Path(__file__).parents[1].glob("docs/course/*.md"), key=lambda x: (x.name.find("-"), x.name))
PART = re.compile(r"(<!-- (\w+) ([\w.]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(titles, rows):
    lines = [titles, ["---", *["---:"] * (len(titles) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def excerpt(source):
    """Return a step's lines without its docstring, its imports and its checks of the params."""
    tree, lines = ast.parse(source), source.splitlines()
    calls = [x for x in ast.walk(tree) if isinstance(x, ast.Call) and ast.unparse(x.func) == "require"]
    hidden = {i for x in calls for i in range(x.lineno - 1, x.end_lineno)}
    first = next(x.lineno for x in tree.body if isinstance(x, ast.ClassDef)) - 1
    return [line for i, line in enumerate(lines) if i >= first and i not in hidden]


def diff(old, new, context):
    lines = list(difflib.unified_diff(old, new, n=context, lineterm=""))[3:]
    return "\n".join(["```diff", *("  ..." if x.startswith("@@") else x.rstrip() for x in lines), "```"])


def code(step):
    link = f"[`{step.full_name}`](../../src/gemmsmith/ladder/{step.family.name}/{step.name}.py)"
    if step.parent is None:  # `python` would mark an example that runs by itself
        return "\n".join([f"This is {link}:\n", "```py", *excerpt(step.source), "```"])
    changes = diff(excerpt(step.parent.source), excerpt(step.source), context=1)
    return f"{link} changes these lines of `{step.parent.full_name}`:\n\n{changes}"


def speed(step):
    report = published_report(step.family.name)
    results = {(x.name, x.sums): x for x in report.steps}
    own = results[step.name, "fp32"]
    shapes = {x.shape.n: x.shape for x in own.timings}
    labels = {n: f"{n}³" if x.m == n else f"{x.m}x{n}x{n}" for n, x in shapes.items()}
    sizes = sorted(labels)

    def rows_of(result, note):
        speeds = [result.speed(size) for size in sizes]
        yield [f"TFLOP/s{note}", *(figure(x.tflops) for x in speeds)]
        if result.parent and not note:
            before = [results[result.parent, result.sums].speed(size) for size in sizes]
            gains = (f"{x.tflops / y.tflops:.2f}x" for x, y in zip(speeds, before, strict=True))
            yield [f"Gain over `{result.parent}`", *gains]
        yield [f"Of {report.peer}{note}", *(f"{x.ratio:.1%}" for x in speeds)]

    rows, errors = list(rows_of(own, "")), f"{own.timing(sizes[-1]).relative_error:.1e}"
    if narrow := results.get((step.name, "fp16")):
        rows += rows_of(narrow, ", with fp16 sums")
        errors += f", or {narrow.timing(sizes[-1]).relative_error:.1e} with fp16 sums"
    registers, _, shared_bytes, blocks, warps = astuple(own.footprint)
    return (
        f"{table([f'Measured on {report.card}', *map(labels.get, sizes)], rows)}\n\n"
        f"Registers per thread: {registers}. Shared bytes per block: {shared_bytes:,}. "
        f"Blocks per SM: {blocks}, with {warps} warps in all.\n"
        f"Relative error at {labels[sizes[-1]]}: {errors}."
    )


def origin(_):
    rows = []
    for name in FAMILIES:
        report = published_report(name)
        versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
        rows.append(f"- `{name}` was measured on {report.card}, {report.date[:10]}, with {versions}.")
    return "\n".join(textwrap.fill(x, 120, subsequent_indent="  ", break_on_hyphens=False) for x in rows)


def solved(step):
    text = starting_text(step)
    for old, new in SOLUTIONS[step.full_name].items():
        if text.count(old) != 1:
            raise ValueError(f"{step.full_name} has {old!r} {text.count(old)} times. Update its solution.")
        text = text.replace(old, new)
    return text


def solution(step):
    return diff(starting_text(step).splitlines(), solved(step).splitlines(), context=0)


def simulated(step):
    entry = Entry(step, MODELS["sm_90"], {})
    simulate(entry)
    return entry.result


def outcome(step):
    """Return what `gemmsmith ladder mine.py` finds in the solution: its counters, or its fault."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("mine.py").write_text(solved(step), encoding="utf-8")
        result = simulated(load_step(Path("mine.py")))
    if result.problem:
        message = re.sub(r"\S*[/\\](\w+\.py):\d+", r"\1", result.problem)  # the package's place varies
        return f"```text\n{textwrap.fill(message, 110)}\n```"
    return table(["Step", *COUNTERS], [[x.name, *counter_cells(x)] for x in (simulated(step), result)])


PARTS = {"code": code, "speed": speed, "origin": origin, "solution": solution, "outcome": outcome}


def rewritten(text, kinds=PARTS):
    def part(match):
        opening, kind, name, closing = match.groups()
        return f"{opening}\n{PARTS[kind](STEPS.get(name))}\n\n{closing}" if kind in kinds else match[0]

    return PART.sub(part, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rewritten(page.read_text(encoding="utf-8")), encoding="utf-8")
