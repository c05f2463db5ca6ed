"""What the Hopper kernels fuse: two right operands, the epilogue's arrays, and a transform in registers."""

from dataclasses import replace

import numpy as np
import pytest
from support.compiling import complaints
from support.designs import PERSISTENT, SPLIT_K
from support.layouts import COLUMNS, ROWS, TRANSPOSES
from support.numbers import BF16, F16, F32, integers, operands, product
from support.targets import Target, cases

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.planner.menu import PING_PONG


def pins(kernel, block_m, block_n, cluster_m=1, cluster_n=1, **more):
    return gs.Params(
        kernel=kernel, block_m=block_m, block_n=block_n, cluster_m=cluster_m, cluster_n=cluster_n, **more
    )


TURNS = {f"{x.block_m}x{x.block_n}": pins(*x[:5]) for x in PING_PONG}
WIDE = {"persistent": pins("persistent", 128, 256, 2), "ping_pong": pins("ping_pong", 128, 128, 1, 2)}


def crowd(target, params, tiles=5):
    """Rows and columns that give each block several tiles, ragged at both edges."""
    target.simulate(multiprocessors=params.cluster_m * params.cluster_n * (params.split or 1))
    down = tiles * (40 if target.on_gpu else 1)
    across = 3 if target.on_gpu else 1
    return down * params.block_m * params.cluster_m - 7, across * params.block_n * params.cluster_n - 8


def one_kernel(target, name):
    if target.simulator:
        assert [x.name.startswith(name) for x in target.simulator.launches] == [True]


@cases("params", TURNS)
@pytest.mark.parametrize("k", [24, 6 * 64 + 8])
def test_ping_pong_with_a_bias_and_a_residual(target, params, k):
    m, n = crowd(target, params)
    (a, b), values = operands(m, n, k), [integers((n,)), integers((m, n))]
    bias, out = target.input(values[0]), target.updated(values[1])
    gs.matmul(
        target.input(a), target.input(b), epilogue=lambda x: gs.relu(x + bias) + out, out=out, params=params
    )
    target.check(out, np.maximum(product(a, b) + values[0], 0) + values[1])
    one_kernel(target, "ping_pong")


@pytest.mark.parametrize("tiles", [1, 2])
def test_ping_pong_with_few_tiles(target, tiles):
    target.simulate(multiprocessors=1)
    target.check_product((64 * tiles, 72), (72, 64), params=replace(PERSISTENT, kernel="ping_pong"))


@cases(
    "params", {"64": PERSISTENT, "48": replace(PERSISTENT, block_n=48), "slabs": pins("ping_pong", 128, 48)}
)
def test_arrays_of_both_widths_are_fetched_by_wide_loads(target, params):
    m, n = crowd(target, params, tiles=3)
    (a, b), values = operands(m, n, 16), [integers(s, t, seed=3) for s in ((n,), (m, n)) for t in (F16, F32)]
    arrays = [target.input(x) for x in values]
    result = gs.matmul(target.input(a), target.input(b), epilogue=lambda acc: sum(arrays, acc), params=params)
    target.check(result, sum(values, product(a, b)))
    if target.simulator:
        (launch,) = target.simulator.launches
        assert launch.global_bytes > 200 * launch.global_requests


@cases("params", WIDE)
@cases("layout", {"k_major": COLUMNS, "n_major": ROWS})
def test_two_right_operands_are_one_kernel(target, params, layout):
    m, n = crowd(target, params, tiles=2)
    (a, gate), up = operands(m, n, 72), integers((72, n), seed=5)
    bs = target.input(gate, layout), target.input(up, layout)
    first, second = gs.matmul(
        target.input(a),
        bs,
        epilogue=lambda g, u: (gs.relu(g) * u, g),
        out_dtype=(BF16, F32),
        params=params,
    )
    target.check(first, np.maximum(product(a, gate), 0) * product(a, up))
    target.check(second, product(a, gate))
    one_kernel(target, params.kernel)


@pytest.mark.parametrize("block_n", [48, 128])
def test_a_result_that_runs_down_is_stored_by_the_copy_engine(target, block_n):
    params = replace(PERSISTENT, block_n=block_n, swap=False)
    target.check_product((136, 72), (72, 149), out_layout=COLUMNS, params=params)
    if target.simulator:
        assert target.simulator.launches[0].global_requests == 0


IN_REGISTERS = {
    "wide": (WIDE["persistent"], "nt", BF16),
    "slabs": (pins("persistent", 256, 64, 1, 2), "tn", F16),
    "ping_pong": (pins("ping_pong", 128, 64), "tt", BF16),
    "split_k": (replace(SPLIT_K, swap=None, split=4), "nn", BF16),
}


