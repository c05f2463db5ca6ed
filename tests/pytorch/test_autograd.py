"""Gradients, against finite differences and against PyTorch's own."""

import contextlib
import threading

import pytest
from support.targets import on

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.gradients import CASES, assert_follows, mlp, plain_mlp, randoms, with_gradients  # noqa: E402
from torch.nn import functional as f  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

BF16 = 2**-6  # a few roundings, of the largest element
SMALL = [(3, 4), (4, 5)]
on_kernels = on("torch_simulator", "torch_gpu")


@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(name):
    ours, theirs, shapes = CASES[name]
    assert_follows(ours, theirs, randoms(shapes), 1e-12)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives_by_differences(name):
    ours, _, shapes = CASES[name]
    assert torch.autograd.gradcheck(ours, randoms(shapes), fast_mode=True)
    if not name.startswith("grouped"):
        has_zeros = name in ("zero alpha", "unused output")  # the fast mode miscounts constant gradients
        assert torch.autograd.gradgradcheck(ours, randoms(shapes), fast_mode=not has_zeros)


@pytest.mark.parametrize("name", ["gemm", "gelu", "transforms", "einsum's epilogue", "grouped epilogue"])
def test_each_input_alone(name):
    ours, theirs, shapes = CASES[name]
    inputs = [x.detach() for x in randoms(shapes)]
    for i, x in enumerate(randoms(shapes)):
        alone = (lambda y, g=g, i=i: g(*inputs[:i], y, *inputs[i + 1 :]) for g in (ours, theirs))
        assert_follows(*alone, [x], 1e-12)


@on_kernels
@pytest.mark.parametrize(
    "name",
    [
        "gelu",
        *(
            pytest.param(x, marks=pytest.mark.exhaustive)
            for x in ("transforms", "broadcast", "einsum", "grouped epilogue")
        ),
    ],
)
def test_on_our_kernels(target, name):
    ours, theirs, shapes = CASES[name]
    assert_follows(ours, theirs, randoms(shapes, torch.bfloat16, target.device), BF16)


@on_kernels
def test_an_mlp_takes_one_pass_beside_its_products(target):
    inputs = randoms([(72, 64), (128, 64), (128, 64), (64, 128)], torch.bfloat16, target.device)
    y, *gradients = assert_follows(mlp, plain_mlp, inputs, BF16)
    assert all(x.is_contiguous() for x in gradients)
    with torch.no_grad():
        assert torch.equal(y, mlp(*inputs))
    if target.simulator:
        y = mlp(*inputs)
        target.simulator.launches.clear()
        y.backward(torch.ones_like(y))
        names = [x.name for x in target.simulator.launches]
        assert (len(names), names.count("elementwise")) == (7, 1)


def test_the_simulator_follows_a_backward_pass_to_another_thread():
    with gs.simulate("sm_90") as simulator:
        y = gs.matmul(*randoms([(8, 8), (8, 8)], torch.bfloat16))
    before = len(simulator.launches)
    thread = threading.Thread(target=y.backward, args=(torch.ones_like(y),))
    thread.start()
    thread.join()
    assert len(simulator.launches) == before + 2


def test_only_what_is_read_is_saved():
    x, w, bias = randoms([(3, 4), (5, 4), (5,)])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        gs.linear(x, w.detach(), bias, epilogue=lambda acc: 2 * acc + bias)
    assert saved == [(5, 4)]


def test_a_kink_is_where_the_forward_pass_had_it():
    x = torch.tensor([[1, 2**-10]], dtype=torch.bfloat16)  # a sum of both rounds to 1
    w = torch.tensor([[1, 1], [1, 0], [1, -1]], dtype=torch.bfloat16)
    bias = torch.full((3,), -1.0, dtype=torch.bfloat16, requires_grad=True)
    gs.linear(x, w, bias, epilogue=gs.relu).sum().backward()
    assert bias.grad.tolist() == [1, 0, 0]


@on("torch_cpu", "torch_simulator", "torch_gpu")
@pytest.mark.parametrize(
    "keywords",
    [
        {"epilogue": gs.log, "out_dtype": torch.float32},
        {"epilogue": lambda acc: gs.cast(gs.log(acc), "float32")},
    ],
    ids=["out_dtype", "cast"],
)
def test_a_wide_result_keeps_sums_that_float16_cannot_hold(target, keywords):
    a = torch.full((8, 8), 128.0, dtype=torch.float16, device=target.device, requires_grad=True)
    y = gs.matmul(a, a.detach(), **keywords)  # each sum is 2 ** 17
    y.backward(torch.full_like(y, 1024))
    assert a.grad.tolist() == [[8] * 8] * 8


