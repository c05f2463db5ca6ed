"""`gs.moe` is a whole layer of experts, for any routing."""

import numpy as np
import pytest
from support.layouts import COLUMNS
from support.numbers import BF16, F16, F32, assert_equal, integers
from support.quantized import KINDS, quantized
from support.targets import Torch, cases, everywhere, on, on_gpu

import gemmsmith as gs
from gemmsmith.runtime.experts import sort_by_expert

G, N, K = 5, 24, 40


def gated(g, u):
    return gs.relu(g) * gs.clip(u, -1, 1)


def small(shape, seed, dtype=BF16):
    """Few are not zero, so that every intermediate value is exact in 16 bits."""
    return np.random.default_rng(seed).choice([-1, 0, 0, 0, 1], shape).astype(dtype)


def layer(dtype=BF16, g=G, n=N, k=K):
    return small((g, n, k), 1, dtype), small((g, n, k), 2, dtype), small((g, k, n), 3, dtype)


def routed(t, top=3, groups=G, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(0, groups, (t, top)), rng.choice([0.5, 1, 2], (t, top)).astype(F32)


def expected(x, gate, up, down, ids, weights, biases=(0, 0, 0)):
    """By the definition, with a loop."""
    x, gate, up, down = (y.astype(F32) for y in (x, gate, up, down))
    biases = [
        np.broadcast_to(b, w.shape[:2]).astype(F32) for b, w in zip(biases, (gate, up, down), strict=True)
    ]
    y = np.zeros((len(x), down.shape[1]), F32)
    for (i, j), e in np.ndenumerate(ids):
        if 0 <= e < len(down):
            hidden = np.maximum(gate[e] @ x[i] + biases[0][e], 0) * np.clip(
                up[e] @ x[i] + biases[1][e], -1, 1
            )
            y[i] += weights[i, j] * (down[e] @ hidden + biases[2][e])
    return y


def check(target, ids, weights, dtype=BF16, **keywords):
    x, stacks = small((len(ids), K), 0, dtype), layer(dtype)
    placed, (gate, up, down) = target.input(x), map(target.input, stacks)
    given = placed, (gate, up), down, target.input(ids), target.input(weights)
    y = gs.moe(*given, epilogue=gated, out_dtype=F32, **keywords)
    target.check(y, expected(x, *stacks, ids, weights))


@everywhere
def test_a_layer(target):
    check(target, *routed(21))
    assert target.simulator is None or len(target.simulator.launches) == 4  # so the tokens aren't copied


@on("simulator", "torch_gpu")
@pytest.mark.parametrize("dtype", [F16, F32, np.float64], ids=str)
def test_other_types(target, dtype):
    ids, weights = routed(9)
    check(target, ids.astype(np.int32), weights.astype(F16), dtype)


ROUTINGS = {
    "no_tokens": np.zeros((0, 2), int),
    "no_choices": np.zeros((3, 0), int),
    "one_token": np.array([[4]]),
    "all_on_one_expert": np.full((37, 2), 3),
    "repeated": np.array([[1, 1, 1], [0, 4, 0]]),
    "out_of_range": np.array([[-1, 2], [G, -(2**63)], [2**32 + 1, 0], [-1, -1]]),
    "none_in_range": np.full((3, 2), -1),
    "many_choices": routed(2, 11)[0],
}


@on("simulator", "numpy", "torch_gpu")
@cases("ids", ROUTINGS)
def test_any_routing(target, ids):
    check(target, ids, np.where((ids >= 0) & (ids < G), 2, np.nan).astype(F32))


@on("simulator", "torch_gpu")
def test_max_sms_and_batch_invariant(target):
    check(target, *routed(9), max_sms=2, batch_invariant=True)
    assert target.on_gpu or max(x.blocks for x in target.simulator.launches) == 2


@on("simulator", "torch_gpu")
@pytest.mark.parametrize("tokens", [700, pytest.param(17_000, marks=pytest.mark.exhaustive)])
def test_the_kernel_sorts_as_numpy_does(target, tokens):
    ids = np.random.default_rng(0).integers(-1, 4, (tokens, 3))
    found = [target.read(x) for x in sort_by_expert(target.input(ids, COLUMNS), 3, None)]
    target.close()  # leaves the simulator
    offsets, _, rows, choices = wanted = sort_by_expert(ids, 3, None)
    for x, y in zip(found, wanted, strict=True):
        assert_equal(x, y)
    assert (np.diff(ids.ravel()[choices[: offsets[-1]]]) >= 0).all()
    assert_equal(rows.ravel()[choices[: offsets[-1]]], np.arange(offsets[-1]))


@everywhere
def test_biases_interleaved_weights_and_batch_axes(target):
    (ids, weights), x, (gate, up, down) = routed(6), small((6, K), 0), layer()
    ids[0, 0] = -1
    biases = [integers((G, n), seed=i) for i, n in enumerate((N, N, K))]
    both = target.input(np.stack([gate, up], 2).reshape(G, 2 * N, K))
    given = [target.input(y.reshape(2, 3, -1)) for y in (x, ids, weights)]
    *bias, down_bias = map(target.input, biases)
    y = gs.moe(
        given[0], (both[:, ::2], both[:, 1::2]), target.input(down), *given[1:],
        epilogue=gated, bias=tuple(bias), down_bias=down_bias, out_dtype=F32,
    )  # fmt: skip
    target.check(y, expected(x, gate, up, down, ids, weights, biases).reshape(2, 3, K))


@on("simulator", "numpy", "torch_gpu", "cupy_gpu")
@pytest.mark.parametrize(("split", "axis"), [("halves", 1), ("alternate", 2)])
def test_gate_and_up_in_one_stack(target, split, axis):
    (ids, weights), x, (gate, up, down) = routed(6, groups=G + 1), small((6, K), 0, F16), layer(F16)
    biases = [integers((G, n), F16, seed=i) for i, n in enumerate((N, N, K))]
    both, bias = np.stack([gate, up], axis).reshape(G, 2 * N, K), np.stack(biases[:2], axis).reshape(G, 2 * N)
    given = {"bias": target.input(bias), "down_bias": target.input(biases[2]), "out_dtype": F32}
    y = gs.moe(*map(target.input, (x, both, down, ids, weights)), epilogue=gated, split=split, **given)
    target.check(y, expected(x, gate, up, down, ids, weights, biases))


@on("simulator", "numpy", "torch_gpu")
def test_one_first_weight_and_an_out(target):
    (ids, weights), x, (gate, up, down) = routed(6), small((6, K), 0), layer()
    out = target.output((6, K), F32)
    assert gs.moe(*map(target.input, (x, gate, down, ids, weights)), epilogue=gs.relu, out=out) is out
    target.check(out, expected(x, gate, 0 * up, down, ids, weights, (0, 1, 0)))


@on("simulator", "numpy", "torch_gpu")
def test_codebooks(target):
    (ids, weights), x = routed(6), small((6, 64), 0)
    coded = [gs.quantize(target.input(w.reshape(-1, 64)), bits=4) for w in layer(n=64, k=64)]
    dense = [q.dequantize(BF16).reshape(G, 64, 64) for q in coded]
    x, ids, weights = map(target.input, (x, ids, weights))
    found, wanted = (gs.moe(x, (g, u), d, ids, weights, epilogue=gated) for g, u, d in (coded, dense))
    np.testing.assert_allclose(target.read(found).astype(F32), target.read(wanted).astype(F32), 0.02, 0.02)
    assert abs(target.read(found).astype(F32)).max() > 4


@on("torch_cpu", "torch_gpu")
def test_a_repeated_call_sees_new_arrays_and_numbers(target):
    gate, _, down = layer()
    for seed, limit in enumerate((1.0, 0.5, 2.0)):
        (ids, weights), x, up = routed(6, seed=seed), small((6, K), seed), small((G, N), seed)
        factors, out, shared = target.input(up), target.output((6, K), F32), target.input(gate)
        version = out._version
        gs.moe(
            target.input(x), (shared, shared), *map(target.input, (down, ids, weights)), out=out,
            epilogue=lambda g, _, y=factors, z=limit: gs.relu(g) * gs.per_group(y) * z,
        )  # fmt: skip
        target.check(out, limit * expected(x, gate, 0 * gate, down, ids, weights, (0, up, 0)))
        assert out._version > version
    with pytest.raises(ValueError, match="same first axes"):
        gs.moe(target.input(x), shared, *map(target.input, (down, ids, weights[:, :2])))


@on("torch_cpu", "torch_gpu")
def test_a_repeated_call_follows_gradients_and_autocast(target):
    torch, (floats, ids) = target.torch, tensors(target, target.torch.float32)
    for _ in range(2):
        assert not ours(*[x.detach() for x in floats], ids).requires_grad
        assert_same_gradients(target, ours, floats, ids, 1e-4)
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(ids.device.type, dtype):
                assert gs.moe(floats[0], floats[1], floats[3], ids, floats[4]).dtype == dtype


def test_an_error_points_at_the_line_that_reads_a_bad_array():
    (ids, weights), x, (gate, _, down), wide = routed(6), small((6, K), 0), layer(), np.ones(N + 1, F32)
    with pytest.raises(ValueError, match=r"used at .*acc \* wide"):
        gs.moe(x, gate, down, ids, weights, epilogue=lambda acc: acc * wide)


def test_bad_arguments_are_refused():
    (ids, weights), x, (gate, up, down) = routed(6), small((6, K), 0), layer()
    rows, both, gains = np.ones((6, 1), F32), np.concatenate([gate, up], 1), np.ones(G, F32)
    by_expert = lambda g, u: g * u * gs.per_group(gains)  # noqa: E731
    for error, words, given, keywords in [
        (TypeError, "int32 or int64", (x, gate, down, weights, ids), {}),
        (TypeError, "need an epilogue", (x, (gate, up), down, ids, weights), {}),
        (ValueError, "same first axes", (x[1:], gate, down, ids, weights), {}),
        (ValueError, r"must have the shape \(5, 24, 40\)", (x, down, down, ids, weights), {}),
        (ValueError, "down_bias must", (x, gate, down, ids, weights), {"down_bias": np.ones(K)}),
        (TypeError, "bias must be an array", (x, gate, down, ids, weights), {"bias": [1.0]}),
        (TypeError, "x must be an array", (x.tolist(), gate, down, ids, weights), {}),
        (TypeError, "experts must be an array", (x, gate, down, ids.tolist(), weights), {}),
        (TypeError, "can't be a list", (x, [gate, up], down, ids, weights), {}),
        (TypeError, "one value", (x, gate, down, ids, weights), {"epilogue": lambda a: (a, a)}),
        (TypeError, "elementwise", (x, gate, down, ids, weights), {"epilogue": lambda a: gs.sum(a, axis=-1)}),
        (ValueError, "sorted order", (x, gate, down, ids, weights), {"epilogue": lambda a: a * rows}),
        (ValueError, "'halves' or", (x, gate, down, ids, weights), {"split": True}),
        (
            ValueError,
            "one first weight",
            (x, (gate, up), down, ids, weights),
            {"split": "halves", "epilogue": gated},
        ),
        (ValueError, r"\(5, 48, 40\)", (x, gate, down, ids, weights), {"split": "halves", "epilogue": gated}),
        (TypeError, "need an epilogue", (x, both, down, ids, weights), {"split": "halves"}),
        (
            ValueError,
            "24 columns",
            (x, both, down, ids, weights),
            {"split": "halves", "epilogue": lambda g, u: g * u * gains},
        ),
        (TypeError, "per_group", (x, both, down, ids, weights), {"split": "halves", "epilogue": by_expert}),
        (TypeError, "real numbers", (x, gate.astype(np.complex64), down, ids, weights), {}),
        (TypeError, "batch_invariant", (x, gate, down, ids, weights), {"batch_invariant": 0}),
        (ValueError, "max_sms", (x, gate, down, ids, weights), {"max_sms": 0}),
    ]:
        with pytest.raises(error, match=words):
            gs.moe(*given, **keywords)


@on("simulator", "numpy", "torch_gpu", "cupy_gpu")
@pytest.mark.parametrize(
    ("groups", "top", "renormalize", "dtype"),
    [(70, 8, True, BF16), (33, 32, False, F16), (40, 3, False, F32), (1, 1, True, BF16)],
)
def test_route_takes_the_largest_logits_and_their_softmax(target, groups, top, renormalize, dtype):
    logits = (integers((2, 3, groups), F32) / 2).astype(dtype)  # with many ties
    logits[0, 0, 1:], logits[0, 1] = -np.inf, np.resize([-0.0, 0.0], groups)
    experts, weights = map(target.result, gs.route(target.input(logits), top, renormalize=renormalize))
    assert_equal(experts, np.argsort(-logits.astype(F32), kind="stable")[..., :top])
    chosen = np.take_along_axis(terms := np.exp(logits.astype(np.float64)), experts, -1)
    np.testing.assert_allclose(
        weights, chosen / (chosen if renormalize else terms).sum(-1, keepdims=True), 1e-5
    )


@on("simulator", "numpy", "torch_gpu")
def test_a_nan_logit_is_chosen_and_shows_in_the_weights(target):
    experts, weights = map(target.result, gs.route(target.input(np.array([[1, -np.nan, np.inf]], F32)), 2))
    assert experts.tolist() == [[1, 2]]
    assert np.isnan(weights).all()
    with pytest.raises(ValueError, match="from 1 to 3"):
        gs.route(target.input(np.ones((1, 3), F32)), 4)


@on("torch_cpu", "torch_gpu")
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.exhaustive
def test_route_has_gradients_and_compiles(target, renormalize):
    torch, logits = target.torch, target.input(np.array([[0, 3, 1, 2]], F32)).requires_grad_()
    wanted = logits[:, [1, 3]].softmax(1) if renormalize else logits.softmax(1)[:, [1, 3]]
    compiled = torch.compile(
        lambda x: gs.route(x, 2, renormalize=renormalize), backend="aot_eager", fullgraph=True
    )
    torch.testing.assert_close(compiled(logits.detach())[1], wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x[0, 0], logits) for x in (compiled(logits)[1], wanted)))


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_gives_each_layer_its_own_routing():
    torch = pytest.importorskip("torch")
    gate, up, down = map(torch.from_numpy, layer(F32))

    def routed_layer(x):
        return gs.moe(x, (gate, up), down, *gs.route(x[:, :G], 2), epilogue=gated)

    xs = torch.from_numpy(small((7, 3, K), 0, F32))
    wanted = torch.stack([routed_layer(x) for x in xs.unbind(1)])
    torch.testing.assert_close(torch.vmap(routed_layer, 1)(xs), wanted)


