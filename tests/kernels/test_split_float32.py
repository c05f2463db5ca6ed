"""precision="split" for float32: the fast way's accuracy, the check that guards it, and the planning."""

import numpy as np
import pytest
from support.layouts import AWKWARD, COLUMNS, ROWS
from support.numbers import F32, assert_equal, integers, normal
from support.targets import cases, with_specialists_too

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.lowering import halving

HOPPER = gs.Params(kernel="persistent", block_m=64, block_n=32, cluster_m=1)
KERNELS = {
    "persistent": HOPPER,
    "split_k": gs.Params(kernel="split_k", block_m=64, block_n=16, split=2),
    "mma": gs.Params(kernel="mma", block_m=64, block_n=64),
}


def multiply(target, a, b, params=HOPPER, layouts=(ROWS, COLUMNS), **keywords):
    operands = map(target.input, (a, b), layouts)
    return target.result(gs.matmul(*operands, precision="split", params=params, **keywords))


def check_bound(got, a, b):
    """Check each element against the bound of docs/types.md. A result may also underflow."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    allowed = (a.shape[-1] + 8) * 2.0**-24 * (abs(a) @ abs(b)) + a.shape[-1] * 2.0**-149
    assert (abs(got - a @ b) <= allowed).all()


def takes_fast_way(target, a, b):
    """The halves keep 23 bits, so they round this witness, which plain float32 multiplies exactly."""
    a, b, witness = (
        np.pad(a, ((0, 1), (0, 1))),
        np.pad(b, ((0, 1), (0, 1))),
        F32.type(1 + 2**-11 - 2**-23 + 2**-3),
    )
    a[-1], b[:, -1] = 1, 1  # whole, so that they have large elements beside any tiny one
    a[-1, -1], b[:-1, -1] = witness, np.resize([1, -1], len(b) - 1)
    got = multiply(target, a, b)
    return got[:-1, :-1], got[-1, -1] != witness


@with_specialists_too
@cases("params", KERNELS)
def test_it_errs_about_as_much_as_float32(target, params):
    a, b = normal((16, 1200), F32, 1), normal((1200, 16), F32, 2)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    in_order = np.cumsum(a[:, :, None] * b, axis=1, dtype=F32)[:, -1]
    got = multiply(target, a, b, params)
    check_bound(got, a, b)
    assert np.linalg.norm(got - exact) <= 2 * np.linalg.norm(in_order - exact)


@cases("params", KERNELS)
def test_truncation_adds_up_over_only_256_of_k(target, params):
    """With terms of one sign, each of those 48 MMAs can lose a last place, always in one direction."""
    a, b = abs(normal((16, 1200), F32, 1)), abs(normal((1200, 16), F32, 2))
    got = multiply(target, a, b, params)
    check_bound(got, a, b)
    np.testing.assert_allclose(got, a.astype(np.float64) @ b.astype(np.float64), rtol=48 * 2.0**-23)


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_one_sign", [False, True])
def test_complex_numbers_keep_the_bound_along_a_very_long_k(target, has_one_sign):
    """Each part is a real product with twice the K. Its terms have one sign in the imaginary part."""
    k = 2**20 + 3 if target.on_gpu else 6001
    a, b = (normal((4, 2 * k), F32, seed) for seed in (1, 2))
    a, b = (abs(a), abs(b)) if has_one_sign else (a, b)
    got = multiply(target, a.view(np.complex64), b.view(np.complex64).T, KERNELS["split_k"])
    pairs = b.reshape(4, k, 2)
    for part, signed in (got.real, pairs * F32.type([1, -1])), (got.imag, pairs[..., ::-1]):
        right = signed.reshape(4, -1).T.astype(np.float64)
        check_bound(part, a, right)
        assert (abs(part - a @ right) <= 2.0**-15 * (abs(a) @ abs(right))).all()  # far inside the bound


@cases("params", KERNELS)
def test_the_low_halves_count(target, params):
    a, b = integers((2, 20, 77), F32, 1), integers((77, 24), F32, 2)
    for x, y in ((a * 4099, b), (a, b * 4099)):
        assert_equal(multiply(target, x, y, params), x @ y)


@with_specialists_too
@cases(
    "layouts",
    {
        "transposed": (COLUMNS, ROWS),
        "odd": (AWKWARD["odd_pitch"], AWKWARD["misaligned"]),
        "steps": (AWKWARD["steps"],) * 2,
    },
)
def test_rows_of_any_size_in_any_layout(target, layouts):
    random, (m, n, k) = np.random.default_rng(0), (260, 257, 68) if layouts[0] is COLUMNS else (9, 13, 67)
    rows, cols = (2.0 ** random.integers(-60, 55, size) for size in ((m, 1), n))
    a, b = (integers((m, k), F32, 1) * 4099 * rows).astype(F32), (integers((k, n), F32, 2) * cols).astype(F32)
    assert_equal(
        multiply(target, a, b, HOPPER if target.on_gpu else KERNELS["mma"], layouts), a.astype(float) @ b
    )


def with_tiny_elements(a, b):
    a[3, 5], b[7, 2] = 1e-12, -1e-30


def with_zeros(a, b):
    a[a < 0], a[2], b[:, 1], a[3, 5] = 0, 0, 0, 1e-12


def with_huge_and_small_rows(a, b):
    a *= 2.0**120
    b *= 2.0**-118


def scaled_along_k(a, b):
    factors = 2.0 ** np.linspace(-40, 40, len(b)).round()
    a *= factors
    b /= factors[:, None]


def where_only_a_tiny_element_counts(a, b):
    a[3, 5], b[:, 2] = 1.2345e-11, 0
    b[5, 2] = 1e11


def with_subnormals(a, b):
    a *= 2.0**-140
    b *= 2.0**100


@pytest.mark.parametrize(
    ("change", "is_fast"),
    [
        (with_tiny_elements, True),
        (with_zeros, True),
        (with_huge_and_small_rows, True),
        (scaled_along_k, False),
        (where_only_a_tiny_element_counts, False),
        (with_subnormals, False),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_check_lets_through_only_what_keeps_the_bound(target, change, is_fast):
    a, b = normal((12, 256), F32, 1), normal((256, 10), F32, 2)
    change(a, b)
    got, was_fast = takes_fast_way(target, a, b)
    check_bound(got, a, b)
    assert was_fast == is_fast


def test_any_mix_of_sizes_keeps_the_bound(target):
    random = np.random.default_rng(0)
    for _ in range(200 if target.on_gpu else 6):
        a, b = (random.normal(size=shape) for shape in ((12, 96), (96, 10)))
        for x in (a, b):
            x *= 2.0 ** np.where(
                random.random(x.shape) < random.choice([0.01, 0.5]), -random.integers(0, 45), 0
            )
            x *= (random.random(x.shape) < random.choice([0.05, 1])) * 2.0 ** random.integers(-40, 40)
        a[:, 48:], b[48:] = a[:, :48], b[:48] * -random.choice([1, 1.001])  # the sums cancel
        a, b = a.astype(F32), b.astype(F32)
        check_bound(multiply(target, a, b), a, b)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_infinities_and_nan_come_out_as_in_numpy(target, value):
    a, b = integers((9, 64), F32, 1), integers((64, 8), F32, 2)
    a[2, 7], b[9, 3] = value, -value
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(1)
    np.testing.assert_array_equal(multiply(target, a, b), expected)


@pytest.mark.parametrize("tiny", [0, 2.0**-60], ids=["fast", "plain"])
def test_only_one_way_updates_c(target, tiny):
    a, b, c = integers((9, 64), F32, 1), integers((64, 8), F32, 2), integers((9, 8), F32, 3)
    a[0, 1:], b[1:, 0] = tiny, 0
    out = target.updated(c)
    gs.gemm(target.input(a), target.input(b), out, alpha=2, out=out, precision="split", params=HOPPER)
    np.testing.assert_allclose(target.result(out), 2 * a @ b + c, atol=1e-9)


def test_a_tuple_a_transform_and_a_reduction(target):
    a, gate, up = integers((20, 64), F32, 1), integers((64, 32), F32, 2), integers((64, 32), F32, 3) * 64
    got = gs.matmul(
        target.input(a),
        (target.input(gate), target.input(up)),
        transform_a=abs,
        epilogue=lambda g, u: (gs.relu(g) - u, gs.sum(g, axis=-1)),
        precision="split",
        params=gs.Params(kernel="persistent"),
    )
    target.check(got[0], np.maximum(abs(a) @ gate, 0) - abs(a) @ up)
    target.check(got[1], (abs(a) @ gate).sum(-1))


def planned(m, n, k, dtype=F32, device=H200, **keywords):
    return gs.explain(np.empty((m, k), dtype), np.empty((n, k), dtype).T, device=device, **keywords)


@pytest.mark.parametrize("dtype", [F32, np.complex64])
@pytest.mark.parametrize(
    "shape", [(16, 4096, 4096), (4096, 1, 4096), (4096, 4096, 16), (128, 128, 128)], ids=str
)
def test_where_it_would_be_slower_it_is_the_default(shape, dtype):
    assert planned(*shape, dtype, precision="split").steps == planned(*shape, dtype).steps


@pytest.mark.parametrize(
    ("device", "kernel"), [(H200, "persistent"), ("sm_80", "mma"), ("sm_75", "portable")]
)
def test_a_large_product_uses_the_tensor_cores_that_there_are(device, kernel):
    explained = planned(4096, 4096, 4096, device=device, precision="split")
    assert explained.kernel == kernel
    assert explained.scratch_bytes <= 1.01 * 2 * 4096**2 * 4


def test_a_row_never_depends_on_others_if_asked():
    keywords = {"precision": "split", "batch_invariant": True}
    assert planned(4096, 4096, 4096, **keywords).kernel == "portable"
    with pytest.raises(ValueError, match="its check depends on every row"):
        planned(4096, 4096, 4096, params=HOPPER, **keywords)


@pytest.mark.parametrize("dtype", [F32, np.complex64])
def test_scratch_memory_is_bounded(dtype):
    explained = planned(2**15, 2**15, 2**14, dtype, precision="split")
    assert explained.kernel == "persistent"
    assert explained.scratch_bytes <= 1.01 * halving.MOST_SCRATCH_BYTES


@pytest.mark.parametrize("in_place", [False, True])
def test_pieces_keep_their_positions_and_their_inputs(target, monkeypatch, in_place):
    monkeypatch.setattr(halving, "MOST_SCRATCH_BYTES", 330 * 64 * 4)
    a, b = integers((300, 64), F32, 1), integers((64, 64), F32, 2)
    given = target.updated(a)
    out = given if in_place else None
    got = gs.matmul(
        given,
        target.input(b),
        out=out,
        epilogue=lambda x: x + gs.row(),
        precision="split",
        params=KERNELS["mma"],
    )
    target.check(got, a @ b + np.arange(300)[:, None])
    assert target.on_gpu or sum(x.name == "check_halves" for x in target.simulator.launches) == 2
