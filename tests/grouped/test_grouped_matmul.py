"""A grouped product gives each group of rows its own expert, whatever the offsets say."""

import ml_dtypes
import numpy as np
import pytest
from support.compiling import complaints
from support.layouts import AWKWARD, COLUMNS, ODD_PITCH, ROWS, Layout
from support.numbers import BF16, F16, F32, assert_equal, integers, product
from support.targets import Target, cases, everywhere, on, on_gpu

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.planner.grouped import MENU


def hopper(block_m, block_n, cluster_m=1, cluster_n=1, kernel="persistent", **more):
    tile = {"block_m": block_m, "block_n": block_n, "cluster_m": cluster_m, "cluster_n": cluster_n}
    return gs.Params(kernel=kernel, **tile, **more)


PAIRS = hopper(128, 256, 2)
KERNELS = {"hopper": hopper(64, 64), "mma": gs.Params(kernel="mma"), "portable": gs.Params(kernel="portable")}
each_kernel = cases("params", KERNELS)


def expected(tokens, stacks, offsets, epilogue=lambda acc: acc):
    """By the definition, with a loop."""
    m, start = len(tokens), 0
    sums = [np.zeros((m, x.shape[2]), F32) for x in stacks]
    for i, offset in enumerate(offsets):
        stop = min(max(int(offset), start), m)
        for acc, x in zip(sums, stacks, strict=True):
            acc[start:stop] = product(tokens[start:stop], x[i])
        start = stop
    return np.where(np.arange(m)[:, None] < start, epilogue(*sums), 0)


def check(
    target, offsets, m, n=72, k=80, params=None, dtype=BF16, layouts=(ROWS, COLUMNS, ROWS), out_dtype=None
):
    offsets = offsets if isinstance(offsets, np.ndarray) else np.array(offsets, np.int32)
    tokens, experts = integers((m, k), dtype, 1), integers((len(offsets), k, n), dtype, 2)
    out = target.output((m, n), out_dtype or dtype, layouts[2])
    placed = target.input(tokens, layouts[0]), target.input(experts, layouts[1]), target.input(offsets)
    assert gs.grouped_matmul(*placed, out=out, params=params) is out
    target.check(out, expected(tokens, [experts], offsets))
    target.guarded.pop()


@everywhere
def test_a_layer(target):
    tokens, experts, offsets = integers((50, 40)), integers((4, 40, 24)), np.array([7, 7, 30, 45])
    result = gs.grouped_matmul(*map(target.input, (tokens, experts, offsets)))
    target.check(result, expected(tokens, [experts], offsets), BF16)
    assert target.simulator is None or len(target.simulator.launches) == 1


@cases("params", KERNELS | {"pairs": PAIRS, "halves": hopper(128, 160, 1, 2, "ping_pong")})
def test_uneven_groups(target, params):
    check(target, np.cumsum([0, 1, 0, 0, 300, 64, 17, 0]), 390, n=136, params=params)


@pytest.mark.exhaustive
@pytest.mark.parametrize("tile", [*(x[:5] for x in MENU), (64, 32, 2), (64, 16, 1), (64, 96, 2, 2)], ids=str)
def test_every_width_of_every_tile(target, tile):
    layout = ROWS if tile[1] in (16, 128) else COLUMNS
    most = tile[1] * (tile[3] if len(tile) > 3 else 1)
    sizes = [0, *range(9, most, 16), most, 2 * most + 1]
    params = hopper(*tile, group=2)
    check(target, np.cumsum(sizes), sum(sizes), n=136, k=136, params=params, layouts=(ROWS, layout, ROWS))


@cases("params", {"default": None, "wide": PAIRS, "halves": hopper(128, 64, 1, 2, "ping_pong")})
def test_alternate_columns_of_one_stack_are_read_in_place(target, params):
    tokens, offsets, bias = integers((90, 72)), np.array([5, 5, 85]), integers((3, 76), seed=3)
    both, other = (integers((3, 72, 152), seed=i) for i in (1, 2))
    x, ends, w, v, b = map(target.input, (tokens, offsets, both, other, bias))

    def check_with(odd, values):
        stacks, epilogue = (w[..., ::2], odd[..., 1::2]), lambda g, u: 2 * g - u + gs.per_group(b)
        y = gs.grouped_matmul(x, stacks, ends, epilogue=epilogue, params=params, out_dtype=F32)
        rows = bias[np.minimum(offsets.searchsorted(np.arange(90), "right"), 2)]
        target.check(
            y, expected(tokens, [both[..., ::2], values[..., 1::2]], offsets, lambda g, u: 2 * g - u + rows)
        )

    check_with(w, both)
    assert target.on_gpu or len(target.simulator.launches) == 1
    check_with(v, other)  # these lie alike, and are no pair