@pytest.mark.exhaustive
def test_vmap_and_jacobians_with_one_routing():
    torch = pytest.importorskip("torch")
    gate, up, down, ids, weights, xs = map(
        torch.from_numpy, (*layer(F32), *routed(2), small((3, 2, K), 0, F32))
    )

    def run(x):
        return gs.moe(x, (gate[:, :, :4], up[:, :, :4]), down[:, :4], ids, weights, epilogue=gated)

    xs = xs[..., :4]
    assert torch.equal(torch.vmap(run)(xs), torch.stack([run(x) for x in xs]))
    wanted = torch.autograd.functional.jacobian(run, xs[0])
    assert wanted.any()
    assert torch.equal(torch.func.jacrev(run)(xs[0]), wanted)


def test_an_id_out_of_range_adds_nothing_to_the_gradient_of_a_split_epilogues_array():
    torch = pytest.importorskip("torch")
    x, both, down, gain = torch.ones(1, 4), torch.ones(1, 6, 4), torch.ones(1, 4, 3), torch.ones(3)
    routing = torch.tensor([[0, -1]]), torch.ones(1, 2)
    gain.requires_grad_()
    gs.moe(x, both, down, *routing, epilogue=lambda g, u: gain * g / u, split="halves").sum().backward()
    assert gain.grad.tolist() == [4, 4, 4]