@pytest.mark.exhaustive
@on_kernels
def test_quick_activations_keep_their_slopes(target):
    def ours(x):
        one = torch.eye(16).to(x)
        return gs.matmul(
            x, one, epilogue=lambda v: (gs.silu(v), gs.sigmoid(v), gs.gelu(v, approximate="tanh"))
        )

    x = torch.linspace(-12, 12, 512).view(32, 16).to(target.device, torch.float16).requires_grad_()
    assert_follows(ours, lambda v: (f.silu(v), v.sigmoid(), f.gelu(v, approximate="tanh")), [x], 2**-10)


@on_kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_element_of_gelus_slope_is_within_a_rounding(target, dtype):
    x = torch.linspace(-12, 12, 512).view(32, 16).to(target.device, dtype).requires_grad_()
    exact = x.detach().double().requires_grad_()
    gs.matmul(x, torch.eye(16).to(x).detach(), epilogue=gs.gelu).sum().backward()
    f.gelu(exact).sum().backward()
    # The slope is the sum of two terms that cancel near -0.75, so the bound is on their magnitudes.
    v = exact.detach()
    terms = torch.special.ndtr(v) + (exact.grad - torch.special.ndtr(v)).abs()
    bound = 2**-10 * terms + 2**-24 if dtype == torch.float16 else (8 + 2 * v * v) * 2**-23 * terms + 2**-48
    assert ((x.grad - exact.grad).abs() <= bound).all()


@on("torch_cpu", "torch_gpu", "torch_simulator")
def test_through_a_codebook_and_to_sparse_blocks(target):
    x, w = randoms([(2, 4, 40), (56, 40)], torch.bfloat16, target.device)
    mask = torch.arange(12).view(4, 3) % 5 < 2
    coded, sparse = gs.quantize(w.detach(), group=None), gs.BlockSparse.from_dense(w, 16, mask)
    dense = coded.dequantize().double()
    assert_follows(lambda x: gs.linear(x, coded), lambda x: f.linear(x, dense), [x], BF16)

    def filled(values):
        blocks = values.new_zeros(4, 3, 16, 16).index_put((mask.to(x.device),), values)
        return blocks.transpose(1, 2).reshape(64, 48)[:56, :40]

    values = sparse.values.requires_grad_()
    assert_follows(lambda x, _: gs.linear(x, sparse), lambda x, v: f.linear(x, filled(v)), [x, values], BF16)
    if target.simulator is None:
        assert_follows(lambda x, _: gs.matmul(sparse, x.mT), lambda x, v: filled(v) @ x.mT, [x, values], BF16)


@on("torch_cpu", "torch_gpu", "torch_simulator")
def test_through_a_transformed_codebook(target):
    x, w, s = randoms([(4, 32), (16, 32), (16, 1)], torch.bfloat16, target.device)
    coded = gs.quantize(w.detach(), group=None)
    dense = coded.dequantize().double()
    assert_follows(
        lambda x: gs.linear(x, coded, transform_b=gs.relu), lambda x: x @ dense.relu().T, [x], BF16
    )
    if target.simulator is None:
        assert_follows(
            lambda x, s: gs.matmul(coded, x.T, transform_a=lambda v: v * s),
            lambda x, s: (dense * s) @ x.T,
            [x, s],
            BF16,
        )