BAD_OFFSETS = {
    "negative": np.array([-5, 10, -(2**31), 30], np.int32),
    "decreasing": np.array([25, 10, 3, 33], np.int32),
    "past_the_end": np.array([10, 2**31 - 1, 20, 41], np.int32),
    "past_32_bits": np.array([-(2**32) + 5, 12, 2**32 + 20, 30], np.int64),
    "no_rows_at_all": np.zeros(4, np.int32),
}


@each_kernel
@cases("offsets", BAD_OFFSETS)
def test_bad_offsets_are_clamped(target, params, offsets):
    check(target, offsets, 40, params=params)


@on("numpy")
@cases("offsets", BAD_OFFSETS)
def test_numpy_clamps_them_too(target, offsets):
    check(target, offsets, 40)


@each_kernel
def test_many_groups_of_which_most_are_empty(target, params):
    sizes = np.zeros(2100 if target.on_gpu else 131, np.int32)
    sizes[[0, 31, 32, 100, -1]] = 2, 3, 1, 4, 2
    check(target, np.cumsum(sizes), 13, n=8, k=8, params=params)


@each_kernel
def test_one_group(target, params):
    check(target, [70], 70, params=params)


@each_kernel
@cases("shape", {"one_token": (1, 8, 8), "one_column": (9, 1, 8), "one_deep": (9, 8, 1), "odd": (9, 13, 7)})
def test_thin_shapes(target, params, shape):
    check(target, [0, 4, 8], *shape, params=params)


@on("simulator", "numpy", "torch_gpu")
@cases("mgk", {"no_tokens": (0, 2, 8), "no_experts": (9, 0, 8), "no_k": (9, 2, 0), "neither": (9, 0, 0)})
def test_empty_axes(target, mgk):
    m, g, k = mgk
    tokens, experts, offsets = integers((m, k)), integers((g, k, 12)), np.array([2, 6][:g], np.int32)
    out = target.output((m, 12))
    gs.grouped_matmul(*map(target.input, (tokens, experts, offsets)), out=out, epilogue=lambda acc: acc + 1)
    target.check(out, expected(tokens, [experts], offsets, lambda acc: acc + 1))


@each_kernel
def test_nan_stays_in_its_group(target, params):
    tokens, experts, offsets = integers((40, 80)), integers((4, 80, 72)), np.array([5, 5, 21, 37], np.int32)
    experts[:2], tokens[21:] = np.nan, np.nan
    got = target.result(gs.grouped_matmul(*map(target.input, (tokens, experts, offsets)), params=params))
    assert_equal(got, expected(tokens, [experts], offsets))
    assert np.isfinite(got[5:21].astype(F32)).all()


@each_kernel
@cases("layouts", {"columns": (COLUMNS, ROWS, COLUMNS), "awkward": (AWKWARD["steps"], ODD_PITCH, ODD_PITCH)})
def test_strides(target, params, layouts):
    check(target, [3, 22, 38], 40, params=params, layouts=layouts)


def test_strided_offsets_and_one_expert_for_all(target):
    tokens, expert, offsets = integers((30, 16)), integers((1, 16, 8)), np.array([4, 9, 28])
    experts = np.broadcast_to(expert, (3, 16, 8))
    placed = target.input(experts, Layout(given=(0, 8, 1))), target.input(offsets, Layout(step=3))
    target.check(gs.grouped_matmul(target.input(tokens), *placed), expected(tokens, [experts], offsets))


TYPES = {
    "float16": (F16, F16),
    "into_float32": (BF16, F32),
    "float32": (F32, F32),
    "float64": (np.dtype(np.float64),) * 2,
    "int8": (np.dtype(np.int8), np.dtype(np.int32)),
    "int32": (np.dtype(np.int32),) * 2,
    "fp8": (np.dtype(ml_dtypes.float8_e4m3fn), BF16),
}


