"""Every step computes alpha * A @ B + beta * C at any size, on the simulator and on the GPU."""

import itertools
import random

import numpy as np
import pytest
from support.layouts import COLUMNS, DENSE, MISALIGNED, ROWS
from support.numbers import F16, F32, integers, operands, product
from support.targets import Target, cases, on, on_gpu

import gemmsmith as gs
from gemmsmith.backends.device import H200, MODELS
from gemmsmith.bench.ladder.entry import Entry
from gemmsmith.bench.ladder.simulation import simulate
from gemmsmith.bench.step_tables import counter_cells
from gemmsmith.ladder import FAMILIES, STEPS
from gemmsmith.ladder.weight_formats import CODED, SPARSE

every_step = cases("step", STEPS)
fma_steps = cases("step", {step.name: step for step in FAMILIES["fma"].steps})
last_steps = cases("step", {x.family.name: x for x in STEPS.values() if not x.format})
exhaustive = pytest.mark.exhaustive


def formatted(step, b, like):
    """Return B in the step's format, and its values. Those are still small integers."""
    if step.format is SPARSE:
        weights, values = SPARSE.example(b.T)
        return weights.to(like).T, values.T
    scales = np.resize([1, -1, 2], b.shape[1]).astype(F16)
    weights = gs.Codebook(
        (b.T.astype(int) + 100).astype(np.uint8, order="C"), np.arange(-100, 156, dtype=F16), scales
    )
    return weights.to(like).T, b * scales


def check(target, step, size, layouts=None, alpha=2, beta=3, params=None):
    dtype = step.family.dtype
    if step.format is CODED:
        size = (*size[:2], size[2] + -size[2] % 16)
    (a, b), old = operands(*size, dtype), integers(size[:2], dtype, seed=5)
    layouts = layouts or (ROWS, COLUMNS if step.family.tensor_cores else ROWS, ROWS)
    c = target.updated(old, layouts[2]) if beta else target.output(size[:2], dtype, layouts[2])
    given = [target.input(a, layouts[0]), target.input(b, layouts[1]), c]
    if step.format:
        given[1], b = formatted(step, b, like=c)
    assert step(*given, alpha=alpha, beta=beta, params=params) is c
    target.check(c, alpha * product(a, b) + beta * old.astype(float))
    target.guarded.pop()
    if target.simulator:
        assert step.full_name in [launch.name for launch in target.simulator.launches]


@every_step
def test_ragged_sizes_with_alpha_and_beta(target, step):
    check(target, step, (35, 67, 37), (DENSE, DENSE, DENSE))


@pytest.mark.exhaustive
@every_step
def test_several_tiles_and_no_beta(target, step):
    check(target, step, (264, 272, 328) if step.family.tensor_cores else (132, 136, 36), beta=0)


@fma_steps
@pytest.mark.exhaustive
def test_whole_tiles_need_no_masks(target, step):
    check(target, step, (128, 256, 64))


@exhaustive
@every_step
def test_sizes_around_the_tiles(target, step):
    p = next(step.valid_params(H200))
    for size in [
        (1, 1, 1),
        (4, 4, 4),
        (p.block_m - 1, p.block_n + 1, 65),
        (p.block_m + 1, p.block_n - 1, 63),
    ]:
        check(target, step, size)


@on_gpu
@every_step
def test_more_tiles_than_the_gpu_runs_at_once(target, step):
    check(target, step, (2440, 2568, 328))


@exhaustive
@every_step
def test_other_params(target, step):
    everything = list(step.module.Params.combinations())
    random.Random(0).shuffle(everything)
    for params in itertools.islice((p for p in everything if is_valid(step, p)), 3):
        check(target, step, (params.block_m + 8, params.block_n + 8, 200), params=params)


def is_valid(step, params):
    try:
        return bool(step.program(H200, params))
    except ValueError:
        return False


@pytest.mark.exhaustive
@fma_steps
@pytest.mark.parametrize("architecture", ["gfx1100", "gfx942"])
def test_both_widths_of_amd_wavefront(step, architecture):
    with Target() as target, gs.simulate(architecture) as target.simulator:
        assert target.simulator.device.warp_size == {"gfx1100": 32, "gfx942": 64}[architecture]
        check(target, step, (131, 70, 19), (DENSE, DENSE, DENSE))


@cases("step", {step.name: step for step in FAMILIES["ampere"].steps})
def test_ampere_steps_fit_an_a100(step):
    with Target() as target, gs.simulate("sm_80") as target.simulator:
        check(target, step, (40, 72, 136))


@last_steps
@cases("layouts", {"transposed": (COLUMNS, ROWS, COLUMNS), "misaligned": (MISALIGNED,) * 3})
def test_any_layout(target, step, layouts):
    check(target, step, (24, 40, 72), layouts)


