"""Every kernel that the planner can choose gives exact products."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from support.designs import Variant, programs
from support.layouts import TRANSPOSES
from support.numbers import BF16, F16, operands
from support.targets import Target

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.planner.menu import MENU, widths_around

LATER = [], [pytest.mark.exhaustive]
ROTATING = [Variant.rotating(design, turn).parameter() for turn, design in enumerate(MENU)]
EVERY = [
    Variant(
        design, transposes, (BF16, F16)[(turn + i + swap) % 2], (turn // 2 + i // 2 + swap) % 2, swap
    ).parameter()
    for turn, design in enumerate(MENU)
    for (i, transposes), swap in itertools.product(enumerate(TRANSPOSES), (False, True))
    if swap == (turn // 4 + i.bit_count()) % 2  # each layout once, two of them swapped
]


def shapes(variant, fill_the_gpu):
    """Ragged at every edge, but with rows of whole 16 bytes. K is one step, then more than the ring holds."""
    design = variant.design
    height, width = design.block_m * design.cluster_m, design.block_n * design.cluster_n
    long_k = (variant.params().stages + 1) * 64 * design.split - 27
    sizes = [(height + 9, width + 8, 56), (height - 7, width + 8, long_k)]
    if fill_the_gpu:
        side = math.ceil((2.2 * H200.multiprocessors * design.blocks / design.cluster) ** 0.5)
        sizes += [(side * height - 7, side * width - 8, k) for k in (56, long_k)]
    return [(cols, rows, k) if variant.swap else (rows, cols, k) for rows, cols, k in sizes]


def check(target, variant, fill_the_gpu=False):
    target.simulate(multiprocessors=variant.design.cluster)  # so that each block takes several tiles
    for shape in shapes(variant, fill_the_gpu):
        a, b = operands(*shape, variant.dtype)
        target.check_product(a, b, variant.layouts, variant.out_layout, variant.out_dtype, variant.params())


@pytest.mark.parametrize(
    "variant", [Variant.rotating(x, turn).parameter(marks=LATER[turn % 3 > 0]) for turn, x in enumerate(MENU)]
)
def test_each_design_is_exact(target, variant):
    check(target, variant, fill_the_gpu=target.on_gpu)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", EVERY)
def test_each_design_is_exact_in_every_form(target, variant):
    check(target, variant)


def test_a_design_is_turned_only_where_its_epilogue_reads_no_matrix():
    x, weight, residual = (np.empty(shape, BF16) for shape in ((144, 4096), (16896, 4096), (144, 16896)))
    for added, is_transposed in (residual[0], True), (residual, False):
        params = gs.explain(x, weight.T, epilogue=lambda acc, y=added: acc + y, device=H200).params
        assert (params.swap and params.kernel != "split_k") == is_transposed


@pytest.mark.parametrize("variant", ROTATING)
def test_the_pins_select_the_design(variant):
    design, dtypes = variant.design, (variant.dtype, variant.dtype, variant.out_dtype)
    for m, n, k in shapes(variant, fill_the_gpu=False):
        kinds = zip([(m, k), (k, n), (m, n)], dtypes, (*variant.layouts, variant.out_layout), strict=True)
        (program,) = programs(*(Target().output(*kind) for kind in kinds), variant.params())
        assert program.name.startswith(design.kernel)
        widest = [design.block_n, *widths_around(design, b_k_major=variant.form().b_k_major)[-1:]]
        assert any(f"{design.block_m}x{x}" in program.name for x in widest)
        assert program.blocks_per_multiprocessor == design.blocks


@pytest.mark.parametrize("design", [x for x in MENU if x.split == 2 and x.cluster > 2][::4], ids=str)
def test_a_split_through_scratch_memory_with_multicast_is_exact(target, design):
    variant = Variant.rotating(design, design.block_n // 16)
    m, n, _ = shapes(variant, fill_the_gpu=False)[1]
    a, b = operands(m, n, 680, variant.dtype)
    params = replace(variant.params(), split=10)
    target.check_product(a, b, variant.layouts, variant.out_layout, variant.out_dtype, params)