@cases("dtypes", TYPES)
def test_types(target, dtypes):
    tokens, experts, offsets = integers((40, 48), dtypes[0]), integers((3, 48, 24), dtypes[0]), [3, 22, 38]
    result = gs.grouped_matmul(*map(target.input, (tokens, experts, np.array(offsets))), out_dtype=dtypes[1])
    target.check(result, expected(tokens, [experts], offsets), dtypes[1])


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "gfx942", "gfx1100"])
def test_other_gpus(architecture):
    with gs.simulate(architecture):
        check(Target(), np.arange(40) // 13 * 11, 40, n=24, k=24, dtype=F16)


@cases("params", KERNELS | {"pairs": PAIRS})
def test_an_epilogue_with_arrays_and_two_outputs(target, params):
    tokens, experts, offsets = integers((150, 72)), integers((3, 72, 40)), np.array([3, 140, 145], np.int32)
    arrays = integers((40,)), integers((150, 1), F32), integers((150, 40))
    bias, gate, residual = map(target.input, arrays)
    first, second = gs.grouped_matmul(
        *map(target.input, (tokens, experts, offsets)),
        epilogue=lambda acc: ((acc + bias) * gate + residual, acc + 1),
        params=params,
    )
    b, g, r = (x.astype(F32) for x in arrays)
    target.check(first, expected(tokens, [experts], offsets, lambda acc: (acc + b) * g + r))
    target.check(second, expected(tokens, [experts], offsets, lambda acc: acc + 1))


@cases(
    "params", {"hopper": None, "portable": pytest.param(KERNELS["portable"], marks=pytest.mark.exhaustive)}
)
@pytest.mark.parametrize("count", [2, 3])
def test_a_tuple_of_experts(target, params, count):
    tokens, offsets = integers((90, 72)), np.array([3, 80, 85], np.int32)
    stacks = [integers((3, 72, 40), seed=i) for i in range(count)]

    def gated(*accs):
        return accs[0] * accs[1] - accs[-1] + 1

    placed = target.input(tokens), tuple(map(target.input, stacks)), target.input(offsets)
    result = gs.grouped_matmul(*placed, epilogue=gated, params=params)
    target.check(result, expected(tokens, stacks, offsets, gated))
    assert target.simulator is None or len(target.simulator.launches) == count - (params is None)


@pytest.mark.exhaustive
@cases("params", KERNELS | {"pairs": hopper(64, 64, 2)})
def test_out_may_be_the_tokens_or_an_array_of_the_epilogue(target, params):
    tokens, experts, offsets = integers((90, 72)), integers((3, 72, 72)), np.array([3, 80, 85], np.int32)
    rest, x, old = (target.input(experts), target.input(offsets)), target.updated(tokens), tokens.astype(F32)
    gs.grouped_matmul(x, *rest, out=x, params=params)
    target.check(x, expected(tokens, [experts], offsets))
    y = target.updated(tokens)
    gs.grouped_matmul(target.input(tokens), *rest, out=y, epilogue=lambda acc: acc + y, params=params)
    target.check(y, expected(tokens, [experts], offsets, lambda acc: acc + old))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(i, marks=pytest.mark.exhaustive) for i in range(2, 6))]
)
def test_random_layers(target, seed):
    rng = np.random.default_rng(seed)
    m, n, k, g = (int(rng.integers(1, most)) for most in (300, 25, 25, 12))
    offsets = np.sort(rng.integers(0, m + 1, g)) + rng.integers(-20, 20, g)
    check(target, offsets, m, 8 * n, 8 * k, params=[None, *KERNELS.values()][seed % 4])


@on_gpu
@cases("params", KERNELS | {"pairs": PAIRS, "planned": None})
def test_a_graph_follows_new_offsets(target, params):
    torch, tokens, experts = target.torch, integers((3000, 328)), integers((40, 328, 904))
    placed = target.input(tokens), target.input(experts, COLUMNS), target.input(np.zeros(40, np.int32))
    graph, rng = torch.cuda.CUDAGraph(), np.random.default_rng(0)
    with torch.cuda.graph(graph):
        result = gs.grouped_matmul(*placed, params=params)
    for offsets in (np.sort(rng.integers(0, 3000, 40)), rng.integers(-500, 3500, 40), np.arange(40)):
        placed[2].copy_(torch.from_numpy(offsets))
        graph.replay()
        target.check(result, expected(tokens, [experts], offsets))


