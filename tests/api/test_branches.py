"""Right operands of different widths, such as q, k and v, which share one launch."""

import numpy as np
import pytest
from support import problems
from support.codebooks import coded
from support.kernels import KERNELS
from support.layouts import COLUMNS, ROWS, Layout
from support.numbers import BF16, F32, integers, product
from support.quantized import quantized
from support.targets import cases, everywhere, on

import gemmsmith as gs
from gemmsmith.backends.device import H200
from gemmsmith.planner.choice import NO_PINS
from gemmsmith.planner.joint import JointPlan

K, WIDTHS = 136, (152, 40, 72)
WEIGHTS = [integers((n, K), seed=i) for i, n in enumerate(WIDTHS)]
BIASES = [integers((n,), seed=7) for n in WIDTHS]
X = integers((70, K), seed=9)
ODD = Layout(offset=1)
anywhere = on("simulator", "numpy", "torch_gpu")


def inputs(target, arrays):
    return tuple(map(target.input, arrays))


def check(target, results, expected, launches=1):
    for result, values in zip(results, expected, strict=True):
        target.check(result, values)
    assert not target.simulator or len(target.simulator.launches) == launches


@cases("params", {**KERNELS, "multicast": gs.Params(kernel="persistent", block_n=32, cluster_m=2)})
def test_every_kernel_takes_them_in_one_launch(target, params):
    outs = tuple(target.output((70, n)) for n in WIDTHS)
    gs.linear(target.input(X), inputs(target, WEIGHTS), inputs(target, BIASES), out=outs, params=params)
    expected = [product(X, w.T) + bias for w, bias in zip(WEIGHTS, BIASES, strict=True)]
    check(target, outs, expected, 1 + (params.kernel == "portable"))  # which adds its parts of K in another


@everywhere
def test_each_output_has_its_own_epilogue_and_type(target):
    scale, x = 0.5, X[:3]
    residual = integers((3, WIDTHS[2]))
    given, bias = target.input(residual), target.input(BIASES[0])
    results = gs.linear(
        target.input(x),
        inputs(target, WEIGHTS),
        (bias, None, None),
        epilogue=lambda q, k, v: (q * scale, gs.relu(k) + gs.column(), 3 * v + given),
        out_dtype=(None, F32, None),
    )
    q, k, v = (product(x, w.T) for w in WEIGHTS)
    check(target, results, [(q + BIASES[0]) / 2, np.maximum(k, 0) + np.arange(40), 3 * v + residual])
    assert [target.read(y).dtype for y in results] == [BF16, F32, BF16]


@pytest.mark.parametrize(("m", "widths"), [(2, (64, 16, 24)), (24, (48, 48))])
def test_codebooks_are_decoded_in_one_launch(target, m, widths):
    books, x = [coded(target, (n, 256), 4, 128) for n in widths], integers((m, 256))
    results = gs.linear(target.input(x), tuple(book for book, _ in books))
    check(target, results, [product(x, (values * scales).T) for _, (values, scales) in books])


@pytest.mark.parametrize(("m", "kind"), [(2, "int4"), (24, "fp8")])
def test_quantized_weights_are_decoded_in_one_launch(target, m, kind):
    weights, x = [quantized(target, kind, (n, 256)) for n in (128, 32)], integers((m, 256))
    results = gs.linear(target.input(x), tuple(w for w, _ in weights))
    check(target, results, [product(x, values.T) for _, values in weights])


@anywhere
def test_sparse_weights_and_experts_may_have_different_widths(target):
    x, weights = target.input(X[:, :128]), [integers((n, 128)) for n in (64, 96)]
    sparse = tuple(gs.BlockSparse.from_dense(target.input(w)) for w in weights)
    experts, offsets = tuple(target.input(w[None]).swapaxes(1, 2) for w in weights), np.array([70], np.int32)
    for results in (gs.linear(x, sparse), gs.grouped_matmul(x, experts, target.input(offsets))):
        for result, w in zip(results, weights, strict=True):
            target.check(result, product(X[:, :128], w.T))


@anywhere
def test_matmul_takes_mixed_layouts_batches_and_an_empty_operand(target):
    x, bs = integers((2, 5, K)), [WEIGHTS[1].T, WEIGHTS[0].T[:, :0], WEIGHTS[2].T[:, :9]]
    layouts = ROWS, ROWS, COLUMNS
    results = gs.matmul(target.input(x), tuple(map(target.input, bs, layouts)))
    for result, b in zip(results, bs, strict=True):
        target.check(result, product(x, b))


def test_the_copies_of_unaligned_operands_share_a_launch_too(target):
    x, weights = X[:, :67], [w[:, :67] for w in WEIGHTS]
    results = gs.linear(target.input(x, ODD), tuple(target.input(w, ODD) for w in weights))
    check(target, results, [product(x, w.T) for w in weights], 2)


@anywhere
def test_an_out_may_be_the_input_of_another_branch(target):
    x, weights = target.updated(X[:8]), [WEIGHTS[0][:K], WEIGHTS[1]]
    outs = x, target.output((8, 40))
    gs.linear(x, inputs(target, weights), out=outs)
    check(target, outs, [product(X[:8], w.T) for w in weights], 3)


