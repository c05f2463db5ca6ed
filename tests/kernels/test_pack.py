"""An operand that no tensor map can describe is copied once, and no other operand is."""

import numpy as np
import pytest
from support.designs import PERSISTENT
from support.layouts import AWKWARD, ODD_PITCH, ROWS, TRANSPOSES
from support.numbers import BF16, operands
from support.targets import cases, on

import gemmsmith as gs
from gemmsmith.backends.device import H200


def packs(target):
    return sum(launch.name.count("pack") for launch in target.simulator.launches)


@cases("layout", AWKWARD)
@pytest.mark.parametrize("which", ["a", "b", "ab"])
def test_awkward_operands_are_packed(target, layout, which):
    layouts = [layout if name in which else ROWS for name in "ab"]
    target.check_product((37, 75), (75, 43), layouts, params=PERSISTENT)
    assert target.on_gpu or packs(target) == len(which)


@on("simulator")
@cases("layouts", TRANSPOSES)
def test_no_transpose_is_packed(target, layouts):
    target.check_product((37, 75), (75, 43), layouts)
    assert len(target.simulator.launches) == 1


@pytest.mark.parametrize(("m", "k"), [(1100, 3), (5, 1023), (5, 1025), (3, 2051), (131, 33)])
def test_any_number_of_blocks_down_and_across(target, m, k):
    target.check_product((m, k), (k, 8), (AWKWARD["steps"], ROWS), params=PERSISTENT)


def test_the_padding_of_a_copy_is_never_read(target):
    # An allocator is likely to give the second call the first one's scratch memory, full of NaN.
    a, b = operands(16, 16, 40)
    target.check_product(np.full(a.shape, np.nan, BF16), b, (ODD_PITCH, ROWS), params=PERSISTENT)
    target.check_product(a[:, :33], b[:33], (ODD_PITCH, ROWS), params=PERSISTENT)


def test_a_copy_of_short_rows_is_not_swollen_by_padding():
    a, b = np.empty((100_000, 3), np.float16), np.empty((3, 64), np.float16)
    explanation = gs.explain(a, b, device=H200, params=gs.Params(kernel="persistent"))
    assert a.nbytes <= explanation.scratch_bytes < 1.01 * a.nbytes


def test_two_packs_share_a_launch(target):
    target.check_product((70, 1030), (1030, 19), (AWKWARD["odd_pitch"], AWKWARD["steps"]), params=PERSISTENT)
    assert target.on_gpu or len(target.simulator.launches) == 2
