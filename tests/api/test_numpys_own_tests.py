"""NumPy's own tests of matmul and einsum, from the installed package, with ours in their place."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs

with mock.patch.object(pytest.mark, "_config", None):  # they have marks that only NumPy's settings list
    theirs_of_einsum = pytest.importorskip("numpy._core.tests.test_einsum")
    theirs_of_arrays = pytest.importorskip("numpy._core.tests.test_multiarray")

pytestmark = pytest.mark.exhaustive

# Each reason has parts of the names of the tests that it rules out.
EXCEPTIONS = {
    "we multiply numbers, and not Python's objects": ("object", "test_matmul_empty"),
    "8-bit integers give int32": (
        "sums_int8",
        "sums_uint8",
        "test_different_paths[b]",
        "test_different_paths[B]",
    ),
    "a float saturates as it becomes an integer": ("sums_int16",),
    "out may have any type": ("test_out_arg",),
    "a result is never a view of an operand": ("test_einsum_views",),
    "a result's layout is set by out, and not by order": ("test_output_order",),
    "any integer is a label": ("test_subscript_range",),
    "it matches the words of NumPy's error": ("test_empty_out",),
}


def einsum(*arguments, dtype=None, order="K", casting="safe", **keywords):
    """Ours has `out_dtype` and `out` for these three keywords."""
    np.einsum("", False, order=order, casting=casting, dtype=dtype)  # refuses a bad value of theirs
    if dtype is not None:
        arguments = [x.astype(dtype) if isinstance(x, np.ndarray) else x for x in arguments]
    return gs.einsum(*arguments, **keywords)


@pytest.fixture(autouse=True)
def with_ours(monkeypatch, request):
    for reason, names in EXCEPTIONS.items():
        if any(name in request.node.name for name in names):
            pytest.skip(reason)
    ours = SimpleNamespace(**{**vars(np), "random": np.random, "einsum": einsum, "matmul": TestMatmul.matmul})
    for module in theirs_of_einsum, theirs_of_arrays:
        monkeypatch.setattr(module, "np", ours)


class TestEinsum(theirs_of_einsum.TestEinsum):
    def optimize_compare(self, subscripts, operands=None):
        """NumPy's own would compare our result with itself."""
        if operands is None:
            random, sizes = np.random.default_rng(0), theirs_of_einsum.global_size_dict
            operands = [random.random([sizes[i] for i in x]) for x in subscripts.split("->")[0].split(",")]
        np.testing.assert_allclose(gs.einsum(subscripts, *operands), np.einsum(subscripts, *operands))


class TestMatmul(theirs_of_arrays.TestMatmul):
    types = theirs_of_arrays.TestMatmul.types.replace("O", "")

    def test_result_types(self):
        """8-bit integers give int32, and `longlong` gives the `int64` that equals it."""
        self.types = [x for x in self.types if x not in "bBqQ"]
        super().test_result_types()

    @staticmethod
    def matmul(a, b, out=None):
        return gs.matmul(a, b, out=out)
