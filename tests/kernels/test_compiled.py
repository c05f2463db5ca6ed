"""With no GPU: the shipped kernels compile with no spill, and with their wgmmas left asynchronous."""

import numpy as np
import pytest
from support.compiling import complaints
from support.designs import Variant
from support.layouts import AWKWARD, ODD_PITCH, ROWS
from support.numbers import F32
from support.targets import Target, cases

import gemmsmith as gs
from gemmsmith import lang
from gemmsmith.backends.device import H200, MODELS
from gemmsmith.planner.candidates import build
from gemmsmith.planner.menu import MENU, ONE_WIDTH

# The first two get every tile of MENU. test_any_width.py has the wide tiles that the others get.
USES = ("one_width", "unaligned", "plain", "bias", "residual", "fp32")


def source_of(variant, use):
    if use == "one_width":
        return lang.to_cuda(build(variant.design, variant.swap, None, variant.form(), H200).kernel.program)
    a, b, out = variant.samples()
    bias, residual = Target().output((64,), a.dtype), Target().output(out.shape, a.dtype, variant.out_layout)
    epilogues = {"bias": lambda acc: acc + bias, "residual": lambda acc: gs.relu(acc + bias) + residual}
    if use == "unaligned":
        out = Target().output(out.shape, out.dtype, variant.out_layout._replace(gap=1))
    return gs.explain(a, b, out=out, epilogue=epilogues.get(use), params=variant.params(), device=H200).source


def variants():
    for turn, design in enumerate(MENU):
        for i, use in enumerate(USES if design in ONE_WIDTH else USES[:2]):
            turned = Variant.rotating(design, turn + i)
            variant = Variant(design, turned.transposes, turned.dtype, use == "fp32", turned.swap)
            first_tier = turn == i * (len(MENU) - 1) // (len(USES) - 1)
            yield variant.parameter(use, marks=[] if first_tier else [pytest.mark.exhaustive])


@pytest.mark.parametrize(("variant", "use"), list(variants()))
def test_a_design_compiles_cleanly(variant, use):
    assert complaints(source_of(variant, use)) == ""


@cases("layout", {"rows": ROWS, "odd_pitch": ODD_PITCH, "steps": AWKWARD["steps"]})
def test_the_elementwise_kernel_compiles_cleanly(layout):
    a, b, c = Target().output((64, 0)), Target().output((0, 64)), Target().output((64, 64), layout=layout)
    assert complaints(gs.explain(a, b, epilogue=lambda acc: c, device=H200).source) == ""


@pytest.mark.parametrize(
    "architecture",
    ["sm_120", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("sm_90", "sm_100", "sm_121"))],
)
def test_no_kernel_calls_into_the_driver(architecture):
    """Such a call makes the driver reserve a stack for every thread that the GPU can hold."""
    pytest.importorskip("cuda.bindings.nvrtc")
    from gemmsmith.backends.cuda.compiler import compile_source

    device = MODELS.get(architecture, MODELS["sm_120"])
    weight = np.ones((64, 1024), np.float16)
    streaming = gs.explain(weight[:4], gs.quantize(weight, bits=4).T, device=device).source
    assert "cp.async.bulk.tensor" in streaming
    for source in (streaming, gs.explain(weight, weight.T, device=device).source):
        assert b"__cuda_syscall" not in compile_source(source, architecture).cubin


def crowded(args):
    """Holds 100 values at once, where 1,024 threads can have 64 registers each."""
    data, thread = args.pointer("data", F32), lang.thread_index()
    values = [data[thread + 1024 * i] for i in range(100)]
    lang.sync_block()
    for i, value in enumerate(reversed(values)):
        data[thread + 1024 * i] = value


def impatient(args):
    """Reads an accumulator while its wgmma is in flight."""
    out, tile = args.pointer("out", F32), lang.shared(8192, lang.BF16, align=1024)
    descriptor = lang.matrix_descriptor(tile, leading=128, stride=1024, swizzle=128)
    acc = lang.Registers.filled(8, 0.0)
    for step in lang.loop(0, args.scalar("steps", lang.I32), unroll=1):
        lang.wgmma_fence()
        lang.wgmma(acc, descriptor, descriptor, lang.BF16, accumulate=step > 0)
        lang.wgmma_commit()
        lang.wgmma_wait(1)
        out[step] = acc[0]
    lang.wgmma_wait(0, acc)


@pytest.mark.parametrize(
    ("kernel", "threads", "remark"), [(crowded, 1024, "spill"), (impatient, 128, "Performance Loss")]
)
def test_the_check_catches_a_planted_fault(kernel, threads, remark):
    assert remark in complaints(lang.to_cuda(lang.trace(kernel, kernel.__name__, threads=threads)))