def test_jax_runs_and_differentiates_a_layer():
    jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")
    floats, ids = tensors(Torch("cpu"), torch.float32)
    arrays = [jax.numpy.asarray(x.detach().numpy()) for x in (*floats, ids.int())]
    found = jax.jit(jax.grad(lambda *xs: (ours(*xs) ** 2).sum(), range(len(floats))))(*arrays)
    wanted = torch.autograd.grad(in_pytorch(*floats, ids).square().sum(), floats)
    for x, y in zip(found, wanted, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4 * y.abs().max())
    assert gs.route(jax.numpy.array([[0.0, 3, 1]]), 2)[0].tolist() == [[1, 2]]


def ours(x, gate, up, down, weights, bias, down_bias, ids):
    swiglu = lambda g, u: gs.silu(g) * u  # noqa: E731
    return gs.moe(x, (gate, up), down, ids, weights, epilogue=swiglu, bias=(bias, None), down_bias=down_bias)


def ours_in_one_stack(x, gate, up, down, weights, bias, down_bias, ids):
    import torch

    both, bias = (torch.stack(pair, 2).flatten(1, 2) for pair in ((gate, up), (bias, 0 * bias)))
    keywords = {"bias": bias, "down_bias": down_bias, "split": "alternate"}
    return gs.moe(x, both, down, ids, weights, epilogue=lambda g, u: gs.silu(g) * u, **keywords)


