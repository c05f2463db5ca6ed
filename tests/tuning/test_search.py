"""Whole searches, through the simulator with a made-up clock."""

import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest
from support.numbers import BF16, F16, F32
from support.processes import run_python
from support.rigs import simulate
from support.targets import cases

import gemmsmith as gs
from gemmsmith import backends, tuning
from gemmsmith.backends.device import H200
from gemmsmith.core.call import Call
from gemmsmith.ladder import STEPS
from gemmsmith.lowering.batch_axes import problem_of
from gemmsmith.planner import winners
from gemmsmith.planner.menu import MENU
from gemmsmith.runtime.dispatch import with_views
from gemmsmith.tuning import samples
from gemmsmith.tuning.spaces import LibrarySpace

SHAPE = 64, 48, 64
NAIVE = STEPS["fma.naive"]
DEFAULT_THREADS = NAIVE.params().threads


def tune_naive(**keywords):
    return gs.tune((40, 24, 4), step="fma.naive", **keywords)


def favour_few_threads(card):
    card.microseconds = lambda launch: 3000.0 + launch.program.threads


def statuses(result):
    return {(x.params.block_m, x.params.block_n): x.status for x in result.trials if x.status != "timed"}


def problem(a, b, out=None):
    return problem_of(with_views(Call(a, (b,), outs=() if out is None else (out,))))


@pytest.mark.exhaustive
def test_later_calls_use_the_librarys_winner(card):
    a, b, c = np.ones((64, 64), BF16), np.ones((64, 48), BF16), np.ones((64, 48), BF16)
    card.microseconds = lambda launch: 3000.0 + launch.program.shared_bytes
    with simulate() as sim:
        planned, run = gs.explain(a, b).params, gs.plan(a, b)
        gs.matmul(a, b)
        result = gs.tune(a, b, out=c, budget=3)
        assert (result.default_params, result.measured) == (planned, True)
        assert result.params != planned
        assert result.us == min(x.us for x in result.trials) < result.default_us
        assert (c == 1).all()
        assert (gs.gemm(a, b, c, beta=1, out=c) == 65).all()
        assert (gs.gemm(a, b, c, beta=1, out=c) == 129).all()
        assert (gs.matmul(a, b) == 64).all()
        assert (run(a, b) == 64).all()
        assert (gs.linear(a, b.T, c[0]) == 193).all()
        before, *after = (x.shared_bytes for x in sim.launches)
        assert max(after) < before
        explained = gs.explain(a, b)
        assert explained.params == result.params
        assert "The tuner chose" in explained.reason
        assert gs.explain(a, b, params=planned).params == planned
        assert "tuner" not in gs.explain(a, b, out_dtype=F32).reason
        assert "tuner" not in gs.explain(a.T, b).reason
        assert "tuner" not in gs.explain(a, b, device=card.device).reason  # a real card of that name
        assert tuning.forget() == 1
        gs.matmul(a, b)
        assert sim.launches[-1].shared_bytes == before


def test_a_pinned_search_serves_only_calls_with_those_pins(card):
    pins = gs.Params(kernel="split_k", block_n=16, stages=3)
    result = gs.tune(SHAPE, params=pins, budget=3)
    assert all(x.params.pinned().items() >= pins.pinned().items() for x in result.trials)
    a, b = np.ones((64, 64), BF16), np.ones((64, 48), BF16)
    with simulate():
        assert "tuner" in gs.explain(a, b, params=pins).reason
        assert "tuner" not in gs.explain(a, b).reason


def test_a_step_tries_its_valid_params_and_then_uses_the_winner(card):
    favour_few_threads(card)
    seen = []
    result = tune_naive(progress=seen.append)
    assert {x.params for x in result.trials} == set(NAIVE.valid_params(card.device))
    assert (result.params.threads, result.us) == (64, 3064)
    assert (result.default_params, result.default_us) == (NAIVE.params(), 3000 + DEFAULT_THREADS)
    assert [stage for stage, done, total in seen if done == total] == ["compiling", "timing", "racing"]
    assert threading.current_thread() not in card.compilers
    a, b, c = np.ones((40, 4), F32), np.ones((4, 24), F32), np.ones((40, 24), F32)
    with simulate() as sim:
        assert (NAIVE(a, b, c, beta=1) == 5).all()
        NAIVE(a, b, c, params=NAIVE.params())
    assert [x.threads for x in sim.launches] == [64, DEFAULT_THREADS]


def test_timing_rotates_normal_inputs_past_twice_the_l2(card):
    card.device = replace(card.device, l2_bytes=20_000)
    tune_naive(budget=1)
    inputs = {address for _, values in card.graphs[-1] for address in values[:2]}
    buffers = [x for start, x in card.memory.items() if any(0 <= y - start < x.size for y in inputs)]
    assert sum(x.size for x in buffers) > 40_000
    assert all(0.8 < x.view(F32).std() < 1.2 and len(np.unique(x.view(F32))) > 100 for x in buffers)


