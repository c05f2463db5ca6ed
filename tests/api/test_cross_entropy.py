"""linear_cross_entropy against PyTorch's unfused loss in float64."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from support.numbers import BF16, F32, integers, normal
from support.processes import run_python
from support.targets import cases, on

import gemmsmith as gs
from gemmsmith.api.cross_entropy_sizes import LossSizes
from gemmsmith.planner.recipes import IfFlagged, Preferred

torch = pytest.importorskip("torch")

anywhere = on("torch_simulator", "torch_cpu", "torch_gpu")
IN_CHUNKS = {"options": SimpleNamespace(batch_chunk_size=24)}
CLASS_WEIGHTS = torch.linspace(0, 2, 37, dtype=torch.float64)
ARGUMENTS = {
    "plain": {},
    "class_weights": {"weight": CLASS_WEIGHTS, "ignore_index": -100},
    "smoothing": {"label_smoothing": 0.2},
    "weighted_smoothing": {"label_smoothing": 0.2, "weight": CLASS_WEIGHTS},
    "softcap": {"softcap": 1.5},
    "capped_smoothing": {"softcap": 1.5, "label_smoothing": 1.0, "weight": CLASS_WEIGHTS},
}


@pytest.fixture
def small(monkeypatch):
    """Run totals as a GPU runs small ones. On the CPU they would run in chunks."""
    monkeypatch.setattr(LossSizes, "suits_chunks", lambda *_, **__: False)


@pytest.fixture(params=["chunks", "small"])
def each_way(request):
    if request.param == "small":
        request.getfixturevalue("small")


def unfused(x, w, target, *, linear_bias=None, softcap=None, options=None, ignore_index=None, **keywords):
    logits = torch.nn.functional.linear(x, w, linear_bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    ignore_index = -100 if ignore_index is None else ignore_index
    return torch.nn.functional.cross_entropy(logits, target, ignore_index=ignore_index, **keywords)


def drawn(tokens=40, classes=37, depth=16, dtype=torch.float64, device="cpu", scale=1.0):
    """Return x, the weight and the bias, and targets of which some are ignored and some repeat."""
    random = torch.Generator(device).manual_seed(0)
    x, w, bias = (
        torch.randn(*y, generator=random, device=device)
        for y in [(tokens, depth), (classes, depth), (classes,)]
    )
    target = torch.randint(classes, (tokens,), generator=random, device=device)
    target[1::7], target[2::5], target[-1:] = -100, 0, classes - 1
    return [x.to(dtype), (w * (scale * depth**-0.5)).to(dtype), bias.to(dtype)], target


def results(function, inputs, target, wanted=(True, True, True), **keywords):
    """Return the loss and the gradients, from a cotangent that isn't 1."""
    x, w, *bias = leaves = [x.detach().requires_grad_(flag) for x, flag in zip(inputs, wanted, strict=False)]
    loss = function(x, w, target, linear_bias=bias[0] if bias else None, **keywords)
    cotangent = torch.linspace(3, -2, loss.numel()).view(loss.shape).to(loss)
    return loss, *torch.autograd.grad(loss, [x for x in leaves if x.requires_grad], cotangent)


def check(inputs, target, function=gs.linear_cross_entropy, **keywords):
    found, expected = (results(f, inputs, target, **keywords) for f in (function, unfused))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11, equal_nan=True)


def check_error(inputs, target, **keywords):
    """No result's error may pass that of the unfused code with a float32 softmax, but for chance."""
    exact = results(unfused, [x.double() for x in inputs], target, **keywords)
    ours, theirs = (results(f, inputs, target, **keywords) for f in (gs.linear_cross_entropy, unfused))
    for x, y, z in zip(ours, theirs, exact, strict=True):
        assert x.dtype == y.dtype
        assert (x - z).norm() <= 1.1 * (y - z).norm() + 2.0**-21 * z.norm() < 0.5 * z.norm()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@cases("keywords", ARGUMENTS)
def test_every_argument(reduction, keywords):
    check(*drawn(), reduction=reduction, **keywords, **IN_CHUNKS)


@on("torch_cpu", "torch_gpu")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@cases("keywords", ARGUMENTS)
def test_a_small_total_is_replayed_on_new_values(target, small, reduction, keywords):
    keywords = {name: x.to(target.device) if name == "weight" else x for name, x in keywords.items()}
    for scale in 1, 2:
        inputs, classes = drawn(device=target.device, scale=scale)
        check(inputs, classes.roll(scale), reduction=reduction, **keywords)


