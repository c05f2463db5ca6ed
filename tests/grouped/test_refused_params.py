"""Params that a grouped product can't have are refused with their own cause."""

import numpy as np
import pytest

import gemmsmith as gs


@pytest.mark.parametrize(
    ("dtype", "params", "max_sms", "cause"),
    [
        (np.int8, gs.Params(kernel="ping_pong"), None, "only 16-bit experts"),
        (np.float16, gs.Params(cluster_m=2), 1, "a cluster of 2 blocks"),
    ],
)
def test_the_error_names_the_cause(dtype, params, max_sms, cause):
    tokens, experts = np.ones((8, 64), dtype), np.ones((2, 32, 64), dtype).swapaxes(1, 2)
    with gs.simulate("sm_90"), pytest.raises(ValueError, match=cause):
        gs.grouped_matmul(tokens, experts, np.array([4, 8]), params=params, max_sms=max_sms)
