"""A call that can't be right is refused, with the reason, before anything is written."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest
from support.designs import PERSISTENT, SPLIT_K
from support.layouts import COLUMNS, strided
from support.numbers import BF16, F16, F32, assert_equal, integers, product
from support.targets import cases, everywhere, on, on_gpu

import gemmsmith as gs

X = integers((8, 8))
with_torch = on("torch_simulator", "torch_cpu", "torch_gpu")


@contextlib.contextmanager
def refused(target, error, reason, values=X, **placing):
    """Gives an `out`, which must be left as it was."""
    out = target.updated(values, **placing)
    with pytest.raises(error, match=reason):
        yield out
    assert_equal(target.read(out), values)
    assert target.simulator is None or not target.simulator.launches


@everywhere
@cases(
    ("shapes", "reason"),
    {
        "k": (((8, 7), (9, 8), ()), "K=7.*K=9"),
        "vector_k": (((8, 7), (8,), ()), "K=7.*K=8"),
        "scalar": (((), (8, 8), ()), "at least one axis"),
        "batches": (((2, 8, 8), (3, 8, 8), ()), "don't broadcast"),
        "out": (((4, 8), (8, 8), ()), r"out has shape \(8, 8\).*\(4, 8\)"),
        "out_is_not_broadcast": (((1, 8), (8, 8), ()), "out has shape"),
        "c": (((8, 8), (8, 8), (7,)), r"\(7,\) doesn't broadcast"),
        "c_would_add_an_axis": (((8, 8), (8, 8), (2, 8, 8)), "doesn't broadcast"),
    },
)
def test_shapes(target, shapes, reason):
    a, b, c = (target.input(integers(shape)) for shape in shapes)
    for alpha in (1, 0):
        with refused(target, ValueError, reason) as out:
            gs.gemm(a, b, c, alpha=alpha, out=out)


@on("simulator", "numpy", "cupy_gpu")
def test_dtypes_that_have_no_common_one(target):
    with refused(target, TypeError, "a is bfloat16 and b is float16") as out:
        gs.matmul(target.input(X), target.input(X.astype(F16)), out=out)


@on("simulator")
def test_operands_that_no_kernel_multiplies(target):
    x = target.input(X.astype("float8_e4m3fnuz"))
    with refused(target, TypeError, "e4m3fn and e5m2, not float8_e4m3fnuz") as out:
        gs.matmul(x, x, out=out)


def test_results_that_no_kernel_writes(target):
    with pytest.raises(TypeError, match="e4m3fn or e5m2, not float8_e4m3fnuz"):
        gs.matmul(target.input(X), target.input(X), out_dtype="float8_e4m3fnuz")


@everywhere
@pytest.mark.parametrize("strides", [(0, 1), (8, 0), (1, 1), (7, 1)], ids=str)
def test_an_out_that_overlaps_itself(target, strides):
    with refused(target, ValueError, "overlaps itself", np.ones_like(X), layout=strided(*strides)) as out:
        gs.matmul(target.input(X), target.input(X), out=out)


@on("simulator", "numpy")
def test_a_read_only_out(target):
    with refused(target, ValueError, "read-only") as out:
        gs.matmul(X, X, out=np.broadcast_to(out, out.shape))


@with_torch
def test_a_lazily_negated_out(target):
    with refused(target, ValueError, "lazily negated") as out:
        gs.matmul(target.input(X), target.input(X), out=out._neg_view())


@with_torch
@pytest.mark.parametrize("which", range(3))
def test_a_tensor_that_needs_a_gradient(target, which):
    tensors = [target.input(X).detach().requires_grad_(i == which) for i in range(3)]
    with refused(target, NotImplementedError, "requires a gradient.*no_grad") as out:
        gs.linear(*tensors[:2], out=out, epilogue=lambda acc: acc + tensors[2])
    with target.torch.no_grad():
        target.check(gs.gemm(*tensors), product(X, X) + X)


@on("torch_cpu", "torch_gpu", "cupy_gpu")
@pytest.mark.parametrize("which", range(3))
def test_mixed_libraries(target, which):
    arrays = [X if i == which else target.input(X) for i in range(3)]
    with refused(target, TypeError, "one library.*NumPy") as out:
        gs.gemm(*arrays, out=out)


@on_gpu
@pytest.mark.parametrize("which", range(3))
def test_devices_that_differ(target, which):
    tensors = [target.input(X).to("cpu" if i == which else "cuda") for i in range(3)]
    with refused(target, ValueError, "one device.*GPU 0 and the CPU") as out:
        gs.gemm(*tensors, out=out)


@on("torch_cpu")
def test_a_tensor_without_plain_memory(target):
    x = target.input(X).to_sparse()
    with pytest.raises(TypeError, match="gemmsmith takes"):
        gs.matmul(x, x)


@cases(
    "shapes",
    {
        "m": ((2**31, 8), (8, 8)),
        "n": ((8, 8), (8, 2**31)),
        "k": ((8, 2**31), (2**31, 8)),
        "batches": ((2**16, 1, 8, 8), (2**15, 8, 8)),
    },
)
def test_sizes_past_the_limit(target, shapes):
    one = target.input(np.ones(8, BF16))
    a, b = (target.view(one, shape, (0,) * len(shape), 0) for shape in shapes)
    with pytest.raises(ValueError, match="can each be up to 2,147"):
        gs.matmul(a, b)


@cases(
    ("call", "error", "reason"),
    {
        "no_array": (lambda: gs.matmul({}, {}), TypeError, "not dict"),
        "text": (lambda: gs.matmul(*[np.array([["a"]])] * 2), TypeError, "computes with numbers"),
        "masked": (lambda: gs.matmul(np.ma.ones((2, 2)), np.ones((2, 2))), TypeError, "mask"),
        "out_dtype": (
            lambda: gs.matmul(X, X, out_dtype="float17"),
            TypeError,
            "such as float16.*not float17",
        ),
        "params_dict": (lambda: gs.matmul(X, X, params={"stages": 2}), TypeError, r"must be a gs\.Params"),
        "params_text": (lambda: gs.matmul(X, X, params="fast"), TypeError, r"must be a gs\.Params"),
        "params_type": (lambda: gs.Params(stages=2.0), TypeError, "stages must be int"),
        "params_zero": (lambda: gs.Params(split=0), ValueError, "split must be from 1"),
        "alpha": (lambda: gs.gemm(X, X, alpha=X), TypeError, "must be numbers"),
        "gemm_operator": (lambda: gs.gemm(X, X, operator=gs.MIN_PLUS), TypeError, "no meaning"),
        "beta_alone": (lambda: gs.gemm(X, X, beta=2), ValueError, "no c was given"),
        "weight": (lambda: gs.linear(X, X[0]), ValueError, r"\[n, k\]"),
        "no_return": (lambda: gs.matmul(X, X, epilogue=lambda acc: None), TypeError, "Add a `return`"),
        "plan_closure": (lambda: gs.plan(X, X, epilogue=lambda acc: acc + X), TypeError, "a parameter"),
        "plan_no_epilogue": (lambda: gs.plan(X, X, X), TypeError, "none takes them"),
        "plan_count": (lambda: gs.plan(X, X)(X, X, X), TypeError, "takes 2 arrays"),
        "plan_shapes": (lambda: gs.plan(X, X[:7]), ValueError, "K=8.*K=7"),
    },
)
def test_mistaken_arguments(call, error, reason):
    with pytest.raises(error, match=reason):
        call()


@cases(
    ("params", "reason"),
    {
        "block_m": (gs.Params(block_m=100), "block_m must be .* not 100"),
        "block_n": (gs.Params(block_n=20), "block_n must be a multiple of .* not 20"),
        "wide": (gs.Params(block_n=512), "up to 256, not 512"),
        "registers": (gs.Params(block_m=256, block_n=256), "registers"),
        "one_stage": (gs.Params(stages=1), "stages must be from 2"),
        "shared": (replace(PERSISTENT, block_m=128, block_n=256, stages=9), "bytes of shared.*232,448"),
        "persistent_split": (gs.Params(kernel="persistent", split=2), "doesn't split K"),
        "cluster_side": (gs.Params(cluster_m=3), "1, 2 or 4"),
        "cluster_size": (gs.Params(split=8, cluster_m=2), "is 16.*up to 8"),
        "share": (replace(SPLIT_K, block_n=8, cluster_m=2), "multiple of 16"),
    },
)
def test_invalid_params(target, params, reason):
    with refused(target, ValueError, f"params: .*{reason}") as out:
        gs.matmul(target.input(X), target.input(X, COLUMNS), out=out, params=params)


def test_the_stages_that_an_error_suggests_work(target):
    params = replace(PERSISTENT, block_m=128, block_n=256, stages=9)
    with pytest.raises(ValueError, match=r"Use stages=\d+") as caught:
        target.check_product(X, X, out_dtype=F32, params=params)
    stages = int(re.search(r"Use stages=(\d+)", str(caught.value))[1])
    target.guarded.clear()
    target.check_product(X, X, out_dtype=F32, params=replace(params, stages=stages))


def test_an_unknown_kernel_is_refused_at_once():
    with pytest.raises(ValueError, match=r"persistent, ping_pong, .*, short_k, not 'fast'"):
        gs.Params(kernel="fast")


@pytest.mark.parametrize("given", ["relu", 0, X], ids=["name", "zero", "array"])
@pytest.mark.parametrize("name", ["epilogue", "transform_a", "transform_b", "tile_epilogue"])
def test_what_is_not_a_function_is_named(name, given):
    calls = [gs.matmul, gs.gemm, gs.linear, gs.plan, gs.explain]
    calls += [lambda a, b, **keywords: gs.linear(a, b, X[0], **keywords)]
    if name != "tile_epilogue":
        calls += [lambda a, b, **keywords: gs.einsum("ij,jk", a, b, **keywords)]
    for call in calls:
        with pytest.raises(TypeError, match=rf"(?s)^{name} .*Pass a function.*such as `gs\.relu`"):
            call(X, X, **{name: given})