@cases(("params", "transposes", "dtype"), IN_REGISTERS)
@pytest.mark.parametrize("side", "ab")
def test_a_transform_in_registers(target, params, transposes, dtype, side):
    m, n = crowd(target, params, tiles=2)
    (a, b), values = operands(m, n, 5 * 64 + 24, dtype), [integers((m, 1)), integers((1, 5 * 64 + 24), F32)]
    layouts = TRANSPOSES[transposes]

    def function(x, per_row, per_k, row, k):
        return x * per_row + per_k + gs.where(row > k, 2 / (abs(x) // 2 + 1), 0)

    expected = product(function(a.astype(F32), *values, *np.indices(a.shape)), b)
    if side == "a":
        arrays, inputs = (
            [target.input(x) for x in values],
            (target.input(a, layouts[0]), target.input(b, layouts[1])),
        )
        transform = {"transform_a": lambda x: function(x, *arrays, gs.row(), gs.column())}
    else:
        arrays, inputs = (
            [target.input(x.T) for x in values],
            (target.input(b.T, layouts[0]), target.input(a.T, layouts[1])),
        )
        transform, expected = (
            {"transform_b": lambda x: function(x, *arrays, gs.column(), gs.row())},
            expected.T,
        )
    target.check(
        gs.matmul(
            *inputs, out=target.output(expected.shape, dtype), params=replace(params, pack=False), **transform
        ),
        expected,
    )
    one_kernel(target, params.kernel)


def test_padding_is_masked_where_the_transform_of_zero_is_infinite(target):
    a, b = np.full((64, 40), 0.5, BF16), integers((40, 64))
    result = gs.matmul(
        target.input(a), target.input(b), transform_a=lambda x: 1 / x, params=replace(PERSISTENT, pack=False)
    )
    target.check(result, product(a * 4, b))
    one_kernel(target, "persistent")


@pytest.mark.parametrize(("swap", "layout"), [(False, ROWS), (True, ROWS), (True, COLUMNS)])
def test_a_split_beyond_one_cluster(target, swap, layout):
    (a, b), c = operands(20, 24, 64 * 23 + 5), integers((2, 20, 24))
    out, params = target.updated(c, layout), replace(SPLIT_K, split=10, swap=swap)
    gs.gemm(target.input(np.stack([a, -a])), target.input(b), out, alpha=2, beta=3, out=out, params=params)
    target.check(out, 2 * np.stack([product(a, b), -product(a, b)]) + 3 * c)


def _explained(m, n, k, bs=1, **keywords):
    a, b = (np.broadcast_to(np.zeros(k, BF16), (size, k)) for size in (m, n))
    a, b = (np.lib.stride_tricks.as_strided(x, strides=(2 * k, 2)) for x in (a, b))
    return gs.explain(a, b.T if bs == 1 else (b.T,) * bs, device=H200, **keywords)


def test_the_planners_choices():
    assert _explained(4096, 4096, 1024, epilogue=gs.gelu).kernel == "ping_pong"
    assert _explained(4096, 4096, 1024).kernel == "persistent"
    assert _explained(4096, 1024, 128).kernel == "ping_pong"
    assert _explained(4096, 1024, 128, transform_a=abs).kernel == "persistent"
    assert len(_explained(1, 14336, 4096, bs=2, epilogue=lambda g, u: gs.silu(g) * u).steps) == 1
    assert len(_explained(2048, 8192, 2048, bs=2, epilogue=lambda g, u: gs.silu(g) * u).steps) == 1
    assert _explained(8, 8192, 8192, transform_b=abs).params.pack is False
    assert _explained(2048, 32768, 2048, transform_a=np.tanh).params.pack is True
    assert _explained(128, 128, 2**18).params.split > 8


@pytest.mark.exhaustive
@cases("params", TURNS | WIDE)
@pytest.mark.parametrize("use", ["gelu", "swiglu", "transform_a", "transform_b"])
def test_they_compile_cleanly(params, use):
    a, b, c, v = (Target().output(shape) for shape in [(256, 256)] * 3 + [(256,)])
    keywords = {
        "gelu": {"epilogue": lambda acc: gs.gelu(acc + v) + c},
        "swiglu": {"epilogue": lambda g, u: gs.silu(g) * u},
    }.get(use, {use: lambda x: x * v})
    bs = (b.T, c.T) if use == "swiglu" else b.T
    explanation = gs.explain(a, bs, params=replace(params, pack=False), device=H200, **keywords)
    assert len(explanation.steps) == 1 or (use.startswith("transform") and params.block_n == 192)
    assert complaints(explanation.source) == ""
