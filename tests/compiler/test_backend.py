"""`torch.compile(backend="gemmsmith")`: what it fuses, what it leaves, and that the results stay right."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as f  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402
from gemmsmith.arrays import CPU  # noqa: E402
from gemmsmith.runtime.context import backend_for, current, forget_plans  # noqa: E402
from gemmsmith.torch.compiler import backend  # noqa: E402
from gemmsmith.torch.compiler.fusion import FusionPass  # noqa: E402
from gemmsmith.torch.compiler.plans import programs_of  # noqa: E402
from gemmsmith.torch.compiler.tables import store_tables  # noqa: E402

ROOT = Path(__file__).parents[2]
X, W, NARROW, BIAS = (2, 12, 32), (48, 32), (16, 32), (48,)


def tensors(device, shapes, *, requires_grad=False):
    return [
        (torch.randn(shape, device=device) / 4).bfloat16().requires_grad_(requires_grad) for shape in shapes
    ]


def results_of(function, inputs, *, gradients):
    found = function(*inputs)
    found = list(found) if isinstance(found, tuple) else [found]
    if not gradients:
        return found
    weights = [torch.linspace(-1, 2, x.numel(), device=x.device).reshape(x.shape) for x in found]
    loss = sum((x * weight).sum() for x, weight in zip(found, weights, strict=True))
    return found + list(torch.autograd.grad(loss, [x for x in inputs if x.requires_grad]))


def check(function, inputs, *, gradients=False, reference=None, **keywords):
    """Compare with float32 in eager mode, and return each call's products and folded operations."""
    wide = [
        x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs
    ]
    expected = results_of(reference or function, wide, gradients=gradients)
    with gt.fusions() as report, torch.set_grad_enabled(gradients):
        compiled = torch.compile(function, backend=backend, fullgraph=True, **keywords)
        found = results_of(compiled, inputs, gradients=gradients)
    for x, right in zip(found, expected, strict=True):
        assert x.shape == right.shape
        assert (x.float() - right.float()).norm() <= 0.02 * right.float().norm()
    return [(x.products, *x.folded) for x in report if x.is_ours]


def new_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def rms_norm(x):
    return (x.float() * x.float().pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)


def gated(x, gate, up, down):
    return x + f.linear(f.silu(f.linear(x, gate)) * f.linear(x, up), down)


def attention_inputs(x, q, k, v, bias):
    return f.linear(x, q, bias) * 0.125, f.linear(x, k), f.linear(x, v)


def residual_stream(x, first, second):
    h = x + f.linear(x, first)
    return h + f.linear(rms_norm(h), second)


def batched(a, b, mask):
    return torch.tanh(a @ b.mT / 4) + mask


GATED = [X, W, W, W[::-1]]
INFERENCE = {
    "bias and gelu": (lambda x, w, b: f.gelu(f.linear(x, w, b)), [X, W, BIAS], [(1, "gelu")]),
    "gelu by hand": (lambda x, w: new_gelu(f.linear(x, w)), [X, W], [(1, "gelu_tanh")]),
    "nearly gelu": (
        lambda x, w: f.linear(x, w).sigmoid().mul(1.702),
        [X, W],
        [(1, "sigmoid", "mul")],
    ),
    "gated": (gated, GATED, [(2, "silu", "mul"), (1, "add")]),
    "q, k and v": (attention_inputs, [X, W, NARROW, NARROW, BIAS], [(3, "mul")]),
    "a norm stays": (residual_stream, [X, (32, 32), (32, 32)], [(1, "add"), (1, "add")]),
    "rows and columns": (
        lambda x, w, r, c: torch.where(f.linear(x, w) > 10, 0.0, r.exp() * c),
        [X, W, (2, 12, 1), (1, 1, 48)],
        [(1, "gt", "exp", "mul", "where")],
    ),
    "alpha and beta": (
        lambda c, a, b: torch.addmm(c, a, b, alpha=2, beta=0.5),
        [(16, 32), (16, 48), W],
        [(1,)],
    ),
    "batches": (batched, [(2, 2, 16, 32), (2, 2, 8, 32), (16, 8)], [(1, "div", "tanh", "add")]),
    "positions stay": (lambda x, w, p: f.linear(x, w) + p, [X, W, (1, 12, 48)], [(1,)]),
    "its own transpose": (lambda a, b: (y := a @ b.T) + y.T, [W, W], [(1,)]),
    "its own maximum": (lambda a, b: (y := a @ b.T) - y.amax(-1, keepdim=True), [W, W], [(1,)]),
    "a later product": (lambda a, b, c: (a @ b.T) * (c @ b.T), [W, W, W], [(1,), (1, "mul")]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (i % 4 != 0)) for i, x in enumerate(INFERENCE)]
)
def test_inference(device, name):
    function, shapes, calls = INFERENCE[name]
    assert check(function, tensors(device, shapes)) == calls


