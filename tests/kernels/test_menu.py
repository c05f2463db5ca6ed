"""Every kernel that the planner can choose gives exact products."""

import itertools
import math

import pytest
from support.designs import Variant, programs
from support.layouts import TRANSPOSES
from support.numbers import BF16, F16, operands
from support.targets import Target

from gemmsmith.backends.device import H200
from gemmsmith.planning.menu import MENU

ROTATING = [Variant.rotating(design, turn).parameter() for turn, design in enumerate(MENU)]
EVERY = [
    Variant(design, transposes, dtype, wide, swap=bool((turn + wide + (dtype == F16)) % 2)).parameter()
    for turn, design in enumerate(MENU)
    for transposes, dtype, wide in itertools.product(TRANSPOSES, (BF16, F16), (False, True))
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


@pytest.mark.parametrize("variant", ROTATING)
def test_each_design_is_exact(target, variant):
    check(target, variant, fill_the_gpu=target.on_gpu)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", EVERY)
def test_each_design_is_exact_in_every_form(target, variant):
    check(target, variant)


@pytest.mark.parametrize("variant", ROTATING)
def test_the_pins_select_the_design(variant):
    design, dtypes = variant.design, (variant.dtype, variant.dtype, variant.out_dtype)
    for m, n, k in shapes(variant, fill_the_gpu=False):
        kinds = zip([(m, k), (k, n), (m, n)], dtypes, (*variant.layouts, variant.out_layout), strict=True)
        (program,) = programs(*(Target().output(*kind) for kind in kinds), variant.params())
        assert program.name.startswith(design.kernel)
        assert f"{design.block_m}x{design.block_n}" in program.name
        assert program.blocks_per_multiprocessor == design.blocks
