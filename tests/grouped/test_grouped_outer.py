"""The product whose K is ragged: a matrix for each group of tokens."""

import numpy as np
import pytest
from support.compiling import complaints
from support.layouts import COLUMNS, ODD_PITCH, ROWS
from support.numbers import BF16, F32, integers, product
from support.targets import cases, on

import gemmsmith as gs
from gemmsmith.api.explaining import explanation_of
from gemmsmith.backends.device import H200
from gemmsmith.core.call import Call, Options
from gemmsmith.formats.groups import spread
from gemmsmith.frontends.routing import dispatch, signature_of

KERNELS = {name: gs.Params(kernel=name) for name in ("persistent", "mma", "portable")}
PAIRS = gs.Params(kernel="persistent", block_m=128, block_n=256, cluster_m=2)


def grouped_outer(a, b, offsets, params, out_dtype):
    flat = dispatch(Call(spread(a, offsets), (b,), options=Options(out_dtype, params)))
    return flat.reshape(len(offsets), a.shape[1], b.shape[1])


def check(target, a, b, offsets, params=None, layouts=(ROWS, ROWS), out_dtype=None):
    ends = np.maximum.accumulate(np.clip([0, *offsets], 0, len(a)))
    expected = np.zeros((len(offsets), a.shape[1], b.shape[1]), F32)
    for i in range(len(offsets)):
        expected[i] = product(a[ends[i] : ends[i + 1]].T, b[ends[i] : ends[i + 1]])
    placed = *map(target.input, (a, b), layouts), target.input(np.array(offsets, np.int64))
    target.check(grouped_outer(*placed, params=params, out_dtype=out_dtype), expected, out_dtype or a.dtype)


@cases("params", KERNELS | {"pairs": PAIRS})
def test_uneven_groups_keep_their_nans(target, params):
    a, b = integers((220, 40)), integers((220, 72))
    a[0], b[0], a[215:], b[215:] = np.nan, np.nan, np.nan, np.nan
    check(target, a, b, [0, 1, 151, 151, 215], params)


@on("simulator", "numpy", "torch_gpu")
@cases("block_n", {"whole_boxes": 128, "a_narrow_last_box": 80})
def test_every_box_of_a_tile_reads_its_own_groups_tokens(target, block_n):
    params = gs.Params(kernel="persistent", block_m=128, block_n=block_n, cluster_m=1, cluster_n=1)
    check(target, integers((150, 72)), integers((150, 168), seed=1), [3, 80, 150], params)


@cases("params", KERNELS)
def test_bad_offsets_are_clamped(target, params):
    check(target, integers((30, 16)), integers((30, 24)), [-4, 20, 7, 2**32 + 3, 25], params)


@pytest.mark.exhaustive
@cases("params", KERNELS)
@cases("mkn", {"one_token": (1, 8, 8), "one_row": (9, 1, 8), "one_column": (9, 8, 1), "odd": (9, 13, 7)})
def test_thin_shapes_and_strides(target, params, mkn):
    m, k, n = mkn
    check(target, integers((m, k)), integers((m, n)), [4, 4, 9], params, (COLUMNS, ODD_PITCH))


@cases("dtypes", {"float32": (F32, F32), "into_float32": (BF16, F32), "int8": (np.int8, np.int32)})
def test_types(target, dtypes):
    check(target, integers((30, 16), dtypes[0]), integers((30, 32), dtypes[0]), [3, 29], out_dtype=dtypes[1])


@on("simulator", "numpy", "torch_gpu")
def test_no_tokens_or_no_groups(target):
    check(target, integers((0, 8)), integers((0, 8)), [0, 3])
    check(target, integers((5, 8)), integers((5, 8)), [])


@pytest.mark.exhaustive
def test_the_compiler_has_no_complaint():
    a, b = np.empty((2, 8192, 4096), BF16)
    explanation = explanation_of(signature_of(Call(spread(a, np.zeros(8, np.int32)), (b,))), H200)
    assert len(explanation.steps) == 1
    assert not complaints(explanation.source)