def in_pytorch(x, gate, up, down, weights, bias, down_bias, ids):
    weights, ids = weights * (ids >= 0), ids.clamp(min=0)
    g, u = ((w[ids] @ x[:, None, :, None])[..., 0] for w in (gate, up))
    hidden = (g + bias[ids]) * (g + bias[ids]).sigmoid() * u
    return (((down[ids] @ hidden[..., None])[..., 0] + down_bias[ids]) * weights[..., None]).sum(1)


def tensors(target, dtype, t=7, g=3, n=8, k=16):
    torch = target.torch
    rng, shapes = (
        torch.Generator().manual_seed(t),
        [(t, k), (g, n, k), (g, n, k), (g, k, n), (t, 2), (g, n), (g, k)],
    )
    floats = [(torch.randn(x, generator=rng) / 2).to(target.device, dtype).requires_grad_() for x in shapes]
    return floats, torch.randint(-1, g, (t, 2), generator=rng).to(target.device)


def assert_same_gradients(target, function, floats, ids, tolerance):
    torch, exact = target.torch, [x.detach().double().requires_grad_() for x in floats]
    results = function(*floats, ids), in_pytorch(*exact, ids)
    found, wanted = (
        (y, *torch.autograd.grad(y.square().sum(), xs))
        for y, xs in zip(results, (floats, exact), strict=True)
    )
    for x, y in zip(found, wanted, strict=True):
        assert (x - y).abs().max() < tolerance * y.abs().max()