def test_the_backward_graph_is_fused_too(device):
    calls = check(gated, tensors(device, GATED, requires_grad=True), gradients=True)
    assert calls[:2] == [(2, "silu", "mul"), (1, "add")]
    assert sum(x[0] for x in calls) == 9
    assert sum(len(x) > 1 for x in calls[2:]) == 3  # the activation's derivative, and two sums for x


@pytest.mark.exhaustive
def test_our_own_calls_are_merged_and_their_derivatives_folded(device):
    def ours(x, gate, up, down):
        return x + gs.linear(f.silu(gs.linear(x, gate)) * gs.linear(x, up, epilogue=gs.tanh), down)

    def theirs(x, gate, up, down):
        return x + f.linear(f.silu(f.linear(x, gate)) * f.linear(x, up).tanh(), down)

    assert check(ours, tensors(device, GATED), reference=theirs) == [(2, "silu", "mul"), (1, "add")]
    calls = check(ours, tensors(device, GATED, requires_grad=True), gradients=True, reference=theirs)
    assert any("a backward pass" in x for x in calls)


def llama_norm(h, gain):
    wide = h.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.01)).to(h.dtype)


def gemma_norm(h, gain):
    wide = h.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.01) * (1.0 + gain.float())).type_as(h)


NORMS = {
    "Llama's": (llama_norm, True),
    "Gemma's": (gemma_norm, True),
    "PyTorch's": (lambda h, gain: f.rms_norm(h, gain.shape, gain, 0.01), True),
    "the gain first": (lambda h, gain: h * gain * (h * h).mean(-1, keepdim=True).add(0.01).rsqrt(), True),
    "over the tokens": (lambda h, gain: h * h.pow(2).mean(1, keepdim=True).rsqrt() * gain, False),
    "of other values": (lambda h, gain: h * (h + 1).pow(2).mean(-1, keepdim=True).rsqrt() * gain, False),
    "fourth powers": (lambda h, gain: h * h.pow(4).mean(-1, keepdim=True).rsqrt() * gain, False),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (i > 0)) for i, x in enumerate(NORMS)]
)
def test_a_norm_between_two_products_is_ours(device, name):
    norm, is_ours = NORMS[name]

    def layers(x, first, gain, second):
        return f.linear(norm(x + f.linear(x, first), gain), second)

    assert check(layers, tensors(device, [X, (32, 32), (32,), W])) == [(1, "add"), (1,), *[(0,)] * is_ours]


@pytest.mark.exhaustive
def test_a_shared_table_of_sines_is_stored(device, monkeypatch):
    def rotated(x, w, angles):
        return f.linear(x, w).view(2, 12, 4, 12) * (angles.float().sin() * 2).to(x.dtype)[:, None]

    monkeypatch.setattr("gemmsmith.torch.compiler.tables._LEAST_ELEMENTS", 1)
    inputs, graphs = tensors(device, [X, W, (12, 12)]), []
    monkeypatch.setattr(
        "gemmsmith.torch.compiler.fusion.store_tables",
        lambda x: (store_tables(x), graphs.append(str(x.graph))),
    )
    check(rotated, inputs)
    assert graphs[0].count("force_stride_order.default") == 1


