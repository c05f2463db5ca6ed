"""A backward pass copies a large operand that TMA can't read in pieces."""

import numpy as np
import pytest
from support.numbers import BF16
from support.targets import on

import gemmsmith as gs
from gemmsmith.lowering import halving

torch = pytest.importorskip("torch")


def test_a_product_that_is_no_gradient_makes_one_copy():
    a, b = np.empty((4096, 50_257), BF16), np.empty((50_257, 768), BF16)
    assert sum("the product" in x for x in gs.explain(a, b, device="sm_90").steps) == 1


@on("torch_simulator", "torch_gpu")
def test_the_gradient_of_a_layer_of_odd_width_is_exact_in_pieces(target, monkeypatch):
    monkeypatch.setattr(halving, "MOST_COPY_BYTES", 1100 * 17 * 2)
    halved, halve = [], halving.multiply
    monkeypatch.setattr(halving, "multiply", lambda *given: halved.append(1) or halve(*given))
    generator = torch.Generator().manual_seed(0)
    x, w, gradient = (
        torch.randint(-2, 3, shape, generator=generator).to(target.device, torch.bfloat16)
        for shape in [(2060, 64), (17, 64), (2060, 17)]
    )
    gs.linear(x.requires_grad_(), w).backward(gradient)
    assert len(halved) == 1
    assert torch.equal(x.grad.double(), gradient.double() @ w.double())