@on("torch_cpu", "torch_simulator", "torch_gpu")
@pytest.mark.parametrize("function", [ours, ours_in_one_stack])
def test_gradients_reach_everything(target, function):
    floats, ids = tensors(target, target.torch.bfloat16)
    floats[4] = floats[4].float()
    assert_same_gradients(target, function, floats, ids, 0.03)


@on("torch_cpu", "torch_gpu")
@cases("ids", ROUTINGS)
@pytest.mark.parametrize("function", [ours, ours_in_one_stack])
def test_gradients_for_any_routing(target, ids, function):
    torch, (floats, _) = target.torch, tensors(target, target.torch.float32, t=len(ids), g=G)
    floats[4] = torch.full(ids.shape, 0.5, device=target.device, requires_grad=True)
    ids, known = (torch.from_numpy(x).to(target.device) for x in (ids, np.where(ids < G, ids, -1)))
    results = function(*floats, ids), in_pytorch(*floats, known)
    found, wanted = (torch.autograd.grad(y.square().sum(), floats) for y in results)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-2)


@on("torch_cpu", "torch_gpu")
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_its_dense_result_and_gradients(target, kind):
    torch, (ids, weights) = target.torch, routed(9, 2, 4)  # the last id is out of range
    coded, values = zip(*[quantized(target, kind, (3, 128, 128), seed=i) for i in range(3)], strict=True)
    x, ids, weights = (
        torch.as_tensor(y, device=target.device) for y in (small((9, 128), 0, F32), ids, weights)
    )
    leaves, found = (x.bfloat16().requires_grad_(), weights.requires_grad_()), []
    for gate, up, down in (coded, [torch.from_numpy(w).to(leaves[0]) for w in values]):
        y = gs.moe(leaves[0], (gate, up), down, ids, weights, epilogue=lambda g, u: g - 2 * u)
        found.append([z.float() for z in (y, *torch.autograd.grad(y.sum(), leaves))])
    for of_coded, of_dense in zip(*found, strict=True):
        assert torch.dist(of_coded, of_dense) < 0.01 * of_dense.norm()