@on("torch_simulator", "torch_gpu")
def test_a_small_total_in_bfloat16(target, small):
    for scale in 1, 300:
        check_error(*drawn(32, 101, 32, torch.bfloat16, target.device, scale))


@pytest.mark.exhaustive
def test_a_mode_may_start_between_the_passes_of_a_programs_first_call():
    script = """
        import torch, gemmsmith as gs
        from torch.utils.flop_counter import FlopCounterMode
        x, target = torch.ones(2, 3, requires_grad=True), torch.zeros(2, dtype=torch.int64)
        loss = gs.linear_cross_entropy(x, torch.ones(5, 3), target, label_smoothing=0.1, softcap=2.0)
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        print(counter.get_total_flops())
    """
    assert int(run_python(script)) == 2 * 2 * 2 * 3 * 5


def test_a_small_total_with_other_strides_and_one_tensor_twice(small):
    (x, w, bias), target = drawn(37)
    check([x, w, bias], target)
    check([x.T.contiguous().T, w, bias], target.repeat_interleave(2)[::2])
    x.requires_grad_()
    for pair in (x, x), (x, w), (x, x):
        losses = [f(*pair, target) for f in (gs.linear_cross_entropy, unfused)]
        torch.testing.assert_close(*(torch.autograd.grad(loss.div_(3), x) for loss in losses))


@pytest.mark.parametrize("wanted", [(True, False, False), (False, True, False), (False, False, True)])
def test_frozen_inputs_and_another_ignore_index(each_way, wanted):
    inputs, target = drawn()
    check(inputs, target.clamp(min=0), wanted=wanted, ignore_index=0, label_smoothing=0.1, **IN_CHUNKS)


@anywhere
@pytest.mark.parametrize("scale", [1, 300], ids=["usual", "overflowing"])
def test_bfloat16_is_no_less_accurate_than_unfused(target, scale):
    inputs, classes = drawn(32, 101, 32, torch.bfloat16, target.device, scale)
    check_error(inputs[:2], classes, **IN_CHUNKS)


@cases(
    ("tokens", "eager_float32", "eager_bfloat16", "compiled"),
    {"few": (2048, True, False, False), "more": (4096, True, True, False), "many": (8192, True, True, True)},
)
def test_it_replaces_pytorchs_loss_only_where_it_takes_no_more_memory(
    tokens, eager_float32, eager_bfloat16, compiled
):
    sizes = LossSizes(tokens, 128_256, 2048, 2, True)
    assert sizes.wins_eagerly(must_repeat=False) == eager_float32
    assert sizes.wins_eagerly(must_repeat=False, loss_itemsize=2) == eager_bfloat16
    assert sizes.wins_compiled(must_repeat=False, in_cuda_graph=True) == compiled


@on("torch_gpu")
@pytest.mark.parametrize("shape", [(4096, 50_257, 768), (2048, 32_000, 2048), (1500, 128_256, 1024)], ids=str)
def test_the_predicted_peak_of_memory(target, shape):
    inputs, classes = drawn(*shape, torch.bfloat16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results(gs.linear_cross_entropy, inputs[:2], classes)
    peak = torch.cuda.max_memory_allocated() - before
    assert peak == pytest.approx(LossSizes(*shape, 2, True).peak_bytes(), rel=0.1)


def test_a_chunk_has_some_tokens():
    (x, w, _), classes = drawn()
    with pytest.raises(ValueError, match="batch_chunk_size must be a positive whole number"):
        gs.linear_cross_entropy(x, w, classes, options=SimpleNamespace(batch_chunk_size=-1))


@on("torch_simulator", "torch_gpu")
def test_tokens_that_share_a_target_add_to_one_row(target):
    (x, w, bias), classes = drawn(20, 5, 8, torch.float64, target.device)
    classes[0] = -100  # it is moved to class 0, which later tokens have
    check([x.T.contiguous().T, w, bias], classes, options=SimpleNamespace(batch_chunk_size=14))


@on("torch_cpu", "torch_gpu")
@cases(
    ("dtype", "scale", "keywords"),
    {
        "small_logits": (torch.bfloat16, 0.05, {}),
        "each_token": (torch.bfloat16, 3, {"reduction": "none"}),
        "smoothed": (torch.bfloat16, 3, {"label_smoothing": 0.1}),
        "capped": (torch.bfloat16, 10, {"softcap": 30.0}),
        "float16": (torch.float16, 3, {}),
    },
)
def test_narrow_floats(target, dtype, scale, keywords):
    check_error(
        *drawn(200, 1001, 64, dtype, target.device, scale),
        **keywords,
        options=SimpleNamespace(batch_chunk_size=104),
    )


@on("torch_gpu")
@pytest.mark.parametrize("shape", [(600, 260_003, 128), (1100, 50_257, 72)])
@pytest.mark.parametrize("chunk_size", [None, 384])
def test_large_vocabularies_with_no_wait_and_the_same_bits(target, shape, chunk_size):
    keywords = {"options": SimpleNamespace(batch_chunk_size=chunk_size)}
    inputs, classes = drawn(*shape, torch.bfloat16, "cuda", 2)
    check_error(inputs[:2], classes, **keywords)
    leaves, passes = [x.requires_grad_() for x in inputs[:2]], []
    torch.cuda.set_sync_debug_mode("error")
    try:
        passes += [
            torch.autograd.grad(gs.linear_cross_entropy(*leaves, classes, **keywords), leaves)
            for _ in range(2)
        ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, *passes))


