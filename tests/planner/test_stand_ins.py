"""The kernels that run while the best one compiles give its very bits, and a few of them serve every M."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import problems
from support.codebooks import coded
from support.layouts import COLUMNS, DENSE, ROWS
from support.numbers import BF16, F16, F32
from support.targets import cases, on_gpu

import gemmsmith as gs
from gemmsmith.backends.device import H200, MODELS
from gemmsmith.backends.simulator import Simulator
from gemmsmith.lang import E4M3
from gemmsmith.planner.choice import NO_PINS
from gemmsmith.planner.schedule import best_plan
from gemmsmith.runtime.context import forget_plans


def normal(shape, dtype=BF16, seed=0):
    """Sums of these round differently if their order changes."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


@pytest.fixture
def assert_same_bits(target, monkeypatch):
    """Runs a call with its own kernels, and again with their stand-ins."""
    backend, state = Simulator, SimpleNamespace(stands_in=False, replaced=0)
    if target.on_gpu:
        from gemmsmith.backends.cuda.card import Gpu as backend  # noqa: N813
    bind = backend.bind

    def bind_both(self, launches, replan=None, plan=None):
        others = [plan and plan.stand_in(i) for i in range(len(launches))]
        own, other = bind(self, launches), bind(self, [x or y for x, y in zip(others, launches, strict=True)])

        def start(values, stream):
            state.replaced += state.stands_in and any(others)
            (other if state.stands_in else own)(values, stream)

        return start

    def check(call):
        state.stands_in, state.replaced = False, 0
        expected = target.read(call())
        state.stands_in = True
        assert target.read(call()).tobytes() == expected.tobytes()
        assert state.replaced
        assert expected.any()

    monkeypatch.setattr(backend, "bind", bind_both)
    forget_plans()
    yield check
    forget_plans()


def split_k(split, block_m=64, block_n=16, swap=True):
    return gs.Params(kernel="split_k", split=split, block_m=block_m, block_n=block_n, swap=swap)


@cases(
    "params",
    {
        "persistent": gs.Params(kernel="persistent", block_m=64, block_n=96),
        "transposed": gs.Params(kernel="ping_pong", block_m=64, block_n=96, swap=True),
        **{f"split {x}": split_k(x) for x in (1, 2, 3, 8, 12)},
        "trimmed": split_k(4, 104, 64, swap=False),
        "mma": gs.Params(kernel="mma", block_m=32, block_n=128, split=3, swap=True),
        "portable": gs.Params(kernel="portable", split=6, swap=True),
    },
)
def test_a_product_with_an_epilogue(target, assert_same_bits, params):
    k = 72 if params.kernel == "portable" else 840
    x, weight, bias = (target.input(normal(y, seed=i)) for i, y in enumerate([(20, k), (72, k), (72,)]))
    out_dtype = BF16 if params.kernel == "ping_pong" else F32

    def epilogue(acc):
        return gs.silu(acc + bias)

    assert_same_bits(lambda: gs.linear(x, weight, epilogue=epilogue, out_dtype=out_dtype, params=params))


@cases("params", {"one part": split_k(1), "three parts": split_k(3)})
@cases(
    ("dtype", "options"),
    {
        "fp8": (E4M3, {"out_dtype": F32}),
        "tf32": (F32, {"precision": "tf32"}),
        "split fp32": (F32, {"precision": "split"}),
        "short sums": (F16, {"acc_dtype": F16}),
    },
)
def test_other_types(target, assert_same_bits, dtype, options, params):
    x, weight = target.input(normal((12, 528), dtype)), target.input(normal((40, 528), dtype, 1))
    assert_same_bits(lambda: gs.linear(x, weight, params=params, **options))


@pytest.mark.parametrize(("bits", "split"), [(4, 1), (4, 2), (4, 4), (2, 2), (8, 2)])
def test_a_codebook_whose_kernel_takes_longer_steps_than_the_stand_in(target, assert_same_bits, bits, split):
    weight, _ = coded(target, (72, 640), bits, 128, values=normal)
    x, params = target.input(normal((24, 640))), split_k(split, 128, 32)
    assert_same_bits(lambda: gs.linear(x, weight, out_dtype=F32, params=params))


