"""Sixteen-bit sparse blocks, in both of the kernels that run on tensor cores."""

import itertools

import numpy as np
import pytest
from support.compiling import complaints
from support.layouts import COLUMNS, ODD_PITCH, ROWS
from support.numbers import BF16, F16, F32, assert_equal, assert_same_bits, integers, normal, product
from support.targets import cases, on_gpu

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.backends.simulator.threads import Threads

SIZES = 16, 32, 64, 128
NAMES = {"persistent": "sparse_wgmma", "mma": "sparse_mma"}
kernels = pytest.mark.parametrize("kernel", NAMES)


def uneven(lines, depths, seed=0):
    """A mask whose first lines have no block, all of them, and one."""
    mask = np.random.default_rng(seed).random((lines, depths)) < 0.4
    mask[:3] = np.array([[False] * depths, [True] * depths, np.arange(depths) == depths - 1])[:lines]
    return mask


def masked(shape, block, dtype=BF16, mask=None, values=integers):
    if mask is None:
        mask = uneven(*(-(-size // side) for size, side in zip(shape, block, strict=True)))
    present = np.kron(mask, np.ones(block, bool))[: shape[0], : shape[1]]
    return np.where(present, values(shape, dtype, seed=1), np.zeros((), dtype))


def sparse(target, a, block, turned=False):
    if turned:
        return gs.BlockSparse.from_dense(target.input(a.T), block=block[::-1]).T
    return gs.BlockSparse.from_dense(target.input(a), block=block)


def check(target, a, block, b, *, right=False, turned=False, layout=ROWS, out=(BF16, ROWS), **pins):
    """On the right, the whole product is transposed."""
    expected = product(a, b)
    if right:
        expected = expected.swapaxes(-1, -2)
        pair = target.input(b.swapaxes(-1, -2), layout), sparse(target, a, block, turned).T
    else:
        pair = sparse(target, a, block, turned), target.input(b, layout)
    result = gs.matmul(*pair, out=target.output(expected.shape, *out), params=gs.Params(**pins))
    target.check(result, expected)
    if target.simulator:
        assert target.simulator.launches[-1].name.startswith(NAMES[pins.get("kernel", "persistent")])


def check_block(target, kernel, block, way):
    dtype, (height, depth) = (BF16, F16)[way % 3 == 0], block
    a = masked((3 * height + 8, 2 * depth + 5), block, dtype)
    b = integers((a.shape[1], 72), dtype)
    layout, out = (ROWS, COLUMNS)[way & 1], (dtype, ROWS)
    check(target, a, block, b, right=way & 4, turned=way & 2, layout=layout, out=out, kernel=kernel)


@kernels
@pytest.mark.parametrize(
    ("block", "way"),
    [((16, 16), 2), ((32, 32), 0), ((32, 32), 5), ((64, 16), 3), ((128, 128), 0), ((128, 32), 6)],
)
def test_lines_of_no_block_one_and_many(target, kernel, block, way):
    check_block(target, kernel, block, way)


@pytest.mark.exhaustive
@kernels
@pytest.mark.parametrize(("number", "block"), list(enumerate(itertools.product(SIZES, SIZES))))
def test_every_block_shape(target, kernel, number, block):
    for way in number * 3 % 8, 7 - number * 3 % 8:
        check_block(target, kernel, block, way)


@pytest.mark.exhaustive
@cases(
    ("block", "right", "pins"),
    {
        "pairs": ((128, 64), False, {"block_n": 256, "cluster_n": 2}),
        "pairs_on_the_right": ((128, 128), True, {"block_n": 256, "cluster_n": 2}),
        "fours_in_bands": ((32, 32), False, {"block_n": 64, "cluster_n": 4, "group": 2, "stages": 2}),
        "wide": ((32, 32), False, {"block_n": 256}),
        "mma_in_bands": ((16, 32), False, {"kernel": "mma", "group": 2, "stages": 2}),
    },
)
def test_clusters_and_bands(target, block, right, pins):
    a = masked((5 * block[0], 2 * block[1]), block)
    check(target, a, block, integers((a.shape[1], 520)), right=right, turned=right, **pins)


def test_a_line_longer_than_a_warp(target):
    mask = np.arange(66) < np.array([[66], [32], [0], [33], [64]])
    a = masked((80, 1056), (16, 16), mask=mask)
    check(target.simulate(multiprocessors=1), a, (16, 16), integers((1056, 16)))


def test_more_tiles_than_a_block_can_look_up():
    a, b = masked((16 * 67, 32), (16, 16)), integers((32, 8))
    with gs.simulate(multiprocessors=1) as simulator:
        assert_equal(gs.matmul(gs.BlockSparse.from_dense(a, block=(16, 16)), b), product(a, b))
    assert simulator.launches[-1].blocks == 4


@kernels
def test_a_matrix_with_no_block(target, kernel):
    check(target, np.zeros((40, 40), BF16), (32, 32), integers((40, 24)), kernel=kernel)


@kernels
@pytest.mark.parametrize("side", [16, 128])
def test_an_absent_block_hides_nan(target, kernel, side):
    block, mask = (side, side), np.array([[0, 0, 0], [1, 0, 1], [0, 1, 0]], bool)
    a, b = masked((3 * side, 3 * side), block, mask=mask), integers((3 * side, 16))
    expected = product(a, b)
    b[0, 0] = b[side, 1] = np.nan
    expected[side : 2 * side, 0] = expected[2 * side :, 1] = np.nan
    target.check(
        gs.matmul(sparse(target, a, block), target.input(b), params=gs.Params(kernel=kernel)), expected
    )


@kernels
def test_batches_of_an_awkward_operand_into_float32(target, kernel):
    a, b = masked((70, 50), (32, 16)), integers((2, 3, 50, 21))
    check(target, a, (32, 16), b, layout=ODD_PITCH, out=(F32, ODD_PITCH), kernel=kernel)


@kernels
@pytest.mark.parametrize(("side", "right"), [(16, True), (32, False), (128, True)])
def test_an_epilogue_that_updates_out(target, kernel, side, right):
    a, b = masked((2 * side + 8, 2 * side), (side, side)), integers((2 * side, 72))
    pair, sums = (sparse(target, a, (side, side)), target.input(b)), product(a, b)
    if right:
        pair, sums = (target.input(b.T), pair[0].T), sums.T
    old, bias = integers(sums.shape, seed=3), integers(sums.shape[1:], seed=4)
    out, row = target.updated(old), target.input(bias)
    params = gs.Params(kernel=kernel, cluster_n=None if kernel == "mma" else 2)
    gs.matmul(*pair, out=out, epilogue=lambda acc: acc + row + out, params=params)
    target.check(out, sums + bias.astype(F32) + old.astype(F32))


@kernels
def test_several_outputs(target, kernel):
    a, b = masked((104, 64), (32, 32)), integers((64, 40))
    pair, params = (sparse(target, a, (32, 32)), target.input(b)), gs.Params(kernel=kernel)
    plain, doubled = gs.matmul(*pair, epilogue=lambda acc: (acc, 2 * acc), params=params)
    target.check(plain, product(a, b))
    target.check(doubled, 2 * product(a, b))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(2, 12))]
)
def test_random_products(target, seed):
    rng = np.random.default_rng(seed)
    block = tuple(map(int, rng.choice(SIZES, 2)))
    m, k, n = (int(rng.integers(1, 4 * side)) for side in (*block, 64))
    mask = rng.random((-(-m // block[0]), -(-k // block[1]))) < rng.random()
    right, turned, by_columns, is_mma = map(bool, rng.integers(2, size=4))
    pins = {"kernel": "mma"} if is_mma else {"cluster_n": int(rng.integers(1, 3))}
    a, b, layout = masked((m, k), block, mask=mask), integers((2, k, n)), (ROWS, COLUMNS)[by_columns]
    check(target, a, block, b, right=right, turned=turned, layout=layout, group=3, **pins)


def test_the_deal_changes_no_bit(target):
    a = sparse(target, masked((160, 160), (32, 32), values=normal), (32, 32))
    b = target.input(normal((160, 136)))
    first, second = (target.result(gs.matmul(a, b, params=gs.Params(group=x))) for x in (1, 3))
    assert_same_bits(first, second)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_120"])
def test_other_gpus_use_mma(architecture):
    a, b = masked((100, 70), (32, 32)), integers((70, 40))
    with gs.simulate(architecture) as simulator:
        assert_equal(gs.matmul(gs.BlockSparse.from_dense(a, block=(32, 32)), b), product(a, b))
    assert simulator.launches[-1].name.startswith("sparse_mma")


@pytest.mark.parametrize("pins", [{"block_m": 64}, {"block_n": 96}, {"stages": 99}, {"split": 2}])
def test_impossible_params_are_refused(pins):
    a = gs.BlockSparse.from_dense(integers((64, 64)), block=(32, 32))
    with pytest.raises(ValueError, match=r"params: .*sparse"):
        gs.explain(a, integers((64, 64)), params=gs.Params(**pins), device=H200)


@on_gpu
@kernels
@pytest.mark.parametrize(("side", "right"), list(itertools.product(SIZES, [False, True])))
def test_many_tiles_for_each_block(target, kernel, side, right):
    a = masked((4104, 1024), (side, side))
    check(target, a, (side, side), integers((1024, 2040)), right=right, kernel=kernel)


@pytest.mark.exhaustive
@kernels
@pytest.mark.parametrize(("side", "right"), [(16, False), (32, False), (64, True), (128, False), (128, True)])
def test_it_compiles_cleanly(kernel, side, right):
    a, b = gs.BlockSparse.from_dense(integers((1024, 256)), block=(side, side)), np.empty((256, 4096), BF16)
    pair = (np.empty((4096, 256), BF16), a.T) if right else (a, b)
    assert not complaints(gs.explain(*pair, params=gs.Params(kernel=kernel), device=H200).source)


@pytest.mark.parametrize("block", [(16, 16), (32, 16), (16, 32)])
@pytest.mark.parametrize("right", [False, True])
def test_an_update_in_place_reads_no_other_blocks_elements(target, monkeypatch, block, right):
    load_chunk = Threads.load_chunk

    def checked_for_races(self, pointer, index, byte_counts, *more):
        self.load_global(pointer, index, np.broadcast_to(byte_counts == 16, self.lanes.count), 16)
        return load_chunk(self, pointer, index, byte_counts, *more)

    monkeypatch.setattr(Threads, "load_chunk", checked_for_races)
    a, b, values = masked((64, 64), block), integers((64, 64)), integers((64, 64), seed=3)
    operands, c = (sparse(target, a, block), target.input(b)), target.updated(values)
    gs.gemm(*operands[:: -1 if right else 1], c, out=c)
    target.check(c, (product(b, a) if right else product(a, b)) + values)
