"""A new M looks its kernel up in a table, which gives the cost model's choice whatever came before."""

import gc
import random
import sys

import pytest
from support import problems

from gemmsmith.backends.device import H200, MODELS
from gemmsmith.planner import products, search, winners
from gemmsmith.planner.choice import NO_PINS
from gemmsmith.planner.costs import hopper
from gemmsmith.planner.joint import JointPlan
from gemmsmith.planner.schedule import best_plan
from gemmsmith.planner.search import Search, prices_of

KINDS = problems.dense, problems.with_residual, problems.gated, problems.four_bits


def some_rows(count, most=2**15):
    draw = random.Random(0)
    return [round(most ** draw.random()) for _ in range(count)]


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (768, 3072), (128, 16384)])
def test_a_tables_choice_is_within_a_hundredth_of_the_best_at_that_very_m(n, k):
    for m in some_rows(40):
        problem = problems.dense(m, n, k)
        chosen, exact = prices_of(problem, H200, NO_PINS).best(m).candidate, Search(problem, H200, NO_PINS)
        assert (
            hopper.microseconds(exact.count(chosen), H200.rates.hopper) <= 1.01 * exact.ranked(m)[0].time_us
        ), m


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("architecture", ["sm_90", "sm_80"])
def test_a_choice_does_not_depend_on_the_calls_before_it(kind, architecture):
    def launches(m):
        plan = best_plan(kind(m, 1024, 2048), MODELS[architecture], NO_PINS)
        return plan.choice.params, plan.launches, plan.scratch_bytes

    rows, alone = some_rows(12, 4096), []
    for m in rows:
        products._interned.cache_clear()
        alone.append(launches(m))
    assert [launches(m) for m in rows] == alone


@pytest.mark.parametrize("kind", KINDS)
def test_after_the_first_call_a_new_m_prices_nothing_and_reads_no_file(kind, monkeypatch):
    best_plan(kind(128, 2048, 1024), H200, NO_PINS, gpu="a GPU").programs_for_other_rows()
    monkeypatch.setattr(Search, "_times", None)
    monkeypatch.setattr(winners, "folder", None)
    for m in some_rows(100, 4096):
        assert best_plan(kind(m, 2048, 1024), H200, NO_PINS, gpu="a GPU").launches


def test_a_new_m_of_several_branches_prices_no_menu(monkeypatch):
    def plan(m):
        return JointPlan([problems.dense(m, n, 2048) for n in (4096, 1024, 1024)], H200, NO_PINS)

    plan(128).programs_for_other_rows()
    sizes, times = [0], Search._times
    monkeypatch.setattr(Search, "_times", lambda self, *x: sizes.append(len(self.menu)) or times(self, *x))
    assert all(plan(m).launches for m in some_rows(40, 4096))
    assert max(sizes) <= 2  # a branch's pins may leave a kernel for each number of blocks on an SM


def test_a_later_process_reads_a_page_from_the_disk_unless_the_rates_have_changed(tmp_path, monkeypatch):
    def choices():
        for cached in (products._interned, search._menu):
            cached.cache_clear()
        priced.clear()
        return [prices_of(problems.dense(m, 1024, 512), H200, NO_PINS).best(m) for m in range(8, 4096, 136)]

    priced, best = [], Search.best
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path))
    monkeypatch.setattr(Search, "best", lambda self, ms, *x: priced.append(len(ms)) or best(self, ms, *x))
    first = choices()
    assert max(priced) > 1
    assert (choices(), priced) == (first, [1])
    with monkeypatch.context() as patch:
        patch.setattr(H200.rates.hopper, "launch", 100.0)
        assert min(x.time_us for x in choices()) > 100
    assert choices() == first


def test_the_gradients_of_a_few_weights_price_no_page(monkeypatch):
    priced, best = [], Search.best
    monkeypatch.setattr(Search, "best", lambda self, ms, *x: priced.append(len(ms)) or best(self, ms, *x))
    monkeypatch.setattr(search, "saved", lambda compute, *_: compute())
    for m in (1024, 2816, 256):
        x = problems.dense(m, 1024, 1896)
        best_plan(x.with_matrices(problems.rows(0, 1896, m).transposed(), x.bs), H200, NO_PINS)
    assert priced == [1, 1, 1]


def test_a_table_is_bounded_over_a_hundred_thousand_rows():
    table = products.Table(lambda ms: ms.tolist())
    for m in range(1, 10**6, 10):
        assert m <= table[m] <= m + max(15, m / 500)
    assert len(table.entries) < 2500


def test_memory_is_bounded_over_many_products():
    def blocks_after(sizes):
        for n in sizes:
            products.product_of(problems.dense(8, n, 64))
        gc.collect()
        return sys.getallocatedblocks()

    full = blocks_after(range(2, 5000))
    assert blocks_after(range(5000, 15000)) - full < 1000


@pytest.mark.exhaustive
def test_memory_is_bounded_over_a_hundred_thousand_plans():
    draw = random.Random(0)

    def blocks_after(count):
        for i in range(count):
            n = 8 * draw.randrange(1, 10**5) if i % 10 == 0 else 4096
            best_plan(problems.dense(draw.randrange(1, 2**14), n, 1024), H200, NO_PINS)
        gc.collect()
        return sys.getallocatedblocks()

    full = blocks_after(50_000)
    assert blocks_after(50_000) - full < 50_000  # a plan has several hundred


def test_an_empty_problem_leaves_nothing_behind_for_other_rows():
    assert not best_plan(problems.dense(0, 72, 136), H200, NO_PINS).launches
    assert best_plan(problems.dense(5, 72, 136), H200, NO_PINS).launches
