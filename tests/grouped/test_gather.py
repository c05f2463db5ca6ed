"""A kernel gathers the rows of `gs.gather(x, index)` as it loads them, and reads nothing out of bounds."""

import ml_dtypes
import numpy as np
import pytest
from support.codebooks import BYTES, coded
from support.compiling import complaints
from support.layouts import COLUMNS, ODD_PITCH, ROWS
from support.numbers import BF16, F16, F32, assert_equal, integers, product
from support.targets import cases, everywhere, on

import gemmsmith as gs
from gemmsmith import Params

FP8, I8 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(np.int8)
T = 23  # rows of the source


def index_of(m, dtype=np.int64):
    index = np.random.default_rng(m).integers(0, T, m).astype(dtype)
    info = np.iinfo(dtype)
    wild = [-1, T, info.max, info.min, info.max // 2 + 2][: m // 2]  # the last is 1 in its low 32 bits
    index[1 : 2 * len(wild) : 2] = wild
    return index


def rows_of(x, index):
    inside = (index >= 0) & (index < len(x))
    return np.where(inside[:, None], x[np.where(inside, index, 0)], np.zeros((), x.dtype))


def grouped(a, experts, offsets):
    result = np.zeros((len(a), experts.shape[2]), F32)
    for expert, start, stop in zip(experts, [0, *offsets], offsets, strict=False):
        result[start:stop] = product(a[start:stop], expert)
    return result


def assert_launches(target, count):
    assert target.simulator is None or len(target.simulator.launches) == count


@everywhere
def test_a_product_and_its_epilogue(target):
    x, w, index, c = integers((T, 40)), integers((24, 40), seed=1), index_of(30), integers((T, 24), seed=2)
    placed = target.input(index)
    residual = gs.gather(target.input(c), placed)
    y = gs.linear(gs.gather(target.input(x), placed), target.input(w), epilogue=lambda acc: acc + residual)
    target.check(y, product(rows_of(x, index), w.T) + rows_of(c, index), BF16)
    assert_launches(target, 1)


DENSE = {
    "persistent": Params(kernel="persistent", block_m=128, block_n=64, cluster_m=2, stages=2),
    "swapped": Params(kernel="persistent", swap=True, block_m=64, block_n=48, cluster_n=2, stages=2),
    "ping_pong": Params(kernel="ping_pong", block_m=64, block_n=64, stages=2),
    "split_k": Params(kernel="split_k", block_m=40, block_n=64, split=2, swap=False),
    "split_k_swapped": Params(kernel="split_k", block_m=64, block_n=8, split=2, swap=True),
    "mma": Params(kernel="mma", split=1),
    "mma_swapped": Params(kernel="mma", swap=True, split=1),
    "portable": Params(kernel="portable", pack=False),
}


@cases("params", DENSE)
def test_every_scheduler_gathers(target, params):
    m = 20 if params.kernel == "split_k" else 330
    x, b, index = integers((T, 200)), integers((200, 72), seed=1), index_of(m, np.int32)
    keywords = {} if params.kernel == "split_k" else {"max_sms": 2}
    y = gs.matmul(gs.gather(target.input(x), target.input(index)), target.input(b), params=params, **keywords)
    target.check(y, product(rows_of(x, index), b))
    assert_launches(target, 1)


GROUPED = {
    "hopper": Params(kernel="persistent", block_m=64, block_n=64, stages=2),
    "pairs": Params(kernel="persistent", block_m=128, block_n=160, cluster_n=2),
    "ping_pong": Params(kernel="ping_pong", block_m=128, block_n=64, cluster_n=2),
    "mma": Params(kernel="mma", split=1),
    "portable": Params(kernel="portable"),
}


@cases("params", GROUPED)
def test_grouped_kernels_gather(target, params):
    x, experts, offsets = integers((T, 136)), integers((4, 136, 72), seed=1), np.array([3, 3, 280, 320])
    tokens = gs.gather(target.input(x), target.input(index := index_of(330)))
    y = gs.grouped_matmul(tokens, target.input(experts, COLUMNS), target.input(offsets), params=params)
    target.check(y, grouped(rows_of(x, index), experts, offsets))
    assert_launches(target, 1)


@pytest.mark.parametrize("dtype", [F16, FP8, I8], ids=str)
def test_types_and_tuples(target, dtype):
    x, w, index = integers((T, 144), dtype), integers((2, 144, 16), dtype, 1), index_of(20)
    a, offsets = gs.gather(target.input(x, BYTES), target.input(index)), np.array([9, 20])
    b = target.input(w.swapaxes(1, 2), BYTES).swapaxes(1, 2)
    target.check(gs.matmul(a, b, out_dtype=F32), product(rows_of(x, index), w))
    y = gs.grouped_matmul(a, (b, b), target.input(offsets), epilogue=lambda g, u: g + u, out_dtype=F32)
    target.check(y, 2 * grouped(rows_of(x, index), w, offsets))
    assert_launches(target, 2)


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize("blocks", [1, 2])
def test_scales_are_gathered_too(target, blocks):
    x, w, index = integers((T, 256), FP8), integers((2, 256, 16), FP8, 1), index_of(20)
    scales, offsets = 2.0 ** integers((T, blocks), F32, 2), np.array([9, 20])
    a, scale_a = (gs.gather(target.input(y, BYTES), target.input(index)) for y in (x, scales))
    scaled, b = rows_of(x.astype(F32) * scales.repeat(256 // blocks, 1), index), target.input(w, COLUMNS)
    target.check(gs.matmul(a, b[0], scale_a=scale_a, out_dtype=F32), scaled @ w[0].astype(F32))
    y = gs.grouped_matmul(a, b, target.input(offsets), scale_a=scale_a, out_dtype=F32)
    target.check(y, np.concatenate([scaled[:9] @ w[0].astype(F32), scaled[9:] @ w[1].astype(F32)]))


def test_gathered_tokens_meet_a_codebook_or_a_transform(target):
    x, index, offsets = integers((T, 256)), index_of(40), np.array([9, 40])
    q, (entries, scales) = coded(target, (128, 256), 4, 128)
    w, fused = (entries * scales).reshape(2, 64, 256), Params(pack=False)
    a, rows = gs.gather(target.input(x), target.input(index)), rows_of(x, index)
    target.check(gs.linear(a, q, params=fused, out_dtype=F32), product(rows, w.reshape(128, 256).T))
    y = gs.grouped_matmul(a, q.T, target.input(offsets), out_dtype=F32)
    target.check(y, grouped(rows, w.swapaxes(1, 2), offsets))
    y = gs.linear(a, target.input(w[0]), transform_b=abs, params=fused, out_dtype=F32)
    target.check(y, product(rows, abs(w[0]).T))
    assert_launches(target, 3)


def test_a_layout_that_only_gathers_rows_gets_the_same_loader(target):
    x, b, index = integers((T, 48)), integers((32, 24), seed=1), index_of(20)
    column = target.input(index)[:, None]
    y = gs.matmul(gs.Layout(target.input(x), (20, 32), lambda i, j: (column, j)), target.input(b))
    target.check(y, product(rows_of(x[:, :32], index), b))
    assert_launches(target, 1)


COPIED = {
    "odd_pitch": (ODD_PITCH, 40, {}),
    "columns": (COLUMNS, 40, {}),
    "ragged_k": (ROWS, 13, {}),
    "transform": (ROWS, 40, {"transform_a": lambda x: x + 0}),
}


@cases(("layout", "k", "keywords"), COPIED)
def test_anything_else_is_right_too(target, layout, k, keywords):
    x, b, index = integers((T, k)), integers((k, 24), seed=1), index_of(20)
    a = gs.gather(target.input(x, layout), target.input(index))
    target.check(gs.matmul(a, target.input(b), **keywords), product(rows_of(x, index), b))


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize(("t", "m"), [(T, 20), (T, 1), (T, 0), (1, 3), (0, 3)])
def test_either_side_and_transposed_at_any_size(target, t, m):
    x, index = integers((t, 8)), index_of(m)
    rows = rows_of(x, index) if t else np.zeros((m, 8), BF16)
    a = gs.gather(target.input(x), target.input(index))
    target.check(gs.matmul(a, a.T), product(rows, rows.T))
    target.check(gs.matmul(a.T, a), product(rows.T, rows))


def explained(m, dtype=BF16, b=None, **keywords):
    a = gs.gather(np.empty((4096, 2048), dtype), np.empty(m, np.int64))
    return gs.explain(a, np.empty((4096, 2048), dtype).T if b is None else b, device="sm_90", **keywords)


EXPERTS, ENDS = np.empty((128, 768, 2048), BF16).swapaxes(1, 2), np.zeros(128, np.int32)
CODES = np.zeros((4096, 1024), np.uint8), np.zeros(16, BF16), np.zeros((4096, 16), BF16)
SWIGLU = {"b": (EXPERTS, EXPERTS), "offsets": ENDS, "epilogue": lambda g, u: gs.silu(g) * u}
COMPILED = {
    "dense": {},
    "fp8": {"dtype": FP8},
    "codebook": {
        "b": gs.Codebook(*CODES, shape=(4096, 2048), bits=4, group=128).T,
        "params": Params(pack=False),
    },
    "mma": {"params": Params(kernel="mma", block_m=128, block_n=128)},
    "experts": SWIGLU,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("m", [64, 32768])
@cases("keywords", COMPILED)
def test_the_compiler_has_no_complaint(keywords, m):
    explanation = explained(m, **keywords)
    assert not [step for step in explanation.steps if "copy" in step]
    assert not complaints(explanation.source)


def test_bad_arguments_are_refused():
    x, index = np.ones((4, 4), F32), np.zeros(4, int)
    with pytest.raises(ValueError, match=r"index has shape \(4, 1\)"):
        gs.gather(x, index[:, None])
    with pytest.raises(TypeError, match="int32 or int64"):
        gs.matmul(gs.gather(x, index.astype(F32)), x)
    with pytest.raises(TypeError, match="only reads"):
        gs.matmul(x, x, out=gs.gather(x, index))
    with gs.simulate("sm_90"), pytest.raises(ValueError, match="can't be multicast"):
        gs.matmul(
            gs.gather(integers((8, 8)), index), integers((8, 8)), params=Params(swap=False, cluster_n=2)
        )


def used_everywhere(gather, matmul, x, w, index):
    """The rows are gathered as A, as B, under a transform, and in the epilogue."""
    y = matmul(gather(x, index), w, epilogue=lambda acc: acc * gather(x, index))
    return matmul(gather(w, index).T, y, transform_a=lambda a: 2 * a)


def plainly(x, w, index):
    def gather(y, index):
        return y[index.clip(0, len(y) - 1)] * ((index >= 0) & (index < len(y)))[:, None]

    def matmul(a, b, epilogue=lambda acc: acc, transform_a=lambda a: a):
        return epilogue(transform_a(a) @ b)

    return used_everywhere(gather, matmul, x, w, index)


def ours(x, w, index):
    return used_everywhere(gs.gather, gs.matmul, x, w, index)


@on("torch_cpu", "torch_gpu")
@pytest.mark.exhaustive
def test_it_compiles_as_one_graph(target):
    def product_of(x, w, index):
        return gs.linear(gs.gather(x, index), w)

    torch, index = target.torch, target.input(index_of(20))
    x, w = (target.input(integers((n, 8), F32, n)).requires_grad_() for n in (T, 8))
    functions = torch.compile(product_of, backend="aot_eager", fullgraph=True), product_of
    found, wanted = (torch.autograd.grad(f(x, w, index).square().sum(), (x, w)) for f in functions)
    assert all(map(torch.equal, found, wanted))


@on("torch_cpu", "torch_simulator", "torch_gpu")
def test_gradients_add_up_over_repeated_rows(target):
    torch, index = target.torch, target.input(np.array([3] * 11 + [-1, 0, 7, 99, 0]))
    x, w = (target.input(integers((n, 8), F32, n)).requires_grad_() for n in (5, 8))
    found, wanted = (torch.autograd.grad(f(x, w, index).sum(), (x, w)) for f in (ours, plainly))
    for gradient, expected in zip(found, wanted, strict=True):
        assert_equal(target.read(gradient), target.read(expected))


@pytest.mark.exhaustive
def test_jax_differentiates_it():
    jax = pytest.importorskip("jax")
    given = integers((5, 8), F32), integers((8, 8), F32, 1), np.array([3, 3, -1, 0, 7], np.int32)
    given = list(map(jax.numpy.asarray, given))
    found, wanted = (
        jax.jit(jax.grad(lambda *xs, f=f: f(*xs).sum(), (0, 1)))(*given) for f in (ours, plainly)
    )
    for gradient, expected in zip(found, wanted, strict=True):
        assert_equal(np.asarray(gradient), np.asarray(expected))