@on("torch_gpu")
@pytest.mark.parametrize("keywords", [{}, {"label_smoothing": 0.1}], ids=str)
@pytest.mark.exhaustive
def test_a_large_weight_in_several_chunks(target, keywords):
    inputs, classes = drawn(4700, 65_539, 2048, torch.bfloat16, "cuda", 2)
    found, expected = (
        results(f, [x.to(dtype) for x in inputs[:2]], classes, **keywords)
        for f, dtype in ((gs.linear_cross_entropy, torch.bfloat16), (unfused, torch.float32))
    )
    for x, y in zip(found, expected, strict=True):
        assert (x - y).norm() < 2**-8 * y.norm()


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_wide_ranges_and_masked_classes(each_way, reduction):
    (x, w, bias), target = drawn()
    x[16:20] *= 1000
    bias[1:5] = -torch.inf
    check(
        [x, w, bias],
        target.masked_fill(bias[target.clamp(min=0)].isinf(), 7),
        reduction=reduction,
        **IN_CHUNKS,
    )
    check([x, w, bias], target.clamp(min=3), reduction=reduction, **IN_CHUNKS)  # its loss is infinite


@on("simulator", "torch_gpu")
@pytest.mark.parametrize("flag", [False, True])
def test_the_gpu_skips_a_product_that_is_not_flagged(target, flag):
    a, condition = integers((16, 16)), target.input(np.array([flag], np.int32))
    x, out = target.input(a), target.updated(np.ones((16, 16), BF16))
    gs.matmul(x, x, epilogue=lambda acc: gs.where(condition, acc, 2), out=out, params=IfFlagged())
    target.check(out, a.astype(F32) @ a.astype(F32) if flag else np.ones((16, 16)))


@pytest.mark.parametrize(
    ("m", "device", "is_taken"), [(2560, "sm_90", True), (512, "sm_90", False), (2560, "sm_80", False)]
)
def test_preferred_pins_hold_only_where_they_cost_little(m, device, is_taken):
    a, b = np.empty((m, 128_256), BF16), np.empty((128_256, 2048), BF16)
    found = gs.explain(a, b, out_dtype=F32, params=Preferred(gs.Params(kernel="persistent")), device=device)
    assert (found.kernel == "persistent") == is_taken


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [0, 5])
def test_no_token_counts(each_way, reduction, tokens):
    inputs, target = drawn(tokens)
    check(inputs, target.fill_(-100), reduction=reduction)


@on("torch_simulator", "torch_gpu")
@pytest.mark.parametrize("wrong", [101, -1, 2**32 + 1])
def test_a_target_out_of_range_gives_nan(target, wrong):
    inputs, classes = drawn(32, 101, 32, torch.bfloat16, target.device)
    classes[3] = wrong
    assert results(gs.linear_cross_entropy, inputs[:2], classes, **IN_CHUNKS)[0].isnan()
    assert gs.linear_cross_entropy(*inputs[:2], classes).isnan()
    losses = gs.linear_cross_entropy(*inputs[:2], classes, reduction="none")
    assert losses.isnan().nonzero().tolist() == [[3]]


