"""Rewrite the tables and pictures in docs/performance/ from the reports there. Run it with no arguments."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from gemmsmith.bench.density import plot_densities
from gemmsmith.bench.page import updated_page
from gemmsmith.bench.plot import plot, render
from gemmsmith.bench.report import read_report

FOLDER = Path(__file__).parents[1] / "docs" / "performance"

# Each page shows these reports.
PAGES = {
    "models": ["whole-models", "overheads"],
    "dense": ["dense-burst", "dense-neighbours", "dense-sustained", "fresh-burst", "kernels-burst"],
    "science": ["types-burst", "science-burst"],
    "quantized": ["structured-burst"],
    "fused": ["framework-burst", "reducing-burst", "pytorch-burst"],
}

DENSE = ("square", "models", "decode", "narrow", "deepbench")
WIDEST = 8  # the picture draws larger ratios at its edge


def shapes(reports, suites, mode="burst"):
    rows = (x for report in reports for x in report.rows if x.shape.suite in suites and x.mode == mode)
    return [x.speed.ratio for x in rows if x.speed and x.speed.ratio]


def cases(reports, suites, peers):
    """Return each case's ratio to the fastest of these peers."""
    rows = (x for report in reports for x in report.cases if x.suite in suites)
    ratios = ([x.ratio(peer) for peer in x.peers if peer.name in peers and x.ratio(peer)] for x in rows)
    return [min(x) for x in ratios if x]


def models(reports, variant, compiled):
    rows = (x for report in reports for x in report.models if x.section != "host" and x.variant == variant)
    return [x.ratio for x in rows if x.ratio and ("compiled" in x.label) == compiled]


def overview_lines(reports):
    pytorch = "eager PyTorch", "torch.compile", "cuBLASLt fused", "torch.addmm", "fused Triton"
    cusparse = "cuSPARSE CSR", "cuSPARSE BSR", "cuSPARSE Blocked-ELL"
    return {
        ("Whole models in bf16", "eager PyTorch"): models(reports, "bf16", False),
        ("Whole models in 4 bits", "eager PyTorch in bf16"): models(reports, "4-bit", False),
        ("Whole models in bf16, compiled", "Inductor"): models(reports, "bf16", True),
        ("bf16, common shapes", "cuBLAS"): shapes(reports, DENSE),
        ("bf16, among PyTorch's kernels", "cuBLAS"): shapes(reports, DENSE, "neighbours"),
        ("bf16, random shapes", "cuBLAS"): shapes(reports, ["fresh"]),
        ("fp32, fp64 and complex64", "cuBLAS"): cases(reports, ["wide_types"], ["cuBLAS"]),
        ("Tiny, thin and extreme shapes", "cuBLAS"): cases(reports, ["corners", "extremes"], ["cuBLAS"]),
        ("The same in CuPy, by the wall clock", "CuPy"): cases(reports, ["libraries"], ["cupy.matmul"]),
        ("The same in JAX, one call at a time", "JAX"): cases(reports, ["libraries"], ["jnp.matmul"]),
        ('precision="split"', "cuBLAS"): shapes(reports, ["split"])
        + cases(reports, ["residues"], ["cuBLAS"]),
        ("Symmetric products", "cuBLAS's GEMM"): cases(reports, ["symmetric"], ["cuBLAS"]),
        ("Quantized weights", "cuBLAS in bf16"): cases(reports, ["formats", "quantized"], ["cuBLAS bf16"]),
        ("fp8 with block scales", "DeepGEMM"): cases(reports, ["block_scales"], ["DeepGEMM"]),
        ("Layers of experts", "PyTorch in bf16"): cases(reports, ["moe"], pytorch),
        ("Block-sparse products", "cuSPARSE's best"): cases(reports, ["sparse"], cusparse),
        ("Epilogues", "PyTorch's best"): cases(reports, ["epilogues"], pytorch),
        ("Reductions and the loss", "PyTorch or Triton"): cases(
            reports, ["reductions", "cross_entropy"], pytorch
        ),
        ("The kernel for other GPUs", "cuBLAS on Hopper"): cases(
            reports, ["mma_sync"], ["cuBLAS, with wgmma"]
        ),
    }


def overview(reports):
    lines = {names: ratios for names, ratios in overview_lines(reports).items() if ratios}
    figure = Figure(figsize=(8, 0.8 + 0.24 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for y, ratios in enumerate(lines.values()):
        colours = ["C0" if x >= 1 else "C3" for x in ratios]
        axes.scatter(
            [min(x, WIDEST) for x in ratios], [y] * len(ratios), 16, colours, alpha=0.5, linewidths=0
        )
        axes.plot(min(statistics.geometric_mean(ratios), WIDEST), y, "k|", markersize=11)
    ticks = [0.5, 0.7, 1, 1.5, 2, 3, 4, 6]
    axes.set_xscale("log")
    axes.set_xticks([*ticks, WIDEST], [*map(str, ticks), f"{WIDEST}+"])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(lines)), [what for what, _ in lines])
    axes.secondary_yaxis("right").set_yticks(range(len(lines)), [f"against {peer}" for _, peer in lines])
    axes.set_ylim(len(lines) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.set_xlabel("The peer's time over gemmsmith's. A dot is one row, and a bar is the geometric mean.")
    axes.set_title("gemmsmith on " + ", ".join(dict.fromkeys(x.card for x in reports)))
    return figure


def reports_of(page):
    return [read_report(FOLDER / f"{name}.json") for name in PAGES[page]]


def updated(page):
    return updated_page(FOLDER / f"{page}.md", "bench", reports_of(page), None)


if __name__ == "__main__":
    for page in PAGES:
        (FOLDER / f"{page}.md").write_text(updated(page), encoding="utf-8")
    every = [report for page in PAGES for report in reports_of(page)]
    (FOLDER / "overview.png").write_bytes(render(lambda: overview(every), "png"))
    (FOLDER / "dense.png").write_bytes(plot(reports_of("dense"), "png"))
    (FOLDER / "sparse.png").write_bytes(plot_densities(reports_of("quantized"), "png"))
