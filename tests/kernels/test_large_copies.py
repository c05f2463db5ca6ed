"""A large operand that TMA can't read is copied in pieces."""

import numpy as np
from support.layouts import ODD_PITCH
from support.numbers import BF16, F32, integers
from support.targets import on

import gemmsmith as gs
from gemmsmith.lowering import halving


def test_the_gradients_of_a_layer_of_odd_width_take_little_scratch_memory():
    gradient, x, w = (np.empty(shape, BF16) for shape in [(4096, 50_257), (4096, 768), (50_257, 768)])
    for a, b in (gradient, w), (gradient.T, x), (x.T, gradient):
        assert gs.explain(a, b, device="sm_90").scratch_bytes < 2 * halving.MOST_COPY_BYTES


def test_the_gradient_of_its_bias_is_summed_with_no_copy():
    gradient = integers((16, 101), BF16)
    with gs.simulate("sm_90") as simulator:
        assert (gs.einsum("ab->b", gradient) == gradient.astype(F32).sum(0)).all()
    assert sum("permute" in x.name for x in simulator.launches) == 1  # of the ones


@on("simulator", "torch_gpu")
def test_pieces_keep_their_positions(target, monkeypatch):
    monkeypatch.setattr(halving, "MOST_COPY_BYTES", 1200 * 17 * 2)
    a, b = integers((2050, 17), BF16, 1), integers((17, 64), BF16, 2)
    given = target.input(a, ODD_PITCH), target.input(b)
    assert sum("the product" in x for x in gs.explain(*given).steps) == 2
    found = gs.matmul(*given, epilogue=lambda x: x + gs.row(), out_dtype="float32")
    target.check(found, a.astype(F32) @ b.astype(F32) + np.arange(2050)[:, None])
