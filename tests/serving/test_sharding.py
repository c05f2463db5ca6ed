"""Products of DTensors, in processes that talk over loopback. sharded_cases.py has the cases."""

from pathlib import Path

import pytest
from support.processes import run_python

pytest.importorskip("torch")

FIRST = "plain_and_then_non_linear", "sums_meet_unrounded", "refusals"
SECOND = (
    "gradients",
    "parallel_layers",
    "every_placement",
    "work_stays_where_the_shards_are",
    "batches_and_vectors",
    "two_dimensions",
    "only_linear_epilogues_stay_partial",
    "tuples_and_semirings",
    "positions_are_global",
    "out_in_any_placement",
    "complex_sums",
    "kernels_run",
    "reductions",
    "cross_entropy",
)


@pytest.mark.parametrize(
    ("ranks", "device", "names"),
    [
        pytest.param(2, "cpu", FIRST, marks=pytest.mark.exhaustive, id="first"),
        pytest.param(4, "cpu", SECOND, marks=pytest.mark.exhaustive, id="second"),
        pytest.param(2, "cpu", ("autocast_and_compile",), marks=pytest.mark.exhaustive, id="compiled"),
        pytest.param(1, "cuda", ("sums_meet_unrounded", "parallel_layers"), marks=pytest.mark.gpu, id="gpu"),
    ],
)
def test_sharded_products(tmp_path, ranks, device, names):
    folder, arguments = str(Path(__file__).parent), (ranks, device, str(tmp_path / "store"), names)
    script = f"import sys; sys.path.append({folder!r}); import sharded_cases; sharded_cases.main{arguments}"
    passed = run_python(script, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    assert [line for line in passed.splitlines() if line in names] == list(names)