def test_more_operands_than_one_launch_takes():
    weights = [integers((8 * i, 16), F32) for i in range(1, 9)]
    with gs.simulate("sm_80") as simulator:
        results = gs.linear(X[:4, :16].astype(F32), tuple(weights))
    for result, w in zip(results, weights, strict=True):
        np.testing.assert_array_equal(result, product(X[:4, :16], w.T))
    assert len(simulator.launches) == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epilogue": lambda q, k, v: q + k}, "epilogue mixes them: it turns 3 accumulators into 1"),
        ({"epilogue": lambda q, k, v: (q, k * v, v)}, "mixes them: its output 1 reads accumulator 2"),
        ({"epilogue": lambda q, k, v: (q, k + BIASES[0], v)}, r"\(152,\) doesn't broadcast .* \(70, 40\)"),
        ({"out": (np.empty((70, 152), BF16),) * 3}, r"out has shape \(70, 152\)"),
    ],
)
def test_mistakes(keywords, message):
    with pytest.raises(ValueError, match=message):
        gs.linear(X, tuple(WEIGHTS), **keywords)


def test_a_complex_product_is_refused():
    with pytest.raises(ValueError, match="Make a call for each"):
        gs.linear(X.astype(np.complex64), tuple(w.astype(np.complex64) for w in WEIGHTS))


@pytest.mark.parametrize("kind", [problems.dense, problems.four_bits])
def test_every_m_takes_one_launch_that_the_first_call_prepares(kind):
    def plan_at(m):
        return JointPlan([kind(m, n, 4096) for n in (4096, 1024, 1024)], H200, NO_PINS)

    prepared = set(plan_at(1).programs_for_other_rows())
    for m in (1, 7, 16, 33, 64, 130, 300, 777, 2048, 4100, 30000):
        plan = plan_at(m)
        (launch,) = plan.launches
        assert (plan.stand_in(0) or launch).program in prepared, m
        if plan.choice.params.kernel in ("persistent", "ping_pong"):
            assert launch.blocks <= H200.multiprocessors * launch.program.blocks_per_multiprocessor


def _layer(x, weights, biases):
    return gs.linear(x, weights, biases, epilogue=lambda q, k, v: (q * 0.5, k, v))


def _loss(results):
    return sum((i + 1) * (y * y).sum() for i, y in enumerate(results))


def _small():
    return [integers(shape, F32) for shape in ((5, 16), (24, 16), (8, 16), (16, 16), (24,), (8,), (16,))]


def _plain(x, weights, biases, activation=lambda q: q * 0.5):
    q, k, v = (x @ w.T + bias for w, bias in zip(weights, biases, strict=True))
    return activation(q), k, v


def _losses(layer):
    return lambda x, *rest: _loss(layer(x, rest[:3], rest[3:]))


@on("torch_simulator", "torch_gpu")
def test_pytorch_gradients_follow_one_launch(target):
    torch = target.torch
    tensors = [target.input(x).requires_grad_(i != 2) for i, x in enumerate(_small())]
    wanted = [x for x in tensors if x.requires_grad]
    loss = _losses(_layer)(*tensors)
    assert not target.simulator or len(target.simulator.launches) == 1
    expected = torch.autograd.grad(_losses(_plain)(*tensors), wanted)
    torch.testing.assert_close(torch.autograd.grad(loss, wanted), expected, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["saves_values", "vector", "func", "compiled"])
@pytest.mark.exhaustive
def test_pytorch_gradients_by_other_ways(way):
    torch = pytest.importorskip("torch")
    tensors = [torch.from_numpy(x).requires_grad_() for x in _small()]
    ours, theirs = _losses(_layer), _losses(_plain)
    if way == "saves_values":
        ours = _losses(lambda *given: gs.linear(*given, epilogue=lambda q, k, v: (gs.relu(q), k, v)))
        theirs = _losses(lambda *given: _plain(*given, torch.relu))
    elif way == "vector":
        tensors[0] = tensors[0][0]
    elif way == "compiled":
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    if way == "func":
        found = torch.func.grad(ours, tuple(range(7)))(*tensors)
    else:
        found = torch.autograd.grad(ours(*tensors), tensors)
    torch.testing.assert_close(found, torch.autograd.grad(theirs(*tensors), tensors), rtol=0, atol=0)


@pytest.mark.exhaustive
def test_jax_compiles_differentiates_and_maps_them():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        x, *rest = arrays = list(map(jax.numpy.asarray, _small()))
        weights, biases = tuple(rest[:3]), tuple(rest[3:])
        with gs.simulate("sm_90") as simulator:
            results = jax.block_until_ready(jax.jit(_layer)(x, weights, biases))
        assert len(simulator.launches) == 1
        mapped = jax.vmap(_layer, (0, None, None))(x, weights, biases)
        gradients = [jax.jit(jax.grad(_losses(f), tuple(range(7))))(*arrays) for f in (_layer, _plain)]
        transposed = jax.linear_transpose(lambda y: gs.linear(y, weights), x)(results)
        expected = sum(y @ w for y, w in zip(results, weights, strict=True))
        plain = _plain(x, weights, biases)
        for found, right in ((results, plain), (mapped, plain), gradients, (transposed, (expected,))):
            jax.tree.map(np.testing.assert_array_equal, found, right)
