"""The Hopper kernels that decode a codebook in their main loop."""

from itertools import cycle

import numpy as np
import pytest
from support.codebooks import coded
from support.compiling import complaints
from support.layouts import COLUMNS, ROWS
from support.numbers import BF16, F16, F32, assert_same_bits, integers, normal, product
from support.targets import Target, cases

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.planner.menu import CODED as MENU

WITH_BITS = [(x, 8 if x.block_n == 384 else bits) for x, bits in zip(MENU, cycle((8, 4, 2)))]


def pins(design):
    return gs.Params(pack=False, **{name: x for name, x in design._asdict().items() if name != "blocks"})


def only_hopper(target):
    if target.simulator:
        assert ["_bits" in x.name for x in target.simulator.launches[-1:]] == [True]
        assert not any("pack" in x.name for x in target.simulator.launches)


def designs():
    for turn, (design, bits) in enumerate(WITH_BITS):
        marks = [] if turn % 11 == 0 else [pytest.mark.exhaustive]
        name = "_".join(map(str, (*design, bits)))
        yield pytest.param(design, bits, (128, 32, None, 48)[turn % 4], id=name, marks=marks)


@pytest.mark.parametrize(("design", "bits", "group"), list(designs()))
def test_each_design_is_exact(target, design, bits, group):
    target.simulate(multiprocessors=design.cluster)
    m, n, k = (
        design.block_n - 3,
        (300 if target.on_gpu else 2) * design.block_m + 8,
        1504 if target.on_gpu else 535,
    )
    (q, (table, scales)), x = coded(target, (n, k), bits, group), integers((m, k))
    result = gs.linear(target.input(x), q, out_dtype=F32 if bits == 2 else None, params=pins(design))
    target.check(result, product(x, (table * scales).T))
    only_hopper(target)


@pytest.mark.exhaustive
@cases(
    ("kept", "multiplied"), {"bf16": (BF16, BF16), "fp32_as_fp16": (F32, F16), "fp16_as_bf16": (F16, BF16)}
)
def test_each_factor_and_their_product_is_rounded_once(target, kept, multiplied):
    q, (table, scales) = coded(target, (130, 64), 8 if kept == F32 else 4, 16, kept, normal)
    result = gs.matmul(q, target.input(np.eye(64, dtype=multiplied), COLUMNS if kept == F16 else ROWS))
    expected = (table.astype(multiplied).astype(F32) * scales.astype(multiplied).astype(F32)).astype(
        multiplied
    )
    assert_same_bits(target.result(result), expected + np.array(0, multiplied))
    only_hopper(target)


def test_batches_a_tuple_and_an_epilogue(target):
    (gate, of_gate), (up, of_up) = (coded(target, (136, 200), bits, 64) for bits in (4, 8))
    x, values = integers((2, 3, 200)), integers((136,))
    bias = target.input(values)
    result = gs.linear(
        target.input(x), (gate, up), epilogue=lambda g, u: gs.relu(g + bias) - u, out_dtype=F32
    )
    g, u = (product(x, (table * scales).T) for table, scales in (of_gate, of_up))
    target.check(result, np.maximum(g + values, 0) - u)
    only_hopper(target)


def _large(bits, n=8192):
    codes = np.zeros((n, 4096 * bits // 8), np.uint8)
    return gs.Codebook(codes, np.ones(2**bits, BF16), np.ones((n, 32), BF16), bits=bits, group=128)


def test_the_widest_tile_needs_codes_that_leave_it_the_registers():
    x, params = np.empty((384, 4096), BF16), gs.Params(block_n=384, pack=False)
    assert gs.explain(x, _large(8).T, params=params, device=H200).params.block_n == 384
    with pytest.raises(ValueError, match=r"registers|up to 256"):
        gs.explain(x, _large(4).T, params=params, device=H200)


def test_a_thin_product_makes_no_copy_and_a_tall_one_may():
    for bits, m, copies in ((8, 8000, True), (4, 1, False), (4, 64, False), (4, 256, False)):
        q = _large(bits, 1024 if copies else 8192)
        assert (
            gs.explain(np.empty((m, 4096), BF16), q.T, device=H200).scratch_bytes >= 1.9 * q.nbytes
        ) == copies
    assert gs.explain(np.empty((16, 8192), BF16), q, device=H200).scratch_bytes < 2 * q.nbytes


@pytest.mark.exhaustive
@pytest.mark.parametrize(("design", "bits"), WITH_BITS, ids=str)
def test_each_design_compiles_cleanly(design, bits):
    x, params = Target().output((64, 4096)), pins(design)
    assert complaints(gs.explain(x, _large(bits).T, params=params, device=H200).source) == ""


@cases("dtype", {"bf16": BF16, "fp32": F32})
@pytest.mark.parametrize("block_n", [48, 128])
def test_an_epilogues_matrices_and_its_results_lie_across_the_tiles(target, dtype, block_n):
    """The weight's rows are a tile's, so these go through shared memory transposed."""
    (q, (table, scales)), x = coded(target, (200, 128), 4, 64), integers((147, 128))
    values, params = integers((147, 200), dtype), gs.Params(pack=False, kernel="persistent", block_n=block_n)
    residual, outs = target.input(values), (target.output((147, 200), F32), target.output((147, 200), dtype))
    gs.linear(target.input(x), q, epilogue=lambda acc: (acc + residual, acc), out=outs, params=params)
    target.check(outs[0], product(x, (table * scales).T) + values)
    target.check(outs[1], product(x, (table * scales).T))


@pytest.mark.parametrize(("bits", "group", "block_n"), [(8, 16, 16), (4, 48, 104), (2, 128, 64)])
def test_a_gradient_decodes_the_codebook_in_its_main_loop(target, bits, group, block_n):
    (q, (table, scales)), d = coded(target, (555, 264), bits, group), integers((13, 555))
    result = gs.matmul(target.input(d), q, out_dtype=F32, params=gs.Params(block_n=block_n, pack=False))
    target.check(result, product(d, table * scales))
    only_hopper(target)