@pytest.mark.gpu
def test_a_product_that_would_copy_a_large_operand_stays_pytorchs(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    torch._dynamo.reset()
    a, b = torch.randn(2, 2048, 2048, device="cuda")
    with gt.fusions() as report:
        torch.compile(lambda: (a @ b.T, a.T @ b), backend=backend)()
    assert [x.is_ours for x in report] == [True, False]  # tf32 needs K to be the contiguous axis


def test_integer_sums_are_rounded_before_anything_is_folded(device):
    def squared(a):
        y = gs.linear(a, a, out_dtype=torch.float32)
        return y * y

    a = torch.full((16, 64), 100, dtype=torch.int8, device=device)
    torch.testing.assert_close(torch.compile(squared, backend=backend, fullgraph=True)(a), squared(a))


@pytest.mark.exhaustive
def test_quantized_layers_are_merged(device):
    layers = nn.ModuleList(nn.Linear(128, n, bias=False) for n in (64, 16, 16)).to(device, torch.bfloat16)
    x = torch.randn(3, 128).to(device, torch.bfloat16)
    gt.convert(layers, bits=4)

    def project(x):
        return [layer(x) for layer in layers]

    with gt.fusions() as report, torch.no_grad():
        torch.testing.assert_close(torch.compile(project, backend=backend, fullgraph=True)(x), project(x))
    assert str(report) == "1 x 3x(64, 16, 16)x128 bfloat16, 3 products in one call"


def test_dynamic_shapes_take_one_graph(device):
    _, *weights = tensors(device, GATED)
    compiled = torch.compile(gated, backend=backend, fullgraph=True, dynamic=True)
    with gt.fusions() as report:
        for shape in ((2, 5, 32), (3, 9, 32)):
            (x,) = tensors(device, [shape])
            torch.testing.assert_close(compiled(x, *weights), gated(x, *weights), atol=0.03, rtol=0.03)
    assert [(x.products, *x.folded) for x in report] == [(2, "silu", "mul"), (1, "add")]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_pass_foresees_the_kernels(device, dynamic, monkeypatch):
    foreseen, launched = set(), set()
    kind = type(backend_for(0 if device == "cuda" else CPU, current.get().simulator))
    bind = kind.bind

    def record(self, launches, *rest):
        launched.update(x.program for x in launches)
        return bind(self, launches, *rest)

    forget_plans()
    monkeypatch.setattr(kind, "bind", record)
    monkeypatch.setattr(
        "gemmsmith.torch.compiler.fusion.compile_kernels", lambda x: foreseen.update(programs_of(x))
    )
    check(gated, tensors(device, GATED), dynamic=dynamic)
    assert launched
    assert launched < foreseen if dynamic else launched == foreseen


def test_an_input_that_is_changed_in_place(device):
    def update(x, w, total):
        before = f.linear(x, w) + total
        total.mul_(2)
        return before, f.linear(x, w) * total

    x, w, total = tensors(device, [X, W, (2, 12, 48)])
    expected = update(x, w, doubled := total.clone())
    found = torch.compile(update, backend=backend, fullgraph=True)(x, w, total)
    torch.testing.assert_close((*found, total), (*expected, doubled), atol=0.02, rtol=0.02)


@pytest.mark.exhaustive
def test_under_autocast(device):
    def mixed(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return attention_inputs(*inputs)

    inputs = [x.float() for x in tensors(device, [X, W, NARROW, NARROW, BIAS])]
    assert check(mixed, inputs, reference=attention_inputs) == [(3, "mul")]


def fuse_small_losses(monkeypatch):
    monkeypatch.setattr("gemmsmith.api.cross_entropy_sizes.LossSizes.wins_compiled", lambda *_, **__: True)


def shifted(x, w, target):
    logits = f.linear(x, w).float()[..., :-1, :].contiguous()
    return f.cross_entropy(logits.view(-1, logits.size(-1)), target[:, 1:].flatten(), ignore_index=3)


def capped(x, w, target):
    logits = torch.tanh(x @ w.T / 2.0) * 2.0
    return f.cross_entropy(logits.transpose(1, 2), target, reduction="none", label_smoothing=0.1)


def returns_logits(x, w, target):
    logits = torch.tanh(f.linear(x, w) / 2.0) * 2.0
    return nn.CrossEntropyLoss()(logits.flatten(0, 1), target.flatten()), logits


def reads_logits(x, w, target):
    logits = f.linear(x, w)
    return f.cross_entropy(logits.flatten(0, 1), target.flatten()) + logits.square().mean()


def broadcast_bias(x, w, target):
    return f.cross_entropy(f.linear(x, w, w[None, :, 0]).flatten(0, 1), target.flatten())


def some_classes(x, w, target):
    return f.cross_entropy(f.linear(x, w)[..., :40].flatten(0, 1), target.flatten())


@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        (shifted, True),
        (capped, True),
        (returns_logits, True),
        (reads_logits, False),
        (broadcast_bias, False),
        (some_classes, False),
    ],
)
@pytest.mark.exhaustive
def test_cross_entropy(device, function, is_fused, monkeypatch):
    fuse_small_losses(monkeypatch)
    inputs = *tensors(device, [X, W], requires_grad=True), torch.randint(40, X[:2], device=device)
    assert ((1, "cross_entropy") in check(function, inputs, gradients=True)) == is_fused


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_loss_that_would_wait_for_the_host_is_fused_only_in_a_cuda_graph(mode):
    torch._dynamo.reset()
    (x, w), target = (
        tensors("cuda", [(2, 2048, 768), (32768, 768)], requires_grad=True),
        torch.randint(40, (2, 2048), device="cuda"),
    )
    expected = torch.autograd.grad(shifted(x, w, target), w)[0].float()
    compiled = torch.compile(shifted, backend=backend, mode=mode)
    with gt.fusions() as report:
        for _ in range(3):  # the third call replays the graph
            found = torch.autograd.grad(compiled(x, w, target), w)[0].float()
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert any("cross_entropy" in x.folded for x in report) == bool(mode)


