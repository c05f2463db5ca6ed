"""`gt.enable()` runs PyTorch's own products on our kernels."""

import contextlib

import pytest
from support.processes import run_python
from support.targets import on

import gemmsmith as gs

torch = pytest.importorskip("torch")
gt = pytest.importorskip("gemmsmith.torch")

anywhere = on("torch_simulator", "torch_gpu")


def whole(*shape, dtype=torch.bfloat16, device="cpu"):
    random = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, generator=random).to(device, dtype)


CALLS = {
    "mm": lambda a, b, c: a[0] @ b[0],
    "bmm": lambda a, b, c: torch.bmm(a, b),
    "linear": lambda a, b, c: torch.nn.functional.linear(a, b[0].T, c[0, 0]),
    "addmm": lambda a, b, c: torch.addmm(c[0], a[0], b[0], alpha=2, beta=-0.5),
    "no_beta": lambda a, b, c: torch.baddbmm(c * torch.nan, a, b, alpha=0.5, beta=0),
    "einsum": lambda a, b, c: torch.einsum("bik,bkj->bji", a, b),
    "mm_out": lambda a, b, c: torch.mm(a[0], b[0], out=c.clone()[1]),
    "in_place": lambda a, b, c: c.clone().baddbmm_(a, b),
    "addmm_out": lambda a, b, c: torch.addmm(c[0], a[0], b[0], out=c[1].T.clone().T),
    "vmap": lambda a, b, c: torch.vmap(torch.mm)(a, b),
}


@anywhere
@pytest.mark.parametrize("name", CALLS)
def test_each_product_is_one_call_of_ours(target, name, kernel_calls):
    inputs = [whole(2, *x, device=target.device) for x in [(8, 16), (16, 24), (8, 24)]]
    expected = CALLS[name](*inputs)
    with gt.enable():
        found = CALLS[name](*inputs)
    assert len(kernel_calls) == 1
    assert found.stride() == expected.stride()
    assert torch.equal(found, expected)


@anywhere
def test_a_small_complex_product_is_ours_with_any_conjugates(target, kernel_calls):
    a, b = (torch.complex(*whole(2, 8, n, dtype=torch.float32, device=target.device)) for n in (8, 12))
    pairs = [(a, b), (a.conj(), b), (a, b.conj()), (a.mH, b.conj())]
    expected = [x @ y for x, y in pairs]
    with gt.enable():
        found = [x @ y for x, y in pairs]
        assert len(kernel_calls) == 4
        found.append(torch.mm(a, b, out=torch.empty_like(b).conj()))
        with pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False):
            found += [x @ y for x, y in pairs]
    torch.testing.assert_close(found, [*expected, expected[0], *expected], rtol=0, atol=0)


@anywhere
def test_products_that_differ_only_in_layout_get_their_own_plans(target):
    memory = whole(4, 16, 24, device=target.device)
    square = memory[0, :, :16]
    views = [square, square.T, memory[1, :, 1:17], square.contiguous(), memory[2, :1, :16].expand(16, 16)]
    pairs = [(a, b) for a in views for b in (square, square.T)] * 2
    expected = [a @ b for a, b in pairs]
    with gt.enable():
        assert all(map(torch.equal, [a @ b for a, b in pairs], expected))


@anywhere
def test_a_layer_trains_under_autocast(target, kernel_calls):
    layer, x = (
        torch.nn.Linear(16, 8, device=target.device),
        whole(8, 16, dtype=torch.float32, device=target.device),
    )
    layer.load_state_dict({"weight": whole(8, 16), "bias": whole(8)})

    def step():
        with torch.autocast(target.device, torch.bfloat16):
            y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, *layer.parameters()), y.sign())

    expected = step()
    with gt.enable():
        torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    assert [x.a.dtype.name for x in kernel_calls] == ["bfloat16"] * 3


