"""The layers follow PyTorch's setting for float32 products."""

import contextlib

import pytest
from support.targets import on

import gemmsmith as gs

torch = pytest.importorskip("torch")

import gemmsmith.torch as gt  # noqa: E402

FINE = 1 + 2**-15  # which TF32 rounds to 1
MATMUL = torch.backends.cuda.matmul
needs_newer_settings = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs fp32_precision")


@pytest.fixture(autouse=True)
def _with_default_settings():
    """An earlier test's `allow_tf32 = False` would override the generic setting, so reset first too."""
    reset_settings()
    yield
    reset_settings()


def reset_settings():
    torch.set_float32_matmul_precision("highest")
    if torch.__version__ >= "2.9":
        torch.backends.fp32_precision = MATMUL.fp32_precision = "none"
        torch.backends.mkldnn.matmul.fp32_precision = "none"


def identity(form="dense", device="cpu", **settings):
    eye = torch.eye(16)
    if form == "quantized":
        layer = gt.QuantizedLinear(gs.Codebook(eye.to(torch.uint8), [0, 1]), **settings)
    elif form == "sparse":
        layer = gt.SparseLinear(gs.BlockSparse.from_dense(eye, 16), **settings)
    else:
        layer = gt.Linear(16, 16, bias=False, **settings)
        layer.weight.data = eye.cfloat() if form == "complex" else eye
    return layer.to(device)


def values_through(layer, device="cpu", dtype=torch.float32):
    """What becomes of FINE in the forward pass and in the backward pass."""
    x = torch.full((4, 16), FINE, device=device, dtype=dtype, requires_grad=True)
    y = layer(x)
    (gradient,) = torch.autograd.grad(y, x, x.detach())
    return {*y.flatten().tolist()}, {*gradient.flatten().tolist()}


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("pass", FINE),
        ("torch.set_float32_matmul_precision('high')", 1),
        ("torch.set_float32_matmul_precision('medium')", 1),
        ("MATMUL.allow_tf32 = True", 1),
        ("MATMUL.allow_tf32 = True; MATMUL.allow_tf32 = False", FINE),
        pytest.param("MATMUL.fp32_precision = 'tf32'", 1, marks=needs_newer_settings),
        pytest.param("torch.backends.fp32_precision = 'tf32'", 1, marks=needs_newer_settings),
        pytest.param(
            "MATMUL.allow_tf32 = True; MATMUL.fp32_precision = 'ieee'", FINE, marks=needs_newer_settings
        ),
    ],
)
@on("torch_simulator", "torch_gpu")
def test_every_spelling_of_the_setting_counts(target, statements, expected):
    exec(statements)
    assert values_through(identity(device=target.device), target.device) == ({expected}, {expected})


@pytest.mark.parametrize(
    ("form", "settings", "expected"),
    [
        ("dense", {"batch_invariant": True}, 1),
        ("dense", {"epilogue": gs.relu}, 1),
        ("complex", {}, 1),
        ("quantized", {}, 1),
        ("sparse", {}, FINE),
    ],
)
@on("torch_simulator", "torch_gpu")
def test_every_layer_that_can_use_tf32_does(target, form, settings, expected):
    torch.set_float32_matmul_precision("high")
    layer, dtype = identity(form, target.device, **settings), torch.cfloat if form == "complex" else None
    assert values_through(layer, target.device, dtype) == ({expected}, {expected})


def test_the_cpu_and_autocast_are_as_in_pytorch():
    torch.set_float32_matmul_precision("high")
    assert values_through(identity()) == ({FINE}, {FINE})
    with gs.simulate("sm_90"), torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert identity()(torch.ones(4, 16)).dtype == torch.bfloat16


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["dense", "quantized"])
@pytest.mark.parametrize("newer", [False, pytest.param(True, marks=needs_newer_settings)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_layer_follows_a_change(device, newer, form):
    torch.compiler.reset()
    layer = torch.compile(identity(form, device), fullgraph=True, backend="aot_eager")
    with gs.simulate("sm_90") if device == "cpu" else contextlib.nullcontext():
        for allowed, expected in ((False, FINE), (True, 1), (False, FINE)):
            if newer:
                MATMUL.fp32_precision = "tf32" if allowed else "ieee"
            else:
                MATMUL.allow_tf32 = allowed
            assert values_through(layer, device) == ({expected}, {expected})