@last_steps
def test_what_is_scaled_by_zero_is_not_read(target, step):
    old = integers((9, 16), step.family.dtype)
    c, nans = target.updated(old), np.full((16, 16), np.nan, step.family.dtype)
    step(target.input(nans[:9]), target.input(nans), c, alpha=0, beta=2)
    target.check(c, 2 * old.astype(float))
    step(target.input(nans[:9, :0]), target.input(nans[:0]), c)
    target.check(c, np.zeros((9, 16)))


@last_steps
def test_c_may_overlap_an_operand(target, step):
    values = integers((136, 136), step.family.dtype)
    x = target.updated(values)
    step(x, x, x, beta=1)
    target.check(x, product(values, values) + values)


@on("simulator", "torch_gpu")
def test_fp32_is_not_rounded_to_tf32(target):
    values = np.arange(2116, dtype=F32).reshape(46, 46) + 4096
    c = target.output((46, 46), F32)
    FAMILIES["fma"].steps[-1](target.input(np.eye(46, dtype=F32)), target.input(values), c)
    target.check(c, values.astype(float))


def test_cpu_arrays_are_simulated_unasked():
    a, c = np.ones((3, 5), F32), np.zeros((3, 3), F32)
    assert (STEPS["fma.naive"](a, a.T, c) == 5).all()
    with pytest.raises(ValueError, match="whole warps"):  # which NumPy would have ignored
        STEPS["fma.naive"](a, a.T, c, params=STEPS["fma.naive"].params(block_m=3, block_n=3))


def test_mistakes_are_refused_before_c_is_written():
    x, c, step = np.ones((8, 8), F32), np.full((8, 8), 7, F32), STEPS["fma.warp_tiles"]
    for error, reason, call in [
        (TypeError, "in float32, not float16", lambda: step(x.astype(F16), x.astype(F16), c)),
        (ValueError, "two axes", lambda: step(x[None], x, c)),
        (TypeError, "takes b as `gs.quantize", lambda: STEPS["weights.codebook"](*[x.astype(F16)] * 3)),
        (TypeError, "real numbers", lambda: step(x, x, c, alpha=x)),
        (TypeError, "this step's", lambda: step(x, x, c, params=STEPS["fma.naive"].params())),
        (ValueError, "params: ", lambda: step(x, x, c, params=step.params(thread_m=6))),
        (ValueError, "from 1 to", lambda: step.params(block_k=0)),
        (NotImplementedError, "sm_80 or later", lambda: STEPS["ampere.mma"].program(MODELS["gfx942"])),
    ]:
        with pytest.raises(error, match=reason):
            call()
    assert (c == 7).all()


def traffic(name):
    a, b = operands(128, 128, 32, F32)
    with gs.simulate() as sim:
        STEPS[name](a, b, np.empty((128, 128), F32))
    return sim.launches[0]


def test_each_idea_does_what_its_file_says():
    assert traffic("fma.coalesced").global_sectors < traffic("fma.naive").global_sectors / 5
    assert traffic("fma.shuffled_stores").global_sectors < traffic("fma.register_tiles").global_sectors / 3
    assert traffic("fma.vector_stores").bank_conflicts > 0
    for name in ("padding", "swizzling", "autotuned", "warp_tiles", "double_buffering"):
        assert traffic(f"fma.{name}").bank_conflicts == 0


@every_step
def test_a_file_opens_with_its_bottleneck_change_and_price(step):
    assert all(f"\n{heading}: " in step.module.__doc__ for heading in ("Bottleneck", "Change", "Price"))


@exhaustive
@every_step
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("ragged", [False, True])
def test_the_defaults_compile_with_no_spill(step, architecture, ragged):
    pytest.importorskip("cuda.bindings.nvrtc")
    from gemmsmith.backends.cuda.compiler import compile_source

    if not step.family.runs_on(MODELS[architecture]):
        pytest.skip(f"it needs {step.family.needs}")
    program = step.program(MODELS[architecture], reads_c=ragged, ragged=ragged)
    log = compile_source(gs.lang.to_cuda(program), architecture).log
    assert " 0 bytes spill stores" in log
    assert "Performance Loss" not in log


@exhaustive
def test_the_counters_tell_each_step_from_its_parent():
    entries = {step: Entry(step, H200, {}) for step in STEPS.values()}
    for entry in entries.values():
        simulate(entry)
    for step, entry in entries.items():
        assert step.parent is None or counter_cells(entry.result) != counter_cells(
            entries[step.parent].result
        ), step


@pytest.mark.parametrize(("name", "array"), [("block_sparse", "values"), ("codebook", "codes")])
def test_weights_start_at_a_sector_so_that_their_counters_repeat(name, array):
    entry = Entry(STEPS[f"weights.{name}"], H200, {})
    kept = [entry.given(np.ones((32, 32 + i), np.float16))[0].T for i in range(4)]
    assert [getattr(x, array).ctypes.data % 32 for x in kept] == [0] * 4