def test_a_layouts_index_is_that_of_the_forward_pass():
    table, w = randoms([(6, 4), (4, 5)])
    table, picks = table.detach(), [torch.tensor([[0], [2], [5]]), torch.tensor([[1], [1], [3]])]

    def ours(w):
        results = []
        for rows in picks:
            gathered = gs.Layout(table, (3, 4), lambda i, j: (rows, j))  # noqa: B023
            results.append(gs.matmul(gathered, w))
        return torch.cat(results)

    assert_follows(ours, lambda w: table[torch.cat(picks)[:, 0]] @ w, [w], 1e-12)
    loss = ours(w).sum()
    picks[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_sparse_blocks_beside_a_layout():
    x, w = randoms([(3, 32), (16, 32)], torch.float32)
    sparse, x = gs.BlockSparse.from_dense(w, 16), x.detach()
    inputs, turned = [sparse.values.requires_grad_()], gs.Layout(x, (32, 3), lambda i, j: (j, i))
    torch.testing.assert_close(
        with_gradients(lambda _: gs.matmul(sparse, turned), inputs),
        with_gradients(lambda _: gs.matmul(sparse, x.T), inputs),
    )


def test_another_librarys_array_is_named():
    a, b = randoms(SMALL)
    bias = b.detach().numpy()[0]
    with pytest.raises(TypeError, match="one library"):
        gs.matmul(a, b, epilogue=lambda acc: acc + bias)


def test_sparse_blocks_in_several_strips(monkeypatch):
    x, w = randoms([(5, 48), (64, 48)], torch.float32)
    sparse = gs.BlockSparse.from_dense(w, 16, torch.arange(12).view(4, 3) % 5 == 1)
    inputs = [sparse.values.requires_grad_()]
    whole = with_gradients(lambda _: gs.linear(x, sparse), inputs)
    monkeypatch.setattr("gemmsmith.autodiff.gradients._LEAST_STRIP", 1)
    torch.testing.assert_close(with_gradients(lambda _: gs.linear(x, sparse), inputs), whole)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_the_scales_of_narrow_operands(dtype):
    a, b = ((4 * x.detach()).to(dtype) for x in randoms([(3, 16), (16, 5)], torch.float32))

    def ours(s, t):
        if dtype == torch.int8:
            return gs.matmul(a, b, epilogue=lambda acc: acc * s[:, None] * t)
        return gs.matmul(a, b, scale_a=s, scale_b=t)

    inputs = randoms([(3,), (5,)], torch.float32)
    assert_follows(ours, lambda s, t: a.double() @ b.double() * s[:, None] * t, inputs, BF16)


def test_through_a_transform_that_decodes_integers():
    codes = torch.arange(20, dtype=torch.int8).view(4, 5)
    assert_follows(
        lambda x, s: gs.matmul(x, codes, transform_b=lambda v: ((v & 7) - 3) * s),
        lambda x, s: x @ (((codes & 7) - 3) * s),
        randoms([(3, 4), (5,)], torch.float32),
        1e-6,
    )


def test_complex_products():
    a, b, s = (torch.randn(x, dtype=torch.complex128, requires_grad=True) for x in [*SMALL, (5,)])
    found = with_gradients(
        lambda a, b, s: gs.matmul(a, b.conj(), epilogue=lambda v: gs.sin(v * s) * 2j), [a, b, s]
    )
    torch.testing.assert_close(
        found, with_gradients(lambda a, b, s: (a @ b.conj() * s).sin() * 2j, [a, b, s])
    )


def test_a_plan():
    inputs = randoms([*SMALL, (5,)])
    for examples in (inputs, [x.detach() for x in inputs]):
        run = gs.plan(*examples, epilogue=lambda acc, bias: gs.tanh(acc + bias))
        assert_follows(run, lambda a, b, bias: torch.tanh(a @ b + bias), inputs, 1e-12)


def test_checkpointing_and_a_retained_graph():
    inputs = randoms(CASES["mlp"][2])
    assert_follows(lambda *xs: checkpoint(mlp, *xs, use_reentrant=False), plain_mlp, inputs, 1e-12)
    loss = mlp(*inputs).sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), first, rtol=0, atol=0)


