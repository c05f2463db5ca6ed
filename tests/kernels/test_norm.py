"""The kernel for an RMS norm or a layer norm, which converted models use on Hopper."""

import pytest
from support.compiling import complaints
from support.targets import on

from gemmsmith import lang
from gemmsmith.kernels.copies import norm

torch = pytest.importorskip("torch")

from gemmsmith.torch.fusion.norms import by_our_kernel  # noqa: E402


@on("torch_simulator", "torch_gpu")
@pytest.mark.parametrize(
    ("shape", "dtype", "offset"),
    [
        ((1, 8), "bfloat16", 0.0),
        ((3, 13, 136), "float16", 1.0),
        ((5, 1100), "float32", 0.0),
        ((2, 4096 + 8), "bfloat16", 1.0),
    ],
)
def test_each_element_is_within_one_rounding(target, shape, dtype, offset):
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    x, weight = torch.randn(shape).to(target.device, dtype), torch.randn(shape[-1]).to(target.device, dtype)
    for scale in (1e-3, 100):  # the second call repeats the plan, and its squares overflow float16
        given = (x * scale).double()
        expected = given * (given.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * (offset + weight.double())
        found = by_our_kernel(x * scale, weight, 1e-5, offset)
        assert found.dtype == dtype
        torch.testing.assert_close(
            found.double(), expected, rtol=torch.finfo(dtype).eps / 2 + 1e-6, atol=1e-7
        )


@on("torch_simulator", "torch_gpu")
@pytest.mark.parametrize(("shape", "dtype"), [((3, 13, 136), "bfloat16"), ((5, 1100), "float32")])
def test_a_layer_norm_keeps_its_digits_far_from_zero(target, shape, dtype):
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    x = (torch.randn(shape) + 50).to(target.device, dtype)
    weight, bias = torch.randn(2, shape[-1]).to(target.device, dtype)
    expected = torch.nn.functional.layer_norm(x.double(), shape[-1:], weight.double(), bias.double())
    found = by_our_kernel(x, weight, 1e-5, 0.0, bias).double()
    torch.testing.assert_close(found, expected, rtol=torch.finfo(dtype).eps / 2, atol=5e-5)


@on("torch_simulator", "torch_gpu")
def test_what_it_cannot_take_is_declined(target):
    x, weight = torch.ones(4, 64, device=target.device), torch.ones(64, device=target.device)
    assert torch.equal(by_our_kernel(x, weight, 0.0, 0.0), x)
    misaligned = torch.ones(4 * 64 + 1, device=target.device)[1:].view(4, 64)
    for other in (misaligned, x.T.contiguous().T, x.clone().requires_grad_(), x[:0], x.half()):
        assert by_our_kernel(other, weight, 0.0, 0.0) is None
    assert by_our_kernel(x[:, :6].contiguous(), weight[:6], 0.0, 0.0) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_layer_norm", [False, True])
def test_the_longest_row_compiles_cleanly(is_layer_norm):
    program = norm._program(lang.BF16, norm.MOST_ROW_BYTES // 2, norm.THREADS, is_layer_norm)
    assert not complaints(lang.to_cuda(program))
