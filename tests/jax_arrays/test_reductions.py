"""Reductions on JAX's arrays, under `jit`, `grad`, `jvp` and `vmap`."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.autodiff import reductions

jax = pytest.importorskip("jax")
jnp = jax.numpy


def arrays(m=6, n=9):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in ((m, 4), (n, 4), (n,))]


def ours(x, w, bias):
    def epilogue(acc):
        return gs.logsumexp(acc, 1) - gs.max(acc, 1), gs.mean(acc * acc, 0), gs.argmin(acc, -1)

    return gs.linear(x, w, bias, epilogue=epilogue)


def theirs(x, w, bias):
    acc = jnp.matmul(x, w.T, precision="highest") + bias
    return jax.nn.logsumexp(acc, 1) - acc.max(1), (acc * acc).mean(0), acc.argmin(-1)


def loss_of(function):
    return lambda *given: sum(jnp.sin(y).sum() for y in function(*given)[:2])


def assert_alike(transform, *given):
    found, expected = (jax.tree.leaves(jax.jit(transform(f))(*given)) for f in (ours, theirs))
    for x, y in zip(found, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x, y, rtol=2e-4, atol=2e-5)


@pytest.mark.usefixtures("anywhere")
def test_values_and_gradients():
    assert_alike(lambda f: f, *arrays())
    assert_alike(lambda f: jax.grad(loss_of(f), (0, 1, 2)), *arrays())


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacfwd(loss_of(f), 2),
        lambda f: (
            lambda x, w, bias: jax.vmap(jax.grad(loss_of(f)), (0, None, None))(jnp.stack([x, -x]), w, bias)
        ),
        pytest.param(lambda f: jax.hessian(loss_of(f), 2), marks=pytest.mark.exhaustive),
        pytest.param(lambda f: jax.grad(loss_of(jax.checkpoint(f))), marks=pytest.mark.exhaustive),
    ],
    ids=["forward", "vmap", "hessian", "checkpoint"],
)
@pytest.mark.exhaustive
def test_transforms(transform):
    assert_alike(transform, *arrays())


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.exhaustive
def test_a_gradient_keeps_nothing_of_the_products_size(monkeypatch):
    monkeypatch.setattr(reductions, "MOST_PIECE_BYTES", 2**12)
    given = arrays(300, 20)
    assert max(x.size for x in jax.tree.leaves(jax.vjp(loss_of(ours), *given)[1])) == given[0].size
    assert_alike(lambda f: jax.grad(loss_of(f), (0, 1, 2)), *given)