def test_batch_axes_a_single_token_and_narrow_targets():
    (x, w, _), target = drawn()
    losses = unfused(x, w, target, reduction="none").view(4, 10)
    found = gs.linear_cross_entropy(
        x.view(4, 10, 16)[:, :-1], w, target.view(4, 10)[:, :-1], reduction="none"
    )
    torch.testing.assert_close(found, losses[:, :-1])
    torch.testing.assert_close(gs.linear_cross_entropy(x[0], w, target[0].to(torch.uint8)), losses[0, 0])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("extra", [(), (2, 3)])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_probabilities_and_weights_with_more_axes(reduction, extra, has_probabilities):
    x, w, bias, target = (
        torch.from_numpy(normal(y, np.float64))
        for y in [(5, 8), (37, *extra, 8), (37, *extra), (5, 37, *extra)]
    )
    target = target.softmax(1) if has_probabilities else target.argmax(1)
    keywords = {"weight": CLASS_WEIGHTS, "label_smoothing": 0.1, "reduction": reduction}

    def reference(x, w, target, linear_bias, **keywords):
        logits = torch.einsum("nk,c...k->nc...", x, w) + linear_bias
        return torch.nn.functional.cross_entropy(logits, target, **keywords)

    found, expected = (
        results(f, [x, w, bias], target, **keywords) for f in (gs.linear_cross_entropy, reference)
    )
    torch.testing.assert_close(found, expected)


def test_a_tied_weight_a_retained_graph_and_second_derivatives(each_way):
    (_, w, _), target = drawn()
    found = []
    for function in gs.linear_cross_entropy, unfused:
        tied = w.clone().requires_grad_()
        loss = function(tied[target.clamp(min=0).roll(1)].tanh(), tied, target)
        (2 * loss).backward(retain_graph=True)
        (3 * loss).backward(retain_graph=True)
        (first,) = torch.autograd.grad(loss, tied, create_graph=True)
        found.append((tied.grad, first, *torch.autograd.grad(first.square().sum(), tied)))
    torch.testing.assert_close(*found)


@pytest.mark.exhaustive
def test_both_passes_run_in_one_simulation(small):
    (x, w, _), target = drawn(3, 5, 4, torch.float32)
    with gs.simulate("sm_90") as simulation:
        loss = gs.linear_cross_entropy(x.requires_grad_(), w, target)
    before = len(simulation.launches)
    loss.backward()
    assert len(simulation.launches) > before


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused(each_way):
    (x, w, _), target = drawn(3, 5, 4)
    with pytest.raises(NotImplementedError, match="this tracer would leave the product out"):
        torch.jit.trace(lambda *given: gs.linear_cross_entropy(*given), (x.requires_grad_(), w, target))


@pytest.mark.exhaustive
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_autograd_does_not_trace_an_eager_calls_backward_pass(each_way, reduction, monkeypatch):
    pytest.importorskip("gemmsmith.torch")  # whose hook sees every module that Dynamo makes
    (x, w, _), target = drawn(3, 5, 4)
    loss, expected = (
        f(x.requires_grad_(), w, target, reduction=reduction).sum()
        for f in (gs.linear_cross_entropy, unfused)
    )
    torch.compiler.reset()
    frames, followed = torch._dynamo.convert_frame, []
    compile_frame = frames._compile

    def note(code, *given, **keywords):
        followed.append(code.co_filename)
        return compile_frame(code, *given, **keywords)

    monkeypatch.setattr(frames, "_compile", note)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    torch.testing.assert_close(x.grad, torch.autograd.grad(expected, x)[0])
    assert followed
    assert not [name for name in followed if name.endswith(("guards.py", "on_numpy.py"))]


def test_function_transforms():
    (x, w, _), target = drawn()
    ours, theirs = (
        torch.func.vmap(torch.func.grad(f, 1), (0, None, 0))(x.view(2, 20, 16), w, target.view(2, 20))
        for f in (gs.linear_cross_entropy, unfused)
    )
    torch.testing.assert_close(ours, theirs)


def test_autocast(each_way):
    (x, w, _), target = drawn(dtype=torch.float32)
    with torch.autocast("cpu"):
        found = results(gs.linear_cross_entropy, [x, w], target)
    expected = results(gs.linear_cross_entropy, [x.bfloat16(), w.bfloat16()], target)
    torch.testing.assert_close(found, [y.float() for y in expected], rtol=0, atol=0)