@cases("times", {"a_small_gain": [2995.0], "a_noisy_gain": [2950.0, 2700.0, 3200.0, 2800.0, 3100.0]})
def test_the_default_stays_unless_clearly_beaten(card, times):
    clock = itertools.cycle(times)
    card.microseconds = lambda x: 3000.0 if x.program.threads == DEFAULT_THREADS else next(clock)
    result = tune_naive(budget=2)
    assert result.trials[0].us < result.default_us
    assert result.params == result.default_params


FAULTS = {
    "writes_nothing": lambda launch: None,
    "skips_a_tile": lambda launch: replace(launch, blocks=launch.blocks - 1),
    "gives_zeros": lambda launch: replace(launch, arguments={**launch.arguments, "alpha": 0.0}),
    "drops_a_step_of_k": lambda launch: replace(launch, arguments={**launch.arguments, "k": 3}),
}


@cases("fault", FAULTS)
def test_a_wrong_candidate_is_reported_and_never_wins(card, fault):
    favour_few_threads(card)
    card.alter = lambda launch: fault(launch) if launch.program.threads == 64 else launch
    with pytest.warns(RuntimeWarning, match="block_m=8, block_n=8.*WRONG"):
        result = tune_naive(params={"block_m": 8})
    assert statuses(result) == {(8, 8): "wrong"}
    assert result.params.threads == 128
    assert all(graph[0][0].program.threads != 64 for graph in card.graphs)


def test_a_saved_trial_is_checked_again_before_it_can_win(card):
    favour_few_threads(card)
    tune_naive(params={"block_m": 8})
    next(winners.folder().glob("*.json")).unlink()
    card.alter = lambda launch: None if launch.program.threads == 64 else launch
    with pytest.warns(RuntimeWarning, match="WRONG"):
        assert tune_naive(params={"block_m": 8}).params.threads == 128


def test_with_no_right_candidate_nothing_is_saved(card):
    card.alter = lambda launch: None
    with pytest.warns(RuntimeWarning, match="WRONG"), pytest.raises(RuntimeError, match="every candidate"):
        tune_naive(budget=2)
    assert tuning.winners() == []


def test_what_fails_to_compile_or_spills_is_dropped_untimed(card):
    def compile(launch):
        if launch.program.threads == 64:
            raise RuntimeError("the compiler refused")

    card.compile, card.spill_bytes = compile, lambda program: 4000
    result = tune_naive(params={"block_m": 8, "blocks_per_multiprocessor": 2})
    assert statuses(result) == {(8, 8): "uncompiled", (8, 16): "spills"}
    assert {x.reason for x in result.trials} == {"", "the compiler refused", "each thread spills 4,000 bytes"}
    assert {x.program.threads for x in card.checked} == {result.default_params.threads}


def test_an_interrupted_search_resumes_and_a_finished_one_measures_nothing(card):
    def interrupt(progress):
        if progress[:2] == ("timing", 6):
            raise KeyboardInterrupt

    favour_few_threads(card)
    with pytest.raises(KeyboardInterrupt):
        tune_naive(progress=interrupt)
    assert tuning.winners() == []
    (journal,) = winners.folder().iterdir()
    journal.write_bytes(journal.read_bytes()[:-20])  # as if killed while it wrote the sixth
    seen = []
    result = tune_naive(progress=seen.append)
    assert {x.total for x in seen if x.stage == "timing"} == {len(result.trials) - 5}
    card.graphs.clear()
    assert tune_naive() == replace(result, measured=False)
    assert card.graphs == []
    card.microseconds = lambda launch: 3000.0
    assert tune_naive(again=True, budget=2).params == result.default_params


def test_a_larger_budget_adds_to_the_trials(card):
    favour_few_threads(card)
    seen = []
    assert len(tune_naive(budget=2).trials) == 2
    assert len(tune_naive(budget=5, progress=seen.append).trials) == 5
    assert {x.total for x in seen if x.stage == "timing"} == {3}


@pytest.mark.exhaustive
def test_the_space_is_wider_than_the_menu_and_starts_with_the_planners_choice():
    a, b = np.empty((272, 128), BF16), np.empty((128, 8192), BF16)
    found = LibrarySpace(problem(a, b), H200, {}, 40).candidates
    assert len(set(found)) == 40
    assert found[0] == gs.explain(a, b, device=H200).params
    assert len({(x.block_m, x.block_n) for x in found} - {(x.block_m, x.block_n) for x in MENU}) >= 3
    assert all(gs.explain(a, b, params=x, device=H200).params == x for x in found[-5:])