@pytest.mark.exhaustive
def test_a_short_group_takes_a_short_mma():
    with gs.simulate() as simulator:
        check(Target(), [0, 20, 20], 300, n=128, k=64, params=hopper(128, 256))
    assert simulator.launches[0].mma_flops == 2 * 32 * 128 * 64


TOKENS, EXPERTS, OFFSETS = integers((8, 16)), integers((2, 16, 24)), np.array([3, 8])
REFUSALS = {
    "batched_tokens": ((TOKENS[None], EXPERTS, OFFSETS), ValueError, r"tokens must have the shape \[m, k\]"),
    "one_matrix": ((TOKENS, EXPERTS[0], OFFSETS), ValueError, r"\[g, k, n\]"),
    "transposed": ((TOKENS, EXPERTS.swapaxes(1, 2), OFFSETS), ValueError, "weights.mT"),
    "leading_zero": ((TOKENS, EXPERTS, np.array([0, 3, 8])), ValueError, "2 experts and 3 offsets"),
    "float_offsets": ((TOKENS, EXPERTS, OFFSETS / 1), TypeError, "int32 or int64"),
    "list": ((TOKENS, EXPERTS, [3, 8]), TypeError, "offsets must be a plain array"),
    "complex": ((TOKENS.astype(np.complex64), EXPERTS, OFFSETS), TypeError, "real numbers"),
}


@cases("arguments,kind,reason", REFUSALS)
def test_refusals(arguments, kind, reason):
    with pytest.raises(kind, match=reason):
        gs.grouped_matmul(*arguments)


@pytest.mark.parametrize(
    "pins", [{"kernel": "split_k"}, {"split": 2}, {"block_n": 40}, {"swap": False}, {"stages": 99}], ids=str
)
def test_params_that_do_not_apply_are_refused(pins):
    with gs.simulate(), pytest.raises(ValueError, match="params: "):
        gs.grouped_matmul(TOKENS, EXPERTS, OFFSETS, params=gs.Params(**pins))


def explained(m, g=8, n=4096, k=4096, stacks=1, dtype=BF16, **keywords):
    tokens, weights = np.empty((m, k), dtype), np.empty((g, n, k), dtype).swapaxes(1, 2)
    experts = weights if stacks == 1 else (weights,) * stacks
    return gs.explain(tokens, experts, offsets=np.zeros(g, np.int32), device=H200, **keywords)


@pytest.mark.exhaustive
def test_the_tile_grows_with_the_groups():
    short, long = explained(64), explained(8192)
    assert short.params.block_n < long.params.block_n
    assert len(short.steps) == len(long.steps) == 1
    assert explained(8192, params=long.params).source == long.source


BIAS, GATE, RESIDUAL = np.empty(4096, BF16), np.empty((8192, 1), F32), np.empty((8192, 4096), BF16)
COMPILED = {
    **{str(tile): {"params": hopper(*tile[:5])} for tile in MENU},
    "bias": {"epilogue": lambda acc: gs.gelu(acc + BIAS)},
    "residual": {"epilogue": lambda acc: acc * GATE + RESIDUAL},
    "two_outputs": {"epilogue": lambda acc: (acc, gs.gelu(acc))},
    "swiglu": {"stacks": 2, "epilogue": lambda gate, up: gs.silu(gate) * up},
    "into_float32": {"out_dtype": F32},
    "mma": {"params": KERNELS["mma"]},
    "float32": {"dtype": F32},
}


@pytest.mark.exhaustive
@cases("keywords", COMPILED)
def test_the_compiler_has_no_complaint(keywords):
    assert not complaints(explained(8192, **keywords).source)


@pytest.mark.parametrize("k", [0, 8])
def test_outs_with_unlike_layouts(target, k):
    tokens, experts, offsets = integers((20, k)), integers((2, k, 16)), np.array([5, 12])
    outs = target.output((20, 16), F32, ROWS), target.output((20, 16), F32, COLUMNS)
    placed = map(target.input, (tokens, experts, offsets))
    gs.grouped_matmul(*placed, out=outs, epilogue=lambda x: (x + 1, x + 1), params=KERNELS["mma"])
    for out in outs:
        target.check(out, expected(tokens, [experts], offsets, lambda x: x + 1))