@cases(
    ("dtype", "pins"),
    {
        "one lane": (F32, {"block_m": 4, "block_n": 4, "lanes": 1, "split": 1}),
        "lanes": (BF16, {"block_m": 1, "block_n": 2, "lanes": 64, "split": 1}),
        "parts": (F32, {"block_m": 2, "block_n": 2, "lanes": 8, "split": 3, "swap": True}),
        "complex": (np.dtype(np.complex64), {"block_m": 2, "block_n": 2, "lanes": 4, "split": 1}),
    },
)
@cases("layout", {"rows": ROWS, "columns": COLUMNS})
def test_the_thin_kernel(target, assert_same_bits, dtype, pins, layout):
    a, b = (normal(x, dtype) * dtype.type(1 + 1j if dtype.kind == "c" else 1) for x in [(3, 603), (603, 20)])
    x, y, params = target.input(a), target.input(b, layout), gs.Params(kernel="thin", **pins)
    assert_same_bits(lambda: gs.matmul(x, y, out_dtype=F32 if dtype == BF16 else None, params=params))


def test_the_small_kernel(target, assert_same_bits):
    a, b = (target.input(normal(x, F32), DENSE) for x in [(9, 5, 12), (9, 12, 7)])
    assert_same_bits(lambda: gs.matmul(a, b, epilogue=gs.silu, params=gs.Params(kernel="small")))


def test_a_tuple(target, assert_same_bits):
    x, gate, up = (target.input(normal((40, 256), seed=i)) for i in range(3))
    params = gs.Params(kernel="persistent", block_m=64, block_n=64)
    assert_same_bits(
        lambda: gs.linear(x, (gate, up), epilogue=lambda g, u: gs.silu(g) * u, out_dtype=F32, params=params)
    )


def test_a_transform_and_a_column_major_operand(target, assert_same_bits):
    a, b = target.input(normal((40, 328)), COLUMNS), target.input(normal((328, 48), seed=1))
    params = gs.Params(kernel="split_k", split=2, block_m=64, block_n=64, pack=False)
    assert_same_bits(lambda: gs.matmul(a, b, transform_a=gs.silu, out_dtype=F32, params=params))


def test_groups(target, assert_same_bits):
    x, experts = target.input(normal((40, 256))), target.input(normal((3, 256, 64), seed=1))
    offsets = target.input(np.array([7, 7, 40], np.int32))
    params = gs.Params(block_m=64, block_n=64)
    assert_same_bits(lambda: gs.grouped_matmul(x, experts, offsets, out_dtype=F32, params=params))


@on_gpu
@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (4096, 4096), (128, 16384)])
@pytest.mark.parametrize("kind", ["dense", "gated", "4 bits"])
def test_the_planners_own_choices(target, assert_same_bits, kind, n, k):
    x, weight, up = (target.input(normal(y, seed=i)) for i, y in enumerate([(1500, k), (n, k), (n, k)]))
    weight = gs.quantize(weight, bits=4) if kind == "4 bits" else weight
    given = {"epilogue": lambda g, u: gs.silu(g) * u} if kind == "gated" else {}
    for m in (17, 50, 130, 700, 1500):
        assert_same_bits(lambda m=m: gs.linear(x[:m], (weight, up) if given else weight, **given))


@pytest.mark.parametrize(
    ("kind", "architecture", "most"),
    [
        (problems.dense, "sm_90", 4),
        (problems.gated, "sm_90", 10),
        (problems.four_bits, "sm_90", 10),
        (problems.dense, "sm_80", 12),
    ],
)
@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (128, 16384)])
def test_the_first_call_prepares_a_few_kernels_that_serve_every_m(kind, architecture, most, n, k):
    device = H200 if architecture == "sm_90" else MODELS[architecture]
    prepared = set(best_plan(kind(1, n, k), device, NO_PINS).programs_for_other_rows())
    assert len(prepared) <= most
    for m in [*range(1, 130), *range(130, 4200, 13), 8000, 30000]:
        plan = best_plan(kind(m, n, k), device, NO_PINS)
        for i, launch in enumerate(plan.launches):
            is_prepared = (plan.stand_in(i) or launch).program in prepared
            assert is_prepared, m
