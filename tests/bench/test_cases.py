"""Every case of every suite, shrunk and on the CPU: its inputs, our call, its peers and its check."""

import math
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

from gemmsmith.bench import dense  # noqa: E402
from gemmsmith.bench.cases import NAMES, cases_of, libraries, runner, suites_of  # noqa: E402
from gemmsmith.bench.cases.tensors import compare, sample  # noqa: E402
from gemmsmith.bench.corners import MOST_ELEMENTS, Corner, drawn  # noqa: E402
from gemmsmith.bench.dtypes import DTYPES  # noqa: E402
from gemmsmith.bench.shapes import Shape  # noqa: E402
from gemmsmith.timing.timer import Timed  # noqa: E402

SHRUNK = {
    "epilogues.LAYER": (40, 24, 64),
    "epilogues.GATED": [(40, 24, 64), (16, 24, 64)],
    "epilogues.SQUARE": (40, 24, 64),
    "transforms.SQUARE": (40, 24, 64),
    "transforms.DECODE": (16, 24, 64),
    "complex.LARGE": 48,
    "complex.SMALL": 24,
    "semirings.SQUARE": (150, 24, 64),
    "semirings.ODD": (24, 150, 63),
    "diagonal.SIDES": (24, 40),
    "einsum.LARGEST_BYTES": 20_000,
    "quantized.WEIGHT": (24, 256),
    "quantized.ROWS": {8: (1, 20), 4: (16,), 2: (1,)},
    "formats.ROWS": {("int4", 24, 256): (1,), ("nvfp4", 24, 256): (20,)},
    "weights.COUNT": 4,
    "weights.ROWS": (8, 20),
    "weights.BLOCKS": (1, 2),
    "block_scales.WEIGHTS": [(144, 256)],
    "block_scales.ROWS": (16,),
    "block_scales.OTHERS": (),
    "block_scales.LAYERS": [(16, 128, 256)],
    "grouped.LAYERS": {"few": (8, 2, 24, 64), "many": (64, 6, 24, 64)},
    "grouped.TOKENS": {"training": 100, "decoding": 2},
    "moe.LAYERS": {"few": (4, 2, 128, 128, ("bf16", "mxfp4"))},
    "moe.TOKENS": (9,),
    "moe.TRAINED": {"few": (40,)},
    "sparse.SIDES": {"fp32": 128, "bf16": 256},
    "sparse.SERIES": {("fp32", 32): ((30,), (100,)), ("bf16", 32): ((10,), (1,))},
    "residues.REAL": [(40, 24, 64)],
    "residues.COMPLEX": [(40, 24, 64)],
    "reductions.NEAREST": [("bf16", 200, 24, 64), ("fp32", 200, 24, 64)],
    "reductions.SQUARES": [(40, 24, 64)],
    "reductions.GREEDY": (),
    "reductions.GRADIENTS": (40, 24, 64),
    "corners.LISTED": {"dot": (1, 1, 40, 1), "batch": (3, 1, 12, 150)},
    "wide_types.SHAPES": [Shape(name="layer", m=16, n=24, k=64, trans_a=True)],
    "extremes.drawn": lambda seed, count: [Corner("complex128", 1, 5, 16, 3, "TT", shares_b=True)],
    "symmetric.PRODUCTS": [Corner("bf16", 24, 24, 64, layout="TN")],
    "mlp.WIDTHS": (32, 128),
    "training.TOKENS": 40,
    "cross_entropy.SIZES": {"odd": (40, 301, 64)},
    "widths.LAYERS": {"q, k, v": (64, (24, 8, 8), (16,))},
    "mma_sync.SIZES": [(40, 24, 64)],
    "invariant.SHAPES": [Shape(name="layer", m=16, n=24, k=64, trans_b=True)],
}
ON_TENSORS = [x for x in suites_of(NAMES) if x != "libraries"]
FULL_SIZE = cases_of(ON_TENSORS)
NEUTRAL = {"max-plus": -math.inf, "min-plus": math.inf, "max-min": -math.inf, "log-sum-exp": -math.inf}


def shrink(monkeypatch):
    """Without the peers that need a GPU. test_sparse_peers.py has those."""
    monkeypatch.setattr(dense, "DEVICE", "cpu")
    for name, value in SHRUNK.items():
        monkeypatch.setattr(f"gemmsmith.bench.cases.{name}", value)
    return [
        replace(c, peers=c.peers[:1])
        if c.suite in ("sparse", "reductions", "mma_sync", "formats", "block_scales")
        else c
        for c in cases_of(ON_TENSORS)
    ]


with pytest.MonkeyPatch.context() as patch:
    LABELS = [f"{c.suite} {c.name} {c.dtype}" for c in shrink(patch)]


@pytest.fixture
def shrunk(monkeypatch):
    return shrink(monkeypatch)


@pytest.fixture(params=range(len(LABELS)), ids=LABELS)
def case(request, shrunk):
    torch.manual_seed(request.param)
    return shrunk[request.param]


def without_a_step(case, a):
    axis, length = -1, 8
    if case.suite == "einsum":
        left, _, result = case.name.split()[-1].replace("->", ",").split(",")
        axis, length = next(i for i, index in enumerate(left) if index not in result), 1
    elif case.suite == "sparse":  # of a dense operand, most of which may meet no block
        length = a.shape[axis] * 3 // 4
    a = a.clone()
    a.narrow(axis, 0, length).fill_(NEUTRAL.get(case.name.split()[0].rstrip(","), 0))
    return a


