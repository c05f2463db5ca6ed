"""explain, simulate, and what importing costs."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest
from support.designs import both_kernels, programs
from support.layouts import ODD_PITCH, TRANSPOSES
from support.numbers import BF16, assert_equal, integers, operands, product
from support.processes import run_python
from support.targets import Target, cases, on

import gemmsmith as gs
from gemmsmith.backends.device import H200, MODELS

A, B = operands(40, 24, 72)


@both_kernels
def test_explain_keeps_the_pins_and_fills_in_the_rest(target, params):
    explanation = gs.explain(target.input(A), target.input(B), params=params)
    assert explanation.kernel == params.kernel
    assert params.pinned().items() <= explanation.params.pinned().items()
    assert [name for name, x in asdict(explanation.params).items() if x is None] == [
        "cluster_k",
        "lanes",
        "pack",
    ]
    assert "__global__" in explanation.source
    assert all(str(x) in str(explanation) for x in (explanation.params, explanation.reason))
    assert "wgmma" in explanation.source
    assert len(str(explanation).splitlines()) <= 24
    assert "__global__" not in str(explanation) + repr(explanation)
    assert json.loads(json.dumps(explanation.as_dict()))["kernel"] == params.kernel


def test_explained_params_select_the_same_kernel(target):
    a, b = target.input(A), target.input(B)
    explanation = gs.explain(a, b)
    assert gs.explain(a, b, params=explanation.params).source == explanation.source


@on("simulator")
def test_explain_runs_nothing_and_lists_what_then_runs(target):
    a, b = target.input(A, ODD_PITCH), target.input(B)
    params = gs.Params(kernel="persistent")
    steps = gs.explain(a, b, params=params).steps
    assert not target.simulator.launches
    gs.matmul(a, b, params=params)
    assert len(steps) == 2
    for step, launch in zip(steps, target.simulator.launches, strict=True):
        assert step.startswith(f"{launch.name}:")
        assert re.search(f"{launch.blocks:,} blocks? of {launch.threads} threads", step)


def test_explain_names_the_paths_with_no_product_kernel():
    assert gs.explain(A, B).kernel == "numpy"
    assert gs.explain(A[:0], B, device=H200).kernel == "none"
    assert gs.explain(A[:, :0], B[:0], device=H200).kernel == "elementwise"


@pytest.mark.parametrize("name", MODELS)
def test_explain_takes_the_names_that_simulate_takes(name):
    with gs.simulate(name):
        expected = gs.explain(A, B)
    assert gs.explain(A, B, device=name) == gs.explain(A, B, device=MODELS[name]) == expected


def test_explain_refuses_other_devices():
    with pytest.raises(ValueError, match=r"sm_90.*not 'cuda'"):
        gs.explain(A, B, device="cuda")
    with pytest.raises(TypeError, match="'sm_90', or a Device, not 0"):
        gs.explain(A, B, device=0)


def test_hoppers_kernels_are_refused_on_another_gpu():
    with pytest.raises(ValueError, match=r"Hopper.*sm_80"):
        gs.explain(A, B, device=replace(H200, architecture="sm_80"), params=gs.Params(kernel="persistent"))


@cases("layouts", TRANSPOSES)
def test_aligned_operands_need_no_scratch(layouts):
    a, b = map(Target().input, operands(201, 203, 205), layouts)
    assert gs.explain(a, b, device=H200).scratch_bytes == 0


@pytest.mark.parametrize("size", [511, 1025, 4095])
def test_unaligned_operands_need_one_padded_copy_each(size):
    a = np.empty((size, size), BF16)
    assert 2 * a.nbytes <= gs.explain(a, a.T, device=H200).scratch_bytes <= 2 * a.nbytes * 17 / 16


def test_a_broadcast_operand_is_copied_once():
    a, b = Target().input(integers((100, 8, 127))), np.empty((127, 127), BF16)
    assert gs.explain(a, np.broadcast_to(b, (100, 127, 127)), device=H200).scratch_bytes < 2 * b.nbytes


@pytest.mark.parametrize("transposed", [False, True])
@cases(
    "sizes",
    {
        "some": [*range(1, 65), *range(65, 4096, 61), 4096],
        "all": pytest.param(range(1, 4097), marks=pytest.mark.exhaustive),
    },
)
def test_recompiles(transposed, sizes):
    a = np.empty((4096, 4096), BF16)
    b = a.T if transposed else a
    assert len({program for m in sizes for program in programs(a[:m], b)}) <= 24


def test_simulate_records_each_launch_and_ends_with_its_block():
    with gs.simulate() as outer:
        gs.matmul(A, B)
        with gs.simulate("sm_90") as inner:
            assert_equal(gs.matmul(A, B), product(A, B))
        gs.matmul(A, B)
    gs.matmul(A, B)
    assert (len(outer.launches), len(inner.launches)) == (2, 1)
    assert inner.launches[0].mma_flops >= 2 * 40 * 24 * 72


def test_simulate_ends_on_an_error():
    with pytest.raises(ValueError, match="K="), gs.simulate():
        gs.matmul(A, A)
    assert gs.explain(A, B).kernel == "numpy"


def test_simulate_leaves_other_threads_alone():
    with gs.simulate() as simulator, ThreadPoolExecutor(1) as pool:
        assert_equal(pool.submit(gs.matmul, A, B).result(), product(A, B))
    assert not simulator.launches


def test_few_multiprocessors_share_all_the_tiles():
    target = Target()
    with target.simulate(multiprocessors=2):
        params = gs.Params(kernel="persistent", block_m=64, block_n=64, stages=12)
        target.check_product((200, 8), (8, 200), params=params)
    assert target.simulator.launches[0].blocks == 2


@pytest.mark.parametrize("keywords", [{"architecture": "sm_10"}, {"multiprocessors": 0}], ids=str)
def test_simulate_refuses_a_gpu_that_it_lacks(keywords):
    with pytest.raises(ValueError, match=r"not ('sm_10'|0)"), gs.simulate(**keywords):
        pass


def test_importing_and_using_numpy_imports_no_framework_and_no_driver():
    script = """
        import sys, numpy, gemmsmith
        x = numpy.ones((8, 8), numpy.float16)
        gemmsmith.matmul(x, x)
        with gemmsmith.simulate():
            gemmsmith.matmul(x, x)
        print(sorted({"torch", "cupy", "jax", "cuda.bindings", "cuda.core"} & set(sys.modules)))
    """
    assert run_python(script) == "[]"