@anywhere
def test_it_follows_the_tf32_setting(target, kernel_calls):
    x, before = whole(8, 8, dtype=torch.float32, device=target.device), torch.get_float32_matmul_precision()
    try:
        for setting in "highest", "high", "highest":
            torch.set_float32_matmul_precision(setting)
            with gt.enable():
                x @ x
    finally:
        torch.set_float32_matmul_precision(before)
    assert [x.precision for x in kernel_calls] == [None, "tf32", None]


def test_it_can_be_turned_on_and_off_in_any_order(kernel_calls):
    x = whole(8, 8)

    def is_ours():
        kernel_calls.clear()
        x @ x
        return bool(kernel_calls)

    gt.enable()
    try:
        assert not is_ours()
        with gs.simulate():
            assert is_ours()
            with gt.disable():
                assert not is_ours()
            with contextlib.suppress(KeyError), gt.enable():
                raise KeyError
            assert is_ours()
        assert "CPU" not in gt.overrides._REGISTRY.libraries  # so a CPU's products cost no more
    finally:
        gt.enable(False)
    with gs.simulate():
        assert not is_ours()


def test_what_we_would_lose_stays_with_pytorch(kernel_calls):
    x, unaligned = whole(8, 8), whole(1500, 1501)
    with gt.enable():
        with gs.simulate("sm_80"):
            x @ x
        with gs.simulate():
            x.long() @ x.long()
            unaligned @ unaligned.T[:, :64]  # we would copy it
            x[:0] @ x
            assert torch.mm(x, x, out=x.new_empty(0)).shape == x.shape
    assert not kernel_calls


@anywhere
def test_errors_are_pytorchs_own(target):
    def outcome(call):
        try:
            return call().tolist()
        except RuntimeError as error:
            return str(error)

    x, refusals = whole(2, 8, 8, device=target.device), 0
    for call in [
        lambda: torch.mm(x, x),
        lambda: torch.bmm(x, x[:1]),
        lambda: torch.mm(x[0], x[0, :4]),
        lambda: torch.mm(x[0], x[0].half()),
        lambda: torch.addmm(x[0, :3], x[0], x[0]),
        lambda: torch.addmm(x[0, :3], x[0], x[0], beta=0),
        lambda: x[0, :1].clone().addmm_(x[0], x[0]),
    ]:
        theirs = outcome(call)
        with gt.enable():
            assert outcome(call) == theirs
        refusals += isinstance(theirs, str)
    assert refusals >= 5  # on a GPU, PyTorch doesn't check every addend's shape
    with pytest.raises(TypeError, match="use `convert`"):
        gt.enable(torch.nn.Identity())


@anywhere
@pytest.mark.exhaustive
def test_with_compiled_code_around_it(target, kernel_calls):
    x, graphs = whole(8, 8, device=target.device), []
    in_eager_mode = torch.compiler.disable(lambda y: y @ y, recursive=False)
    compiled = torch.compile(
        lambda y: in_eager_mode(y) @ y, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with gt.enable():
        found = compiled(x)
    assert (len(kernel_calls), len(graphs)) == (2, 1)
    assert torch.equal(found, x @ x @ x)


@pytest.mark.gpu
def test_decodings_attention_stays_with_pytorch(kernel_calls):
    queries, keys = whole(4, 2, 16, device="cuda"), whole(4, 16, 24, device="cuda")
    with gt.enable():
        first, both = queries[:, :1] @ keys, queries @ keys
    assert [x.m for x in kernel_calls] == [2]
    assert torch.equal(first, both[:, :1])


@pytest.mark.gpu
def test_it_waits_for_the_program_to_start_cuda():
    run_python("""
        import torch, gemmsmith.torch as gt
        from gemmsmith.runtime.context import current
        gt.enable()
        assert not torch.cuda.is_initialized()
        x = torch.ones(8, 8, dtype=torch.bfloat16, device="cuda")
        assert (x @ x == 8).all()
        assert any(current.get().shortcuts.values())
    """)
