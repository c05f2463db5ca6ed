"""`gemmsmith ladder` with no GPU."""

import json
from pathlib import Path

import pytest

from gemmsmith import backends
from gemmsmith.backends import Resources
from gemmsmith.bench.ladder.footprint import footprint_of
from gemmsmith.ladder import STEPS, Step


@pytest.fixture
def no_compiler(monkeypatch):
    def resources_of(program, architecture):
        raise RuntimeError("NVRTC is missing")

    monkeypatch.setattr(backends, "resources_of", resources_of)


def test_a_step_shows_its_opening_traffic_and_occupancy(command):
    outcome = command("ladder", "naive")
    assert outcome.status == 0
    for text in ("fma.naive: One thread", "Bottleneck:", "Price:", "passed", "Sectors", "Registers"):
        assert text in outcome.out


def test_the_counters_show_why_a_step_helps(command, no_compiler):
    def traffic(name):
        (step,) = command("ladder", name, "--json").json
        assert (step["family"], step["name"], step["correct"]) == ("fma", name, True)
        assert "ratio" not in step
        return step["traffic"]

    naive, coalesced, tiled = map(traffic, ("naive", "coalesced", "shared_tiles"))
    assert naive["sectors_per_request"] == pytest.approx((32 + 1) / 2, rel=0.01)
    assert coalesced["sectors_per_request"] == pytest.approx((1 + 4) / 2, rel=0.01)
    assert tiled["sector_use"] == 1
    assert tiled["bytes_per_flop"] == 4 * (2 * 32 * 256 + 32 * 32) / (2 * 32 * 32 * 256)


def test_the_copy_engine_counts_and_fp16_sums_are_reported_apart(command, no_compiler):
    (step,) = command("ladder", "async_store", "--fp16-sums", "--json").json
    assert step["traffic"]["sectors_per_request"] is None
    m, n = step["params"]["block_m"], step["params"]["block_n"]
    assert step["traffic"]["bytes_per_flop"] == 2 * ((m + n) * 256 + m * n) / (2 * m * n * 256)
    assert (step["params"]["sum_bits"], step["fp16_sums"]["params"]["sum_bits"]) == (32, 16)
    assert step["relative_error"] < step["fp16_sums"]["relative_error"] < 0.01


def test_with_no_compiler_the_reason_replaces_the_registers(command, no_compiler):
    outcome = command("ladder", "naive", "--simulate", "gfx942", "--params", "block_m=8", "-o", "r.json")
    assert "left out: NVRTC is missing" in outcome.err
    assert "block_m=8" in outcome.out
    assert "simulated on gfx942" in outcome.out
    assert "Registers" not in outcome.out
    assert command("ladder", "--from", "r.json").out in outcome.out
    assert "need times" in command("ladder", "--from", "r.json", "--plot", "p.png").error
    assert "no results for hopper" in command("ladder", "hopper", "--from", "r.json").error


@pytest.mark.parametrize("lost", [{"alpha": 1}, {"beta": 0}])
def test_a_step_that_ignores_alpha_or_beta_is_wrong(command, monkeypatch, no_compiler, lost):
    call = Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *arguments, **given: call(*arguments, **given | lost))
    outcome = command("ladder", "naive", "--json")
    assert outcome.status == 1
    assert [(step["correct"], step["traffic"]) for step in json.loads(outcome.out)] == [(False, None)]


@pytest.mark.parametrize(
    ("architecture", "resources", "warps_in_block", "blocks"),
    [
        ("sm_90", (32, 0, 0), 32, 2),  # warps
        ("sm_90", (33, 0, 0), 32, 1),  # registers, in steps of 8
        ("sm_90", (16, 0, 0), 1, 32),  # blocks
        ("sm_90", (32, 0, 57 * 1024), 4, 3),  # shared memory, with the driver's share
        ("gfx942", (128, 0, 8192), 4, 4),
        ("sm_999", (32, 0, 0), 4, None),
    ],
)
def test_occupancy_follows_the_tightest_limit(architecture, resources, warps_in_block, blocks):
    assert footprint_of(Resources(*resources), warps_in_block, architecture).blocks == blocks


def test_diff_and_source(command):
    diff = command("ladder", "coalesced", "--diff").out
    assert diff.startswith("--- fma/naive.py\n+++ fma/coalesced.py\n")
    assert "\n-    row, col = " in diff
    assert command("ladder", "ampere", "--diff").out.count("\n+++ ampere/") == 6
    for architecture, options in (("sm_90", []), ("gfx942", ["--arch", "gfx942"])):
        program = STEPS["fma.naive"].program(backends.device.MODELS[architecture])
        source = backends.source_of(program, architecture)
        assert command("ladder", "naive", "--source", *options).out == source + "\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nave", "no step 'nave'"),
        ("pipeline", "ampere.pipeline or hopper.pipeline"),
        ("hopper --simulate gfx942", "the hopper steps need an NVIDIA GPU of sm_90"),
        ("--simulate sm_1", "Choose from sm_90"),
        ("fma --params block_k=8", "with a name from block_m, block_n"),
        ("naive --params block_m=64", "fma.naive: params: a block needs"),
        ("naive --params block_m=wide", "block_m must be from 1"),
        ("naive --fp16-sums", "none of these has it"),
        ("multicast --fp16-sums --params sum_bits=16", "sets sum_bits itself"),
        ("--sizes 0", "--sizes has '0'"),
        ("--plot p.png -o r.json", "need times"),
        ("--plot p.png -o p.png", "a file of their own"),
        ("--docs missing.md", "missing.md"),
        ("-o missing/r.json", "Can't write"),
        ("fma --source", "prints one step"),
        ("naive --arch gfx942", "goes with --source"),
        ("naive --diff --json", "--diff doesn't go with --json"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(command, arguments, cause):
    assert cause in command("ladder", *arguments.split()).error
    assert not list(Path().iterdir())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("architecture", "families"), [("sm_90", ("fma", "ampere", "hopper", "weights")), ("gfx942", ("fma",))]
)
def test_every_step_that_a_gpu_can_run_is_checked(command, architecture, families):
    steps = command("ladder", "--simulate", architecture, "--json").json
    right = [f"{step['family']}.{step['name']}" for step in steps if step["correct"]]
    assert right == [name for name, step in STEPS.items() if step.family.name in families]
