"""PyTorch's own samples for its products, through gemmsmith, against PyTorch in double precision."""

import functools
import importlib

import pytest
from support.targets import on

import gemmsmith as gs

torch = pytest.importorskip("torch")
gt = pytest.importorskip("gemmsmith.torch")

OURS = {
    "matmul": gs.matmul,
    "mm": gs.matmul,
    "bmm": gs.matmul,
    "addmm": lambda c, a, b, alpha=1, beta=1: gs.gemm(a, b, c, alpha=alpha, beta=beta),
    "nn.functional.linear": gs.linear,
}
DTYPES = "bfloat16", "float16", "float32", "float64", "complex64"
every_operator = pytest.mark.parametrize("name", OURS)


@functools.cache
def operators():
    pytest.importorskip("expecttest")
    # The import forbids setting PyTorch's global flags, which other tests do.
    with torch.backends.__allow_nonbracketed_mutation():
        return importlib.import_module("torch.testing._internal.common_methods_invocations").op_db


def samples(name, dtype, device, with_gradients):
    variants = [x for x in operators() if x.name == name and x.variant_test_name in ("", "decomposed")]
    found = [
        (x.op, s) for x in variants for s in x.sample_inputs(device, dtype, requires_grad=with_gradients)
    ]
    assert found
    return found


def wide(x):
    return x.detach().cpu().to(torch.complex128 if x.is_complex() else torch.float64).resolve_conj()


def results_of(function, inputs, keywords, cotangent):
    """The result, and with a cotangent the inputs' gradients."""
    leaves = [x.detach().requires_grad_(cotangent is not None) for x in inputs]
    result = function(*leaves, **keywords)
    return [result] if cotangent is None else [result, *torch.autograd.grad(result, leaves, cotangent)]


def check(name, dtype, device, kernel_calls, with_gradients, *, is_enabled=False):
    """`kernel_calls` is None where NumPy multiplies."""
    dtype = getattr(torch, dtype)
    eps, sums_eps = torch.finfo(dtype).eps, torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for theirs, sample in samples(name, dtype, device, with_gradients):
        inputs, keywords = [sample.input, *sample.args], sample.kwargs
        cotangent = of_values = of_sizes = None
        if with_gradients:
            cotangent = torch.randn(theirs(*map(wide, inputs), **keywords).shape).to(device, dtype)
            cotangent = cotangent * (0.5 - 1j) if dtype.is_complex else cotangent
            of_values, of_sizes = wide(cotangent), wide(cotangent).abs()
        references = results_of(theirs, map(wide, inputs), keywords, of_values)
        positive = {key: abs(x) for key, x in keywords.items()}
        sizes = results_of(theirs, [wide(x).abs() for x in inputs], positive, of_sizes)

        before = len(kernel_calls or ())
        with gt.enable(is_enabled):
            results = results_of(theirs if is_enabled else OURS[name], inputs, keywords, cotangent)
        is_left = is_enabled and (keywords.get("alpha") == 0 or complex in map(type, keywords.values()))
        if kernel_calls is not None and all(x.numel() for x in inputs) and not is_left:
            assert len(kernel_calls) - before >= (3 if with_gradients else 1), sample
        terms = max(x.numel() for x in inputs) if with_gradients else inputs["add" in name].shape[-1]
        for i, (result, reference, size) in enumerate(zip(results, references, sizes, strict=True)):
            assert (result.dtype, result.shape, result.device.type) == (dtype, reference.shape, device), (
                sample
            )
            # A gradient is also rounded after its scaling by alpha, and before its sum over a broadcast.
            rounding = 1.5 * eps * size if i else eps / 2 * reference.abs()
            allowed = rounding + (terms + 8) * sums_eps * size + torch.finfo(dtype).smallest_normal * eps
            assert ((wide(result) - reference).abs() <= allowed).all(), (i, sample)


@pytest.mark.gpu
@pytest.mark.timeout(120)
@every_operator
@pytest.mark.parametrize("dtype", DTYPES)
def test_samples_on_the_gpu(name, dtype, kernel_calls):
    check(name, dtype, "cuda", kernel_calls, with_gradients=False)


@pytest.mark.gpu
@pytest.mark.timeout(120)
@every_operator
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_gradients_on_the_gpu(name, dtype, kernel_calls):
    check(name, dtype, "cuda", kernel_calls, with_gradients=True)


@pytest.mark.exhaustive
@every_operator
@pytest.mark.parametrize("dtype", DTYPES)
def test_samples_and_gradients_on_the_cpu(name, dtype):
    for with_gradients in (False, True):
        check(name, dtype, "cpu", None, with_gradients)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "dtype", "with_gradients"),
    [
        ("matmul", "float32", False),
        ("mm", "complex64", False),
        ("mm", "bfloat16", True),
        ("bmm", "float64", False),
        ("addmm", "float16", False),
        ("nn.functional.linear", "bfloat16", False),
    ],
)
def test_samples_in_the_simulator(name, dtype, with_gradients, kernel_calls):
    with gs.simulate(multiprocessors=4) as simulator:
        check(name, dtype, "cpu", kernel_calls, with_gradients)
    assert simulator.launches


@pytest.mark.exhaustive
@on("torch_simulator", "torch_gpu")
@pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "baddbmm"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_samples_under_enable(target, name, dtype, kernel_calls):
    check(name, dtype, target.device, kernel_calls, dtype in ("bfloat16", "complex64"), is_enabled=True)