@pytest.mark.parametrize("pins", [{"split": 4, "cluster_k": 1}, {"cluster_k": 2}, {"split": 12}])
def test_the_space_keeps_a_pinned_split(pins):
    a, b = np.empty((32, 8192), BF16), np.empty((8192, 32), BF16)
    tile = {"block_m": 64, "cluster_m": 1, "cluster_n": 1}
    found = LibrarySpace(problem(a, b), H200, pins | tile, 12).candidates
    assert len(found) > 2
    for params in found:
        assert pins.items() <= ({"cluster_k": params.split} | params.pinned()).items()


def _zeros(*shape):
    return np.zeros(shape, F16)


LAYOUTS = {
    "odd_and_reversed": (_zeros(9, 14)[::-1, 1:], _zeros(20, 26).T[::2], _zeros(30, 9).T[:, 3:23]),
    "broadcast_batches": (_zeros(2, 1, 5, 8), _zeros(3, 8, 7), None),
    "a_prime_pitch": (_zeros(4, 101), _zeros(101, 103), None),
    "a_long_dot_product": (_zeros(25_000), _zeros(25_000), np.zeros((), F32)),
}


@cases("a, b, out", LAYOUTS)
def test_the_known_product_is_right_for_any_strides(a, b, out):
    p = problem(a, b, out)
    buffers = samples.exact(p)
    left, right, result = (
        np.ndarray(x.shape, x.dtype, buffer, samples.placement(x)[0] * size, [y * size for y in x.strides])
        for x, buffer in zip((p.a, p.b, p.result.out), buffers, strict=True)
        for size in [x.dtype.itemsize]
    )
    assert np.array_equal(result, left.astype(float) @ right.astype(float))
    assert np.isnan(buffers[2]).sum() == buffers[2].size - result.size


def test_arrays_that_need_packing(card):
    a, b, out = LAYOUTS["odd_and_reversed"]
    result = gs.tune(a, b, out=out, budget=2, params={"stages": 2, "cluster_m": 1})
    assert [x.status for x in result.trials] == ["timed"] * 2
    with simulate():
        assert "tuner" in gs.explain(a, b, out=out, params=gs.Params(stages=2, cluster_m=1)).reason


def test_a_list_of_shapes_gives_a_list(card):
    results = gs.tune([(8, 8, 4), (8, 16, 4)], step=NAIVE, budget=1)
    assert [x.kernels for x in results] == ["fma.naive"] * 2
    assert len(tuning.winners()) == 2


MISTAKES = {
    "two_sizes": (((4, 4),), {}, "whole numbers from 1"),
    "a_zero": (([(4, 4, 4), (4, 0, 4)],), {}, "whole numbers from 1"),
    "one_array": ((_zeros(4, 4),), {}, "arrays a and b, or shapes"),
    "empty": ((_zeros(4, 0), _zeros(0, 4)), {}, "nothing to tune"),
    "dtype_with_arrays": ((_zeros(4, 4), _zeros(4, 4)), {"dtype": F16}, "go with a shape"),
    "dtype": ((SHAPE,), {"dtype": "complex64"}, "not of complex64"),
    "step": ((SHAPE,), {"step": "fma.fastest"}, "no step 'fma.fastest'"),
    "steps_dtype": ((SHAPE,), {"step": NAIVE, "dtype": F16}, "in float32"),
    "steps_batch": ((SHAPE,), {"step": NAIVE, "batch": 2}, "no batch"),
    "pins_name": ((SHAPE,), {"params": {"block_k": 8}}, "no 'block_k'"),
    "pins_value": ((SHAPE,), {"params": {"block_m": 100}}, "block_m must be"),
    "steps_pins": ((SHAPE,), {"step": NAIVE, "params": {"block_m": 4096}}, "at most 1,024 threads"),
    "pins_type": ((SHAPE,), {"step": NAIVE, "params": gs.Params()}, "this step's params"),
    "budget": ((SHAPE,), {"budget": 0}, "budget must be"),
}


@cases("arguments, keywords, cause", MISTAKES)
def test_mistakes_are_refused_before_anything_is_written(card, arguments, keywords, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        gs.tune(*arguments, **keywords)
    assert not winners.folder().exists()


def test_it_needs_a_gpu(monkeypatch):
    def gpus():
        raise backends.NoGpuError("No driver.")

    monkeypatch.setattr(backends, "gpus", gpus)
    with pytest.raises(RuntimeError, match=r"simulator has no clock\. No driver"):
        gs.tune(SHAPE)
    with simulate(), pytest.raises(ValueError, match="on the CPU"):
        gs.tune(_zeros(4, 4), _zeros(4, 4))


def test_importing_gemmsmith_leaves_the_tuner_out():
    script = "import sys, gemmsmith as gs; print('gemmsmith.tuning' in sys.modules, gs.tune.__name__)"
    assert run_python(script) == "False tune"