@cases("keywords", {"codebook": {"bits": 8}, "int4": {"format": "int4"}})
def test_a_quantized_weight(keywords):
    (x, w, _), target = drawn(depth=128, dtype=torch.float32)
    quantized = gs.quantize(w, **keywords)
    found, expected = (
        results(lambda x, _, target, linear_bias, f=f, w=w: f(x, w, target), [x, x], target, (True, False))
        for f, w in ((gs.linear_cross_entropy, quantized), (unfused, quantized.dequantize().float()))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.exhaustive
def test_compiled_as_one_graph(reduction):
    compiled = torch.compile(gs.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    for tokens, smoothing in (40, 0.1), (24, 0.2):
        check(*drawn(tokens), compiled, reduction=reduction, label_smoothing=smoothing)
    torch.compiler.reset()


@pytest.mark.exhaustive
def test_a_total_takes_three_products():
    from torch.utils.flop_counter import FlopCounterMode

    inputs, target = drawn(128, 256, 64, torch.bfloat16)
    with gs.simulate("sm_90") as simulator:
        results(gs.linear_cross_entropy, inputs[:2], target)
    with FlopCounterMode(display=False) as counter:
        results(gs.linear_cross_entropy, inputs[:2], target)
    assert sum(x.mma_flops for x in simulator.launches) == counter.get_total_flops() == 3 * 2 * 128 * 256 * 64


@on("numpy", "simulator", "cupy_gpu")
def test_numpy_and_cupy(target):
    inputs, classes = drawn(dtype=torch.float32)
    x, w, bias, given, weights = (target.input(y.numpy()) for y in (*inputs, classes, CLASS_WEIGHTS))
    found = gs.linear_cross_entropy(x, w, given, linear_bias=bias, weight=weights, label_smoothing=0.1)
    expected = unfused(
        *inputs[:2], classes, linear_bias=inputs[2], weight=CLASS_WEIGHTS.float(), label_smoothing=0.1
    )
    assert found.dtype == F32
    assert float(found) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.exhaustive
def test_numpy_never_holds_the_logits():
    (x, w, _), target = drawn(2048, 16384, 8, torch.float32)
    tracemalloc.start()
    gs.linear_cross_entropy(x.numpy(), w.numpy(), target.numpy())
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 2048 * 16384


@pytest.mark.parametrize("is_ignored", [False, True])
def test_jax(is_ignored):
    jax = pytest.importorskip("jax")
    inputs, target = drawn(dtype=torch.float32)
    target, weights = target.masked_fill(torch.tensor(is_ignored), -100), CLASS_WEIGHTS.float()

    def loss(x, w, bias, target):
        return 3 * gs.linear_cross_entropy(
            x, w, target, linear_bias=bias, softcap=2.0, weight=weights.numpy()
        )

    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*(x.numpy() for x in (*inputs, target)))
    for x, y in zip(
        (value / 3, *gradients), results(unfused, inputs, target, softcap=2.0, weight=weights), strict=True
    ):
        np.testing.assert_allclose(x, y.detach(), rtol=1e-4, atol=1e-6)


def test_mistakes():
    (x, w, bias), target = drawn()
    for error, message, changes in [
        (ValueError, "reduction must be", {"reduction": "average"}),
        (ValueError, "from 0 to 1", {"label_smoothing": 1.5}),
        (ValueError, "softcap must be", {"softcap": 0}),
        (TypeError, "ignore_index must be", {"ignore_index": 0.5}),
        (ValueError, r"must be \(40,\)", {"target": target[1:]}),
        (ValueError, r"must be \(40, 37\)", {"target": target.double()}),
        (ValueError, "these are probabilities", {"target": x @ w.T, "ignore_index": 0}),
        (TypeError, "classes as integers", {"target": target > 0}),
        (TypeError, "target must be an array", {"target": target.tolist()}),
        (ValueError, r"linear_bias has shape \(1,\)", {"linear_bias": bias[:1]}),
        (ValueError, r"weight has shape \(36,\)", {"weight": bias[1:]}),
        (ValueError, r"\[classes, features\]", {"linear_weight": w.T}),
        (TypeError, "of input's library", {"target": target.numpy()}),
        (TypeError, "real floats", {"input": x.long()}),
    ]:
        with pytest.raises(error, match=message):
            gs.linear_cross_entropy(**{"input": x, "linear_weight": w, "target": target} | changes)