def test_changes_in_place():
    a, b = randoms(SMALL)
    assert_follows(
        lambda a, b: gs.einsum("ij,jk->ki", a, b).relu_(), lambda a, b: (a @ b).T.relu(), [a, b], 1e-12
    )
    weight = b.detach()
    y = gs.matmul(a, weight)
    gs.matmul(torch.eye(4).double(), weight.clone(), out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on("torch_cpu", "torch_gpu")
def test_autocast_and_inference_mode(target):
    ours, theirs, shapes = CASES["gelu"]
    inputs = randoms(shapes, torch.float32, target.device)
    autocast = torch.autocast(target.device, torch.bfloat16)
    y, *gradients = assert_follows(autocast(ours), theirs, inputs, BF16)
    assert {x.dtype for x in (y, *gradients)} == {torch.float32}  # as the residual is
    with torch.inference_mode(), autocast:
        assert torch.equal(ours(*inputs), y)
        assert gs.einsum("ij,kj->ik", *inputs[:2]).dtype == torch.bfloat16


@on("torch_gpu")
def test_a_cuda_graph_of_both_passes(target):
    inputs = randoms([(72, 64), (128, 64), (128, 64), (64, 128)], torch.bfloat16, "cuda")
    graphed = torch.cuda.make_graphed_callables(
        mlp, tuple(torch.zeros_like(x).requires_grad_() for x in inputs)
    )
    torch.testing.assert_close(with_gradients(graphed, inputs), with_gradients(mlp, inputs), rtol=0, atol=0)


REFUSED = {
    "`out=`": lambda a, b: gs.matmul(a, b, out=torch.empty(3, 5)),
    "semiring": lambda a, b: gs.matmul(a, b, operator=gs.BOOLEAN),
    "operator": lambda a, b: gs.matmul(a, b, operator=gs.Operator(lambda sums, a, b: None)),
    "tile epilogue": lambda a, b: gs.matmul(a, b, tile_epilogue=gs.TileEpilogue(lambda tile: None)),
    "integers": lambda a, b: gs.matmul(a, b, out_dtype="int32"),
    "Layout": lambda a, b: gs.matmul(gs.Layout(a, (3, 4), lambda i, j: (i, j)), b),
    "Diagonal": lambda a, b: gs.matmul(a.detach(), gs.Diagonal(b[:, 0])),
    "`absolute`": lambda a, b: gs.matmul(a * 1j, b * 1j, epilogue=abs),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_has_no_derivative(cause):
    with pytest.raises(NotImplementedError, match=f"can't differentiate.*{cause}"):
        REFUSED[cause](*randoms(SMALL, torch.float32))


@pytest.mark.parametrize("rows", [(3, 3), (1, 3), (3,)])
@pytest.mark.parametrize("where", ["epilogue", "transform"])
def test_gradients_share_no_memory(where, rows):
    """Autograd keeps a gradient as `.grad`, and adds the next one to it in place."""
    x, shape = torch.randn(*rows), rows[-1:] if where == "epilogue" and rows[0] == 1 else rows
    w = torch.randn(3, 3, requires_grad=True)
    p, q = (torch.randn(shape if where == "epilogue" else (3, 3), requires_grad=True) for _ in range(2))
    cotangent = torch.ones(rows)
    if where == "epilogue":
        expected, keywords = x @ w.T + p + q, {"epilogue": lambda acc: acc + p + q}
    else:
        expected, keywords = x @ (w + p + q).T, {"transform_b": lambda v: v + p + q}
    for _ in range(2):
        gs.linear(x, w, **keywords).backward(cotangent)
    assert (cotangent == 1).all()
    for y, once in zip((w, p, q), torch.autograd.grad(expected, (w, p, q), cotangent), strict=True):
        torch.testing.assert_close(y.grad, 2 * once)


@pytest.mark.parametrize("is_simulated", [False, True])
def test_repeated_backward_passes_follow_each_cotangents_strides_and_alignment(is_simulated):
    random = torch.Generator().manual_seed(0)

    def whole(*shape):
        return torch.randint(-3, 4, shape, generator=random).float()

    cotangents = [
        lambda: whole(2, 3, 8),
        lambda: whole(3, 2, 8).transpose(0, 1),
        lambda: whole(8).expand(2, 3, 8),
        lambda: whole(49)[1:].view(2, 3, 8),
    ]
    with gs.simulate() if is_simulated else contextlib.nullcontext():
        for make in cotangents * 2:
            for epilogue in (None, lambda y: y * y):
                inputs = [whole(*shape).requires_grad_() for shape in ((2, 3, 4), (8, 4), (8,))]
                cotangent, y = make(), torch.nn.functional.linear(*inputs)
                expected = torch.autograd.grad(epilogue(y) if epilogue else y, inputs, cotangent)
                found = torch.autograd.grad(gs.linear(*inputs, epilogue=epilogue), inputs, cotangent)
                torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("most_summed", "is_ours"), [(2**22, False), (100, True)])
def test_a_large_bias_gradient_is_summed_by_a_product(most_summed, is_ours, monkeypatch):
    monkeypatch.setattr("gemmsmith.frontends.torch.direct_tape.DirectTape.most_summed", most_summed)
    x, w = torch.ones(2, 9, 16, dtype=torch.bfloat16), torch.ones(24, 16, dtype=torch.bfloat16)
    bias = torch.zeros(24, dtype=torch.bfloat16, requires_grad=True)
    cotangent = torch.randint(-2, 3, (2, 9, 24), generator=torch.Generator().manual_seed(0)).bfloat16()
    with gs.simulate() as sim:
        for _ in range(2):  # the second replays the first's tape
            y = gs.linear(x, w, bias)
            sim.launches.clear()
            assert torch.equal(torch.autograd.grad(y, bias, cotangent)[0], cotangent.sum((0, 1)))
            assert bool(sim.launches) == is_ours
