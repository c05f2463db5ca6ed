"""Derivatives of reductions in PyTorch, against the same steps on the stored product."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.autodiff import reductions

torch = pytest.importorskip("torch")

from support.compiled_functions import compiled  # noqa: E402
from support.gradients import assert_follows, randoms  # noqa: E402
from support.targets import cases, on  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# Each takes the product, a value for each column, one for each row, and a scalar.
EPILOGUES = {
    "sum": lambda acc, u, v, s: (acc * u).sum(-1),
    "mean of columns": lambda acc, u, v, s: torch.mean(acc * acc * v[:, None], dim=-2, keepdim=True),
    "beside the result": lambda acc, u, v, s: (acc + u, (acc * acc).sum(-1) ** 0.5, acc.amax(-2)),
    "distance": lambda acc, u, v, s: (u - 2 * acc).amin(-1) + v,
    "temperature": lambda acc, u, v, s: s * torch.logsumexp(acc / s, -1) - acc.mean(-1),
    "mean of the positive": lambda acc, u, v, s: acc.relu().sum(-1) / ((acc > 0).sum(-1) + 1),
    "both axes": lambda acc, u, v, s: ((acc * s).logsumexp(-2), acc.min(dim=-1).values),
}


def pair(epilogue, **keywords):
    def touching(result, *arrays):
        """Give every input a gradient, as `torch.autograd.grad` demands."""
        first, *others = result if isinstance(result, tuple) else (result,)
        return first + 0 * sum(x.sum() for x in arrays), *others

    def ours(x, w, *arrays):
        return touching(gs.linear(x, w, epilogue=lambda acc: epilogue(acc, *arrays), **keywords), *arrays)

    return ours, lambda x, w, *arrays: touching(epilogue(x @ w.T, *arrays), *arrays)


def inputs(*shape, k=4, **keywords):
    *batch, m, n = shape
    return randoms([(*batch, m, k), (n, k), (n,), (m,), ()], **keywords)


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 5)], ids=str)
@cases("epilogue", EPILOGUES)
def test_gradients_follow_pytorch(epilogue, shape):
    assert_follows(*pair(epilogue), inputs(*shape), 1e-12)


@pytest.mark.parametrize("shape", [(600, 3), (3, 600), (4, 2, 3)], ids=str)
@cases("epilogue", EPILOGUES)
@pytest.mark.exhaustive
def test_both_modes_recompute_the_product_in_pieces(epilogue, shape, monkeypatch):
    monkeypatch.setattr(reductions, "MOST_PIECE_BYTES", 64)
    given = inputs(*shape)
    for _ in range(2):  # the second replays the first's tape
        assert_follows(*pair(epilogue), given, 1e-12)
    tangents = tuple(x.detach().cos() for x in given)
    torch.testing.assert_close(*(torch.func.jvp(f, tuple(given), tangents) for f in pair(epilogue)))


@on("torch_simulator", "torch_gpu")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.exhaustive
def test_the_kernels_give_a_cross_entropy_its_gradients(target, dtype, monkeypatch):
    monkeypatch.setattr(reductions, "MOST_PIECE_BYTES", 2**14)
    labels = torch.arange(24, device=target.device) * 21

    def ours(x, w, bias):
        def epilogue(z):
            return gs.logsumexp(z, -1) - gs.sum(gs.where(gs.column() == labels[:, None], z, 0), -1)

        return gs.linear(x, w, bias, epilogue=epilogue, out_dtype=torch.float32)

    def theirs(x, w, bias):
        return torch.nn.functional.cross_entropy(x @ w.T + bias, labels, reduction="none")

    assert_follows(ours, theirs, randoms([(24, 16), (520, 16), (520,)], dtype, target.device), 2**-7)


@cases("keywords", {"codebook": {"bits": 8}, "nf4": {"format": "nf4"}})
def test_the_backward_pass_cuts_a_quantized_weight(keywords, monkeypatch):
    monkeypatch.setattr(reductions, "MOST_PIECE_BYTES", 1024)
    x, dense = randoms([(3, 128), (601, 128)], torch.float32)
    w = gs.quantize(dense.detach() / 16, **keywords)
    assert_follows(
        lambda x: gs.linear(x, w, epilogue=lambda acc: acc.logsumexp(-1)),
        lambda x: (x @ w.dequantize().to(x.dtype).T).logsumexp(-1),
        [x],
        1e-4,
    )


def test_the_forward_pass_saves_nothing_of_the_products_size():
    x, w, sizes = *randoms([(50, 2), (60, 2)]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: sizes.append(y.numel()) or y, lambda y: y):
        gs.linear(x, w, epilogue=lambda acc: (gs.logsumexp(acc, -1), gs.max(gs.tanh(acc), 0)))
    assert max(sizes) == w.numel()


def test_an_index_can_be_narrowed_where_gradients_are_on():
    x, w = randoms([(3, 4), (5, 4)])
    found = gs.linear(x, w, epilogue=lambda acc: acc.argmax(-1).int())
    torch.testing.assert_close(found, (x @ w.T).argmax(-1).int())
    with pytest.raises(NotImplementedError, match="a result of integers"):
        gs.linear(x, w, epilogue=lambda acc: acc.amax(-1).int())


def test_the_max_of_two_tensors_is_elementwise():
    x, w, floor = randoms([(3, 4), (5, 4), ()])
    torch.testing.assert_close(gs.linear(x, w, epilogue=lambda acc: acc.max(floor)), (x @ w.T).max(floor))


def test_a_tie_gives_the_gradient_to_the_first_index():
    x, w = torch.ones(1, 2), torch.ones(3, 2, requires_grad=True)
    gs.linear(x, w, epilogue=lambda acc: gs.max(acc, -1)).sum().backward()
    assert w.grad.tolist() == [[1, 1], [0, 0], [0, 0]]


def test_indices_need_no_gradient():
    x, w = randoms([(3, 4), (5, 4)])
    labels = gs.linear(x, w, epilogue=lambda acc: acc.argmax(-1))
    assert not labels.requires_grad
    assert torch.equal(labels, (x @ w.T).argmax(-1))


@pytest.mark.parametrize("name", ["temperature", "beside the result"])
@pytest.mark.exhaustive
def test_second_derivatives(name):
    assert torch.autograd.gradgradcheck(pair(EPILOGUES[name])[0], inputs(2, 3, k=2), fast_mode=True)


@pytest.mark.parametrize("shapes", [[(4,), (4, 5)], [(2, 3, 4), (4,)]], ids=str)
def test_a_product_with_a_vector(shapes):
    def ours(a, b):
        return gs.matmul(a, b, epilogue=lambda acc: acc.logsumexp(-1) * 2)

    assert_follows(ours, lambda a, b: (a @ b).logsumexp(-1) * 2, randoms(shapes), 1e-12)


def test_a_vector_times_a_batch_with_a_factor_for_each_matrix():
    def ours(a, b, v):
        return gs.matmul(a, b, epilogue=lambda acc: acc.logsumexp(-1) * v)

    assert_follows(ours, lambda a, b, v: (a @ b).logsumexp(-1) * v, randoms([(4,), (3, 4, 5), (3,)]), 1e-12)


def test_einsum_tuples_and_transforms():
    def ours(a, b, c):
        gated = gs.matmul(a, (b, c), transform_a=gs.tanh, epilogue=lambda g, u: (g * u).amax(1))
        return gated, gs.einsum("mk,kn->nm", a, b, epilogue=lambda acc: acc.logsumexp(0))

    def theirs(a, b, c):
        return ((a.tanh() @ b) * (a.tanh() @ c)).amax(1), (a @ b).logsumexp(1)

    assert_follows(ours, theirs, randoms([(3, 4), (4, 5), (4, 5)]), 1e-12)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (0, 0, 0)], ids=str)
def test_vmap_keeps_the_axis_that_was_meant(axes):
    given = [
        x if axis == 0 else x[0]
        for x, axis in zip(randoms([(2, 3, 4), (2, 4, 5), (2, 5)]), axes, strict=True)
    ]
    found = torch.vmap(lambda a, b, v: gs.matmul(a, b, epilogue=lambda acc: acc.sum(0) * v), axes)(*given)
    torch.testing.assert_close(found, torch.vmap(lambda a, b, v: (a @ b).sum(0) * v, axes)(*given))


ROW_MAXIMUM = np.maximum.reduce
SPELLINGS = {
    "ours": lambda acc: (
        gs.argmin(acc, axis=-1),
        gs.sum(acc * acc, dim=0, keepdim=True, dtype=torch.float32),
    ),
    "methods": lambda acc: (acc.logsumexp(1), acc.amax(dim=-1), acc.argmax(-1, keepdim=True)),
    "numpy": lambda acc: (np.argmin(acc, axis=1), np.sum(np.exp(acc), 0, keepdims=True)),
    "ufuncs": lambda acc: (np.add.reduce(acc), np.logaddexp.reduce(acc * 2, axis=-1), ROW_MAXIMUM(acc, 1)),
    "mixed": lambda acc: (np.abs(acc).sum(dim=-1), np.sum(a=acc * acc, axis=0).sqrt()),
    "pairs": lambda acc: (*torch.max(acc, -1), acc.min(dim=0).values, acc.min(dim=0)[1]),
    "arithmetic on pairs": lambda acc: (
        acc.mean(0) * acc.max(dim=0).values,
        torch.exp(acc.min(-1).values) + torch.max(acc, 1).indices,
    ),
    "pairs by position": lambda acc: (
        acc.max(-1).values,
        acc.max(-1).indices,
        *acc.min(0),
        acc.min(0)[0],
        acc.min(1),
    ),
}


@cases("epilogue", SPELLINGS)
@pytest.mark.exhaustive
def test_compiled_calls_match_eager_ones(epilogue):
    torch.compiler.reset()
    x, w = randoms([(3, 4), (5, 4)])

    def function(x, w):
        return gs.linear(x, w, epilogue=epilogue)

    found = [f(x, w) for f in (function, compiled(function)[0])]
    gradients = [torch.autograd.grad(sum(y.sum() for y in ys if y.requires_grad), (x, w)) for ys in found]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(*gradients)