def test_the_check_passes_our_result_and_no_spoiled_one(case):
    inputs = case.make()
    result = case.ours(*inputs)
    assert case.check(result, *inputs).fault(case.most_relative_error) is None
    zeros = tuple(map(torch.zeros_like, result)) if isinstance(result, tuple) else torch.zeros_like(result)
    assert case.check(zeros, *inputs).wrong
    assert case.check(case.ours(without_a_step(case, inputs[0]), *inputs[1:]), *inputs).wrong


def test_peers_run_and_compute_what_they_claim(case):
    inputs = case.make()
    assert case.peers or case.suite == "semirings"
    for peer in case.peers:
        with torch.compiler.set_stance("force_eager") if peer.slow else torch.no_grad():
            result = peer.call(*peer.prepare(*inputs))
        assert all(x.isfinite().all() for x in (result if isinstance(result, tuple) else [result]))
        if peer.same_result:
            assert case.check(result, *inputs).relative_error < 0.01


@pytest.mark.exhaustive
def test_every_case_goes_through_a_race(shrunk, monkeypatch):
    def race(contenders, mode, device, clocks):
        return {name: Timed(10.0, len(calls) - 1, calls[-1]()) for name, calls in contenders.items()}

    def peak_bytes(call):
        results = call()
        return sum(x.nbytes for x in (results if isinstance(results, tuple) else [results]))

    monkeypatch.setattr(runner, "race", race)
    monkeypatch.setattr(runner, "peak_bytes", peak_bytes)
    quick = [replace(case, peers=[peer for peer in case.peers if not peer.slow]) for case in shrunk]
    rows = list(runner.measure_cases(quick, ["burst"], l2_bytes=1000))
    assert [row.problem for row in rows] == [None] * len(shrunk)
    ratios = {row.name: [row.ratio(peer) for peer in row.peers] for row in rows}
    assert (ratios["gs.SplitComplex"], ratios["gs.Dual"], ratios["SwiGLU"]) == ([4], [3], [1])
    peaks = [(row.suite, [x.peak_bytes for x in (row, *row.peers)]) for row in rows if row.peak_bytes]
    assert sorted(peaks) == [  # ours, and then each quick peer's
        ("cross_entropy", [4 + 2 * (40 + 301) * 64] * 2),  # the loss and both gradients
        *[("reductions", [8 * 200])] * 2,  # an index for each point
        ("reductions", [2 * (40 + 24) * 64] * 2),
        ("residues", [8 * 40 * 24] * 3),
        ("residues", [16 * 40 * 24] * 3),
        ("training", [2 * (2 * 40 + 3 * 128) * 32] * 2),
    ]
    assert not [peer.refusal for row in rows for peer in row.peers if peer.refusal]


def test_a_product_through_jax_is_checked_and_timed_by_the_wall_clock(monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(dense, "DEVICE", "cpu")
    monkeypatch.setattr(libraries, "drawn", lambda seed, count: [Corner("fp64", 3, 5, 16, 2, "TN")])
    monkeypatch.setattr(libraries, "find_spec", lambda name: name == "jax")
    had_64_bits = jax.config.jax_enable_x64
    try:
        (row,) = runner.measure_cases(libraries.cases(0), ["burst"], 1)
    finally:
        jax.config.update("jax_enable_x64", had_64_bits)
    assert row.problem is None
    assert max(row.relative_error, row.peers[0].relative_error) < 1e-15
    assert row.ratio(row.peers[0]) > 0


def test_a_seed_draws_the_same_extremes_from_one_element_to_the_most():
    corners = drawn(0, 1000)
    assert corners[:60] == drawn(0, 60) != drawn(1, 60)
    largest = [max(x.elements) for x in corners]
    assert min(largest) < 10
    assert MOST_ELEMENTS / 2 < max(largest) <= MOST_ELEMENTS
    assert len({(x.dtype, x.layout, x.batch > 1) for x in corners}) == 6 * 4 * 2


def test_no_two_cases_share_a_row():
    assert len({(c.suite, c.name, c.size, c.dtype) for c in FULL_SIZE}) == len(FULL_SIZE)


def test_structured_weights_rotate_past_twice_the_l2_at_their_own_size(shrunk):
    case = next(c for c in shrunk if c.name == "2 bits")
    sets = [case.make() for _ in range(runner._input_sets(case, (), None, l2_bytes=10_000))]
    codes = {coded.codes.data_ptr(): coded.codes.nbytes + x.nbytes for x, coded, _ in sets}
    assert sum(codes.values()) > 20_000


def test_contractions_are_of_the_size_that_the_docs_say():
    for case in cases_of(["einsum"]):
        sizes = {pair[0]: int(pair[2:]) for pair in case.size.split()}
        tensors = case.name.split()[-1].replace("->", ",").split(",")
        elements = max(math.prod(sizes[index] for index in tensor) for tensor in tensors)
        assert 50e6 <= elements * DTYPES[case.dtype].itemsize <= 200e6


@pytest.mark.parametrize(("value", "wrong"), [(1, 0), (1 + 2**-7, 1), (math.nan, 1), (math.inf, 1)])
def test_one_rounding_is_allowed_and_no_more(value, wrong):
    reference = torch.tensor([0, 1 + 2**-9], dtype=torch.float64)
    assert compare(torch.tensor([0, value], dtype=torch.bfloat16), "bf16", reference).wrong == wrong


def test_a_sample_meets_both_edges_and_every_tile():
    places = sample(4096)
    assert (places[0], places[-1]) == (0, 4095)
    assert {place // 64 for place in places} == set(range(64))
