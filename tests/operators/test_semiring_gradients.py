"""A semiring's derivatives are those of its terms, written out in full in PyTorch or JAX."""

import operator

import numpy as np
import pytest
from support.numbers import F32, integers, normal
from support.targets import on

import gemmsmith as gs

torch = pytest.importorskip("torch")

DISTANCE = gs.Semiring(operator.add, lambda x, y: 0.5 * abs(x - y), 0)
WRITTEN_OUT = {
    "max_plus": (gs.MAX_PLUS, lambda a, b: (a + b).max(-2).values),
    "min_plus": (gs.MIN_PLUS, lambda a, b: (a + b).min(-2).values),
    "max_min": (gs.MAX_MIN, lambda a, b: torch.minimum(a, b).max(-2).values),
    "log_sum_exp": (gs.LOG_SUM_EXP, lambda a, b: (a + b).logsumexp(-2)),
    "distance": (DISTANCE, lambda a, b: (0.5 * abs(a - b)).sum(-2)),
}
anywhere = on("torch_simulator", "torch_cpu", "torch_gpu")


def products(name):
    semiring, of_terms = WRITTEN_OUT[name]
    return (
        lambda a, b, **keywords: gs.matmul(a, b, operator=semiring, **keywords),
        lambda a, b: of_terms(a[..., None], b[..., None, :, :]),
    )


def gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, torch.from_numpy(integers(y.shape, F32, seed=9)).to(y))


def tensors(*shapes, dtype=np.float64):
    return [torch.from_numpy(normal(shape, dtype, seed=i)) for i, shape in enumerate(shapes)]


def check(ours, reference, inputs, tolerance=1e-5):
    expected = gradients(reference, *(x.cpu().double() for x in inputs))
    for x, y in zip(gradients(ours, *inputs), expected, strict=True):
        assert y.abs().max() > 0.01
        torch.testing.assert_close(x.cpu().double(), y, rtol=tolerance, atol=tolerance)


@anywhere
@pytest.mark.parametrize("name", ["min_plus", "max_min", "log_sum_exp"])
def test_gradients_with_ties_and_a_split_sum(target, name):
    a, b = integers((70, 19), F32), integers((5, 19), F32, seed=1)
    check(*products(name), [target.input(a), target.input(b).T])


@pytest.mark.parametrize("name", WRITTEN_OUT)
@pytest.mark.parametrize("shapes", [[(2, 3, 5), (5, 4)], [(3, 5), (2, 5, 4)], [(2, 1, 1, 5), (3, 5, 1)]])
def test_batches_broadcast(name, shapes):
    check(*products(name), tensors(*shapes), 1e-12)


@anywhere
@pytest.mark.exhaustive
def test_batches_of_narrow_floats(target):
    a, b = (target.input(integers(x, seed=i)) for i, x in enumerate([(3, 9), (2, 9, 4)]))
    check(*products("max_plus"), [a, b], 0)


@pytest.mark.parametrize("name", ["max_plus", "log_sum_exp"])
def test_vectors_tuples_transforms_and_epilogues(name):
    (ours, reference), inputs = products(name), tensors((5,), (5, 4), (5, 4), (4,), (5,))

    def fused(a, b, c, bias, scale):
        return ours(a, (b, c), transform_a=lambda x: x * scale, epilogue=lambda x, y: gs.tanh(x + bias) * y)

    def unfused(a, b, c, bias, scale):
        return (torch.tanh(reference((a * scale)[None], b) + bias) * reference((a * scale)[None], c))[0]

    check(fused, unfused, inputs, 1e-12)


def test_indices_leave_the_values_their_gradients():
    ours, reference = products("min_plus")
    check(lambda a, b: ours(a, b, return_indices=True)[0], reference, tensors((3, 5), (5, 4)))


@anywhere
def test_impossible_states_have_no_gradient(target):
    a, b = normal((3, 5), F32), normal((5, 4), F32, seed=1)
    a[0], a[1, 2], b[:, 1] = -np.inf, -np.inf, -np.inf
    ours, reference = products("log_sum_exp")
    _, *found = gradients(ours, target.input(a), target.input(b))
    mask = torch.from_numpy(np.isfinite(a).any(1)[:, None] & np.isfinite(b).any(0))
    _, *expected = gradients(
        lambda *xs: reference(*xs) * mask, *(torch.from_numpy(x).clamp(min=-1e4) for x in (a, b))
    )
    torch.testing.assert_close([x.cpu() for x in found], expected)


@pytest.mark.parametrize("name", ["max_min", "log_sum_exp"])
@pytest.mark.exhaustive
def test_forward_mode_second_derivatives_and_vmap(name):
    (ours, reference), (a, b) = products(name), tensors((2, 3), (3, 2))
    for transform in (
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f, x: torch.func.jacrev(torch.func.jacrev(f, x), x),
    ):
        found, expected = (transform(lambda a, b, f=f: f(a, b) ** 2, (0, 1))(a, b) for f in (ours, reference))
        torch.testing.assert_close(found, expected)
    assert torch.autograd.gradgradcheck(ours, (a.requires_grad_(), b.requires_grad_()), fast_mode=True)


@pytest.mark.parametrize("name", ["min_plus", "log_sum_exp", "distance"])
@pytest.mark.exhaustive
def test_compiled_as_one_graph(name):
    ours, reference = products(name)
    check(torch.compile(ours, fullgraph=True, backend="aot_eager"), reference, tensors((2, 3, 5), (5, 4)))
    torch.compiler.reset()


@pytest.mark.exhaustive
def test_compiled_indices_and_booleans():
    a, b = tensors((3, 5), (5, 4))

    def both(a, b):
        return *gs.matmul(a, b, operator=gs.MAX_MIN, return_indices=True), gs.matmul(
            a > 0, b > 1, operator=gs.BOOLEAN
        )

    torch.testing.assert_close(
        torch.compile(both, fullgraph=True, backend="aot_eager", dynamic=True)(a, b), both(a, b)
    )


@pytest.mark.parametrize("name", ["max_plus", "log_sum_exp"])
def test_jax(name):
    jax = pytest.importorskip("jax")
    (ours, reference), inputs = products(name), tensors((2, 3, 5), (5, 4), dtype=F32)
    a, b = (jax.numpy.asarray(x.numpy()) for x in inputs)
    first = jax.jit(jax.grad(lambda a, b: (ours(a, b) ** 2).sum(), (0, 1)))
    second = jax.jit(jax.hessian(lambda b: (ours(a, b) ** 2).sum()))
    expected = torch.func.grad(lambda a, b: (reference(a, b) ** 2).sum(), (0, 1))(*inputs)
    expected += (torch.func.hessian(lambda b: (reference(inputs[0], b) ** 2).sum())(inputs[1]),)
    for x, y in zip((*first(a, b), second(b)), expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [F32, np.int32])
def test_indices_in_jax(dtype):
    jax = pytest.importorskip("jax")
    a, b = integers((2, 3, 9), dtype), integers((9, 4), dtype, seed=1)
    _, via = jax.jit(jax.vmap(lambda x: gs.matmul(x, b, operator=gs.MIN_PLUS, return_indices=True)))(a)
    np.testing.assert_array_equal(via, (a[..., None] + b).argmin(-2).astype(np.int32), strict=True)


def test_other_adds_are_refused():
    x = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="whose add isn't"):
        gs.matmul(x, x, operator=gs.Semiring(operator.mul, operator.add, 1))