def test_returned_logits_are_computed_when_read_and_from_that_steps_weight(device, monkeypatch):
    fuse_small_losses(monkeypatch)
    (x, w), target = tensors(device, [X, W]), torch.randint(40, X[:2], device=device)
    w = nn.Parameter(w)
    with torch.no_grad():
        w += 0.1  # as an earlier step's optimizer would
    expected = returns_logits(x, w, target)[1].detach()
    loss, logits = torch.compile(returns_logits, backend=backend, fullgraph=True)(x, w, target)
    loss.backward()
    torch.optim.SGD([w], lr=100).step()
    assert logits.value is None
    torch.testing.assert_close(logits.detach() + 0, expected, atol=0.02, rtol=0.02)


def test_operands_that_change_in_place_before_the_loss(device, monkeypatch):
    def changes_input(x, w, target):
        logits = f.linear(hidden := x * 2, w)
        f.relu(hidden, inplace=True)
        return f.cross_entropy(logits.flatten(0, 1), target.flatten()), hidden

    def changes_weight(x, w, target):
        loss, logits = returns_logits(x, w, target)
        f.relu(w, inplace=True)
        return loss, logits

    fuse_small_losses(monkeypatch)
    (x, w), target = tensors(device, [X, W]), torch.randint(40, X[:2], device=device)
    assert (1, "cross_entropy") in check(changes_input, [x, w, target])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):  # as with Inductor alone
        torch.compile(changes_weight, backend=backend, fullgraph=True)(x.requires_grad_(), w, target)


@pytest.mark.parametrize("architecture", [None, "sm_80"])
@pytest.mark.exhaustive
def test_off_hopper_the_products_stay_pytorchs(monkeypatch, architecture):
    from support.inductor import without_code_generation

    monkeypatch.setattr(torch._inductor, "compile", without_code_generation)
    torch._dynamo.reset()
    compiled, inputs = torch.compile(gated, backend=backend), tensors("cpu", GATED)
    with gt.fusions() as report, gs.simulate(architecture) if architecture else torch.no_grad():
        compiled(*inputs)
    assert [x.is_ours for x in report] == [False] * 3


def test_an_outer_product_that_is_not_ours_becomes_a_multiplication():
    inputs = torch.randn(2, 8, 1), torch.randn(2, 1, 5)
    graph = make_fx(lambda a, b: torch.bmm(a, b).cos(), tracing_mode="fake")(*inputs)
    FusionPass(None, None)(graph.graph)
    graph.recompile()
    assert "bmm.default" not in graph.code
    torch.testing.assert_close(graph(*inputs), torch.bmm(*inputs).cos())


@pytest.mark.gpu
def test_cuda_graphs():
    torch._dynamo.reset()
    compiled, inputs = torch.compile(gated, backend=backend, mode="reduce-overhead"), tensors("cuda", GATED)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        inputs[0].normal_(0, 0.25)
        torch.testing.assert_close(compiled(*inputs), gated(*inputs), atol=0.03, rtol=0.03)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


BY_NAME = """
import torch
from torch._dynamo.utils import counters


def loss(x, w, target):
    return torch.nn.functional.cross_entropy(gs.linear(torch.relu(x @ w), w), target)


compiled = torch.compile(loss, backend="gemmsmith")
import gemmsmith as gs

x, w, target = torch.ones(8, 16).bfloat16(), torch.eye(16).bfloat16().requires_grad_(), torch.arange(8)
with gs.simulate("sm_90") as simulator:
    found = torch.autograd.grad(compiled(x, w, target), w)
torch.testing.assert_close(found, torch.autograd.grad(loss(x, w, target), w), atol=0.005, rtol=0.02)
print(len(simulator.launches) > 0, counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.exhaustive
def test_the_entry_point_names_it_and_inductor_caches_it(tmp_path):
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (folder := tmp_path / "gemmsmith-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: gemmsmith\nVersion: 0\n")
    target = points["torch_dynamo_backends"]["gemmsmith"]
    (folder / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ngemmsmith = {target}\n")
    paths = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'src'}", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    outputs = [
        subprocess.check_output([sys.executable, "-c", BY_NAME], env=os.environ | paths) for _ in range(2)
    ]
    assert [x.split() for x in outputs] == [[b"True", b"0"], [b"True", b"1"]]
