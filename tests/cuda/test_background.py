"""A new M doesn't wait for a compile, and a warm cache is found without a trace."""

import os
import shutil
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import pytest
from support import problems
from support.fake_cuda import fake_cuda
from support.processes import run_python

import gemmsmith as gs
from gemmsmith import lang
from gemmsmith.backends import cuda, workers
from gemmsmith.backends.device import H200
from gemmsmith.core.problem import Matrix, Problem, Result
from gemmsmith.expression import IDENTITY
from gemmsmith.kernels.copies import block_rounding
from gemmsmith.lang import BF16, deferred
from gemmsmith.planner import products
from gemmsmith.planner.choice import NO_PINS
from gemmsmith.planner.schedule import Plan, best_plan
from gemmsmith.runtime import rounding

pytest.importorskip("cuda.bindings.nvrtc")

from gemmsmith.backends.cuda import background, binaries, compiler

STAND_IN, BEST = "persistent_bfloat16_kk_128x128", "persistent_bfloat16_kk_128x256"
TESTS = str(Path(__file__).parents[1])


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """Replace NVRTC and the workers. A job that is given while `held` is true waits in the list."""

    class Jobs(list):
        held, compiled = False, 0

        def submit(self, job):
            self.append((job, future := Future()))
            if not self.held:
                self.finish()
            return future

        def finish(self):
            while self:
                job, future = self.pop()
                future.set_result(job())

        def compile_source(self, source, architecture):
            self.compiled += 1
            return compiler.Compiled(source.encode(), "")

    found = Jobs()
    monkeypatch.setenv("GEMMSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GEMMSMITH_COMPILE_WORKERS", "1")
    monkeypatch.setattr(workers, "submit", found.submit)
    monkeypatch.setattr(compiler, "compile_source", found.compile_source)
    products._interned.cache_clear()
    return found


@pytest.fixture
def fake(jobs):
    """The driver, after a product's first call."""
    with fake_cuda(compiles=True) as driver:
        bound(128)
        jobs.held, jobs.compiled = True, 0
        yield driver


def bound(m, pins=NO_PINS, waits=False):
    gpu = cuda.gpu(0)
    plan = best_plan(problems.dense(m, 4096, 4096), gpu.device, pins)
    return gpu.bind(plan.launches, None, None if waits else plan)


def kernel_run_by(start, fake, stream=0):
    start([2**40] * 16, stream)
    return fake.launches[-1].program.name


def test_a_stand_in_runs_until_the_kernel_is_compiled(fake, jobs):
    start = bound(4096)
    assert kernel_run_by(start, fake) == kernel_run_by(start, fake) == STAND_IN
    assert jobs.compiled == 0
    jobs.finish()
    assert kernel_run_by(start, fake) == kernel_run_by(bound(4090), fake) == BEST
    assert jobs.compiled == 1


def test_no_new_m_compiles_or_traces_in_the_caller(fake, jobs, monkeypatch):
    monkeypatch.setattr(deferred, "trace", None)
    for m in range(1, 5000, 29):
        kernel_run_by(bound(m), fake)
    assert jobs.compiled == 0
    assert 10 < len(jobs) < 60


def test_a_first_call_leaves_a_kernel_with_many_widths_to_a_worker(jobs):
    jobs.held = True
    with fake_cuda(compiles=True) as driver:
        start = bound(4096)
        assert kernel_run_by(start, driver) == STAND_IN
        jobs.finish()
        assert kernel_run_by(start, driver) == BEST


def test_a_first_call_starts_no_worker_and_prepares_other_rows_even_after_a_pinned_one(jobs):
    jobs.held = True
    with fake_cuda(compiles=True) as driver:
        bound(4096, gs.Params(block_m=128, block_n=256))
        bound(4096)
        assert not jobs
        compiled = jobs.compiled
        for m in (1, 7, 100, 777):
            kernel_run_by(bound(m), driver)
    assert jobs.compiled == compiled > 2


@pytest.mark.parametrize("batches", [1, 4])
def test_a_product_whose_kernel_is_ready_prepares_other_rows_only_if_it_may_be_a_layer(batches):
    shapes = (64, 80), (80, 72), (64, 72)
    a, b, out = (Matrix(i, BF16, (batches, m, n), (m * n, n, 1)) for i, (m, n) in enumerate(shapes))
    assert bool(best_plan(Problem(a, (b,), Result(out, IDENTITY), 8), H200, NO_PINS).layer) == (batches == 1)


def test_a_plan_that_is_only_looked_at_leaves_the_first_call_to_prepare(fake, jobs, monkeypatch):
    monkeypatch.setattr(background, "_prepared", set())
    monkeypatch.setattr(Plan, "programs_for_other_rows", lambda self: prepared.append(self) or [])
    products._interned.cache_clear()
    prepared = []
    best_plan(problems.dense(128, 4096, 4096), cuda.gpu(0).device, NO_PINS)
    bound(128), bound(120)
    assert len(prepared) == 1