@on("torch_cpu", "torch_gpu")
def test_a_repeated_backward_pass_is_replayed(target, monkeypatch):
    """The first product reads the offsets twice, and here its two stacks are one tensor at first."""
    floats, ids = tensors(target, target.torch.float32)
    ours(floats[0], floats[1], floats[1], *floats[3:], ids).square().sum().backward()
    assert_same_gradients(target, ours, floats, ids, 1e-4)
    monkeypatch.setattr("gemmsmith.frontends.torch.autograd.vjp", None)
    assert_same_gradients(target, ours, [(0.5 - x).detach().requires_grad_() for x in floats], ids, 1e-4)


@on("torch_cpu")
def test_second_derivatives_and_forward_mode(target):
    floats, ids = tensors(target, target.torch.float64, t=3, n=2, k=2)
    autograd, function = target.torch.autograd, lambda *xs: ours(*xs, ids)
    assert autograd.gradcheck(function, floats, check_forward_ad=True, fast_mode=True)
    assert autograd.gradgradcheck(function, floats, fast_mode=True)


@on("torch_cpu", "torch_gpu")
@pytest.mark.parametrize("function", [ours, pytest.param(ours_in_one_stack, marks=pytest.mark.exhaustive)])
def test_it_compiles_as_one_graph_for_any_number_of_tokens(target, function):
    torch = target.torch
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_gradients(target, compiled, *tensors(target, torch.float32), 1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_gradients(target, compiled, *tensors(target, torch.float32, t=11), 1e-4)


@on("torch_cpu")
def test_autocast_leaves_the_routing_weights_in_float32(target):
    torch = target.torch
    x, w, weights = torch.ones(1, 1), torch.ones(1, 1, 1), torch.tensor([[1 + 2**-12, -1]])
    with torch.autocast("cpu", torch.bfloat16):
        y = gs.moe(x, w, w, torch.zeros(1, 2, dtype=torch.int64), weights)
    assert (y.dtype, y.item()) == (torch.bfloat16, 2**-12)


@on_gpu
def test_a_graph_follows_new_routing(target):
    torch, x, stacks = target.torch, small((600, K), 0), layer()
    placed, gate, up, down, ids, weights = map(target.input, (x, *stacks, *routed(600)))
    run = lambda: gs.moe(placed, (gate, up), down, ids, weights, epilogue=gated, out_dtype=F32)  # noqa: E731
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run()
    for seed, groups in ((1, G + 2), (2, 1)):
        routing = routed(600, groups=groups, seed=seed)
        for tensor, values in zip((ids, weights), routing, strict=True):
            tensor.copy_(target.input(values))
        graph.replay()
        target.check(y, expected(x, *stacks, *routing))
