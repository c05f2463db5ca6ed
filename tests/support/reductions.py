"""NumPy's answers for the reductions."""

import numpy as np
from scipy import special

KINDS = "sum", "mean", "max", "min", "argmax", "argmin", "logsumexp"


def reference(kind, values, axis, keepdims=False):
    function = special.logsumexp if kind == "logsumexp" else getattr(np, kind)
    with np.errstate(all="ignore"):
        return function(np.asarray(values, np.float64), axis=axis, keepdims=keepdims)


def check_reduction(got, kind, values, axis):
    """The values are small integers, so only a mean and a logsumexp are rounded."""
    expected = reference(kind, values, axis)
    assert got.shape == expected.shape
    assert got.dtype == (np.int64 if kind.startswith("arg") else np.float32)
    np.testing.assert_allclose(
        got,
        expected,
        rtol=4e-7 * (kind in ("mean", "logsumexp")),
        atol=1e-6 * (kind == "logsumexp"),
        err_msg=kind,
    )