def test_a_graph_never_captures_a_stand_in(fake, jobs):
    start, stream = bound(4096), fake.new_stream(fake.primary())
    assert kernel_run_by(start, fake, stream) == STAND_IN
    fake.capturing.add(stream)
    assert kernel_run_by(start, fake, stream) == BEST


def test_pinned_params_and_a_bind_with_no_stand_ins_wait(fake, jobs):
    assert kernel_run_by(bound(4096, waits=True), fake) == BEST
    assert kernel_run_by(bound(4096, gs.Params(block_m=128, block_n=224)), fake).endswith("128x224")
    assert not jobs


def test_with_no_workers_every_call_waits(fake, jobs, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_COMPILE_WORKERS", "0")
    assert kernel_run_by(bound(4096), fake) == BEST
    monkeypatch.setenv("GEMMSMITH_COMPILE_WORKERS", "-1")
    with pytest.raises(ValueError, match="GEMMSMITH_COMPILE_WORKERS must be a whole number"):
        bound(4096)


def test_what_a_worker_fails_to_compile_is_compiled_by_the_caller(fake, jobs):
    start = bound(4096)
    jobs.pop()[1].set_exception(RuntimeError("killed"))
    assert kernel_run_by(start, fake) == BEST


def test_a_kernel_that_does_not_compile_leaves_its_stand_in_with_one_warning(fake, jobs, monkeypatch):
    def refuse(source, architecture):
        raise RuntimeError("NVRTC couldn't compile a kernel")

    start, stream = bound(4096), fake.new_stream(fake.primary())
    jobs.pop()[1].set_exception(RuntimeError("no"))
    monkeypatch.setattr(compiler, "compile_source", refuse)
    with pytest.warns(RuntimeWarning, match="NVRTC couldn't compile") as caught:
        assert kernel_run_by(start, fake) == kernel_run_by(start, fake) == STAND_IN
    assert len(caught) == 1
    fake.capturing.add(stream)
    with pytest.raises(RuntimeError, match="NVRTC couldn't compile"):
        kernel_run_by(start, fake, stream)


def test_the_key_has_the_compilers_version(jobs, monkeypatch):
    program = best_plan(problems.dense(8, 64, 64), H200, NO_PINS).launches[0].program
    binary = binaries.binary_of(program, "sm_90")
    assert binaries.cached(program, "sm_90") == binary
    monkeypatch.setattr(compiler, "toolchain_key", compiler.toolchain_key.__wrapped__)
    monkeypatch.setattr(compiler, "_nvrtc_version", lambda: (99, 0))
    binaries.binary_of(program, "sm_90")
    assert jobs.compiled == 2


def users_function(*_):
    lang.sync_block()


@pytest.mark.parametrize("function", [users_function, lambda *_: None])
def test_a_kernel_that_holds_a_users_function_is_keyed_by_its_source(function):
    assert not isinstance(rounding.program(function, lang.F32), deferred.DeferredProgram)
    assert isinstance(rounding.program(block_rounding.ranges, lang.F32), deferred.DeferredProgram)


def test_a_worker_answers_survives_an_error_and_is_replaced_after_a_crash():
    worker = workers.submit(os.getpid).result(60)
    assert worker != os.getpid()
    assert os.getpriority(os.PRIO_PROCESS, worker) >= 10
    with pytest.raises(RuntimeError, match="ValueError: invalid literal"):
        workers.submit(partial(int, "x")).result(60)
    with pytest.raises(RuntimeError, match="has ended"):
        workers.submit(partial(os._exit, 1)).result(60)
    assert workers.submit(os.getpid).result(60) != worker


def test_a_forked_child_starts_workers_of_its_own():
    script = """
        import os
        from gemmsmith.backends import workers

        assert workers.submit(os.getppid).result(40) == os.getpid()
        if not (child := os.fork()):
            os._exit(workers.submit(os.getppid).result(40) != os.getpid())
        print(os.waitpid(child, 0)[1], workers.submit(os.getppid).result(40) == os.getpid())
    """
    assert run_python(script) == "0 True"


def test_exit_waits_for_no_job_and_prints_nothing_and_the_jobs_still_finish(tmp_path):
    gate, done = tmp_path / "gate", tmp_path / "done"
    os.mkfifo(gate)
    script = f"""
        import functools, os, sys
        from pathlib import Path
        from gemmsmith.backends import workers

        os.dup2(1, 2)
        workers.submit(Path({str(gate)!r}).read_text)
        workers.submit(Path({str(done)!r}).touch)
    """
    assert run_python(script, PYTHONDEVMODE="1", GEMMSMITH_COMPILE_WORKERS="1") == ""
    assert not done.exists()
    gate.write_text("go on")
    deadline = time.monotonic() + 40
    while not done.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert done.exists()


CALLS = f"""
    import sys, time
    sys.path.append({TESTS!r})
    from support import problems
    from support.fake_cuda import fake_cuda
    from gemmsmith.backends import cuda
    from gemmsmith.planner.choice import NO_PINS
    from gemmsmith.planner.schedule import Plan, best_plan

    with fake_cuda(compiles=True) as fake:
        for m in (8, 4096):
            plan = best_plan(problems.dense(m, 14336, 4096), cuda.gpu(0).device, NO_PINS)
            start = cuda.gpu(0).bind(plan.launches, None, plan)
            start([2**40] * 16, 0)
        first = fake.launches[-1].program.name
        while fake.launches[-1].program.name.endswith("128x128"):
            time.sleep(0.02)
            start([2**40] * 16, 0)
        print(first[-7:], fake.launches[-1].program.name[-7:])
"""
NO_TRACES = """
    from gemmsmith.backends import workers
    from gemmsmith.lang import deferred
    deferred.trace = workers.submit = None
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_writable", [True, False])
def test_with_real_workers_and_then_in_a_second_process(tmp_path, is_writable):
    cache = tmp_path / "cache"
    if not is_writable:
        cache.write_text("a file")
    environment = {"GEMMSMITH_CACHE": str(cache), "GEMMSMITH_COMPILE_WORKERS": "2"}
    best = best_plan(problems.dense(4096, 14336, 4096), H200, NO_PINS).launches[0].program.name[-7:]
    assert run_python(CALLS, **environment) == f"128x128 {best}"
    if is_writable:
        assert run_python(NO_TRACES, CALLS, **environment) == f"{best} {best}"


@pytest.mark.exhaustive
def test_an_edit_of_the_package_is_never_served_the_old_kernel(tmp_path):
    package = shutil.copytree(Path(gs.__file__).parent, tmp_path / "gemmsmith")
    script = f"""
        import pathlib, sys
        sys.path.insert(0, {str(tmp_path)!r})
        from gemmsmith.backends import machine_code
        from gemmsmith.backends.cuda import compiler
        from gemmsmith.kernels.copies import table_sort
        from gemmsmith.lang import F32

        compiler.compile_source = lambda source, _: compiler.Compiled(source.encode(), "")
        path = pathlib.Path(table_sort.__file__)
        assert path.is_relative_to({str(package)!r})
        if EDITS:
            path.write_text(path.read_text().replace('"copy"', '"edited"'))
        print(b"edited" in machine_code(table_sort._program(F32), "sm_90"))
    """
    cache = str(tmp_path / "cache")
    answers = [run_python(f"EDITS = {x}", script, GEMMSMITH_CACHE=cache) for x in (False, True, False)]
    assert answers == ["False", "False", "True"]  # the second process had imported the old code


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_on_a_gpu_new_rows_compile_nothing_in_the_caller_and_keep_their_bits(tmp_path):
    pytest.importorskip("torch")
    script = """
        from concurrent import futures
        import torch
        import gemmsmith as gs
        from gemmsmith.backends.cuda import binaries, compiler

        torch.manual_seed(0)
        x, weight = (torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16) for rows in (3000, 1024))
        gs.linear(x[:128], weight)
        compile_source, compiler.compile_source = compiler.compile_source, None
        sizes = 1, 7, 50, 200, 777, 2048
        early = [gs.linear(x[:m], weight) for m in sizes]
        compiler.compile_source = compile_source
        gs.linear(x, weight)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = gs.linear(x, weight)
        graph.replay()
        assert not futures.wait(binaries._requests.values(), 30).not_done
        assert all(torch.equal(y, gs.linear(x[:m], weight)) for m, y in zip(sizes, early))
        assert torch.equal(captured, gs.linear(x, weight))
        torch.testing.assert_close(captured.float(), x.float() @ weight.float().T, rtol=0.01, atol=0.05)
        print(len(binaries._requests) > 5)
    """
    assert run_python(script, GEMMSMITH_CACHE=str(tmp_path), GEMMSMITH_COMPILE_WORKERS="4") == "True"


@pytest.mark.gpu
def test_on_a_gpu_a_kernel_is_loaded_while_another_thread_captures():
    pytest.importorskip("torch")
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        import gemmsmith as gs

        x, out = torch.ones(2, 256, 256, device="cuda", dtype=torch.bfloat16)
        stream, total = torch.cuda.Stream(), torch.zeros(1, device="cuda")
        gs.matmul(x, x)

        def multiply():
            with torch.cuda.stream(stream):
                gs.matmul(x, x, out=out, params=gs.Params(block_m=64, block_n=48))

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), ThreadPoolExecutor(1) as pool:
            total += 1
            pool.submit(multiply).result()
        graph.replay()
        torch.cuda.synchronize()
        print(total.item(), out.unique().item())
    """
    assert run_python(script) == "1.0 256.0"
