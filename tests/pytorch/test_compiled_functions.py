"""A user's function gives the same result under torch.compile and torch.export as it does eagerly."""

import io
import operator

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.compiled_functions import assert_same, compiled, integers  # noqa: E402

F = torch.nn.functional
pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("_fresh_compiler"),
]
exhaustive = pytest.mark.exhaustive

ARITHMETIC = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]
X, W, BIAS = integers(5, 4), integers(6, 4, seed=1), integers(6, seed=2)


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()


def every_operator(x, n):
    """Apply each in both orders, to an accumulator and to a position."""

    def epilogue(acc):
        pairs = [(op, acc) for op in ARITHMETIC + COMPARISONS]
        whole = BITWISE if isinstance(n, (int, torch.SymInt)) else []
        pairs += [(op, gs.column() + 1) for op in ARITHMETIC + COMPARISONS + whole]
        return (*[op(v, n) for op, v in pairs], *[op(n, v) for op, v in pairs], n**acc, abs(acc) ** (n + 17))

    return gs.linear(x, W, epilogue=epilogue, out_dtype=torch.float64)


CHANGING = {
    "constant": (lambda x, _: every_operator(x, 3), [(X, None)], 1),
    "int": (every_operator, [(X, n) for n in (2, 3, 4, 5)], 2),
    "float": (every_operator, [(X, n) for n in (0.1, 2.0, 3.0, 4.7)], 2),
    "size": (lambda x, _: every_operator(x, x.shape[0]), [(integers(m, 4), None) for m in (2, 3, 5)], 2),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("int", "aot_eager"),
        ("float", "aot_eager"),
        pytest.param("constant", "aot_eager", marks=exhaustive),
        pytest.param("size", "aot_eager", marks=exhaustive),
        *(pytest.param(name, "eager", marks=exhaustive) for name in ("int", "float")),
        pytest.param("float", "inductor", marks=exhaustive),
    ],
)
def test_every_operator(name, backend):
    function, calls, graph_count = CHANGING[name]
    ours, graphs = compiled(function, backend)
    for args in calls:
        assert_same(ours(*args), function(*args))
    assert len(graphs) == graph_count  # the first takes the number for a constant


@exhaustive
@pytest.mark.parametrize("strict", [True, False])
def test_every_operator_on_a_size_in_an_exported_program(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            last_row = gs.linear(x, W, epilogue=lambda acc: gs.where(gs.row() == x.shape[0] - 1, -1.0, acc))
            return *every_operator(x, x.shape[0]), last_row

    program = torch.export.export(Model(), (X,), dynamic_shapes=({0: torch.export.Dim("m")},), strict=strict)
    operators = {x.target for x in program.graph.nodes if isinstance(x.target, torch._ops.OpOverload)}
    assert set(map(str, operators)) == {"gemmsmith.product.default", "aten.sym_size.int"}
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    for m in (3, 7):
        assert_same(loaded(integers(m, 4)), Model()(integers(m, 4)))


def in_place(acc):
    before = acc
    acc -= BIAS
    _ = acc * W  # no result needs it, so it needn't broadcast
    return before * acc


SCALE, COUNT = 1 / np.sqrt(7), np.int64(3)
FUNCTIONS = {
    "gemmsmith's": [
        *(gs.cos, gs.erf, gs.exp, gs.expm1, gs.gelu, gs.leaky_relu, gs.log, gs.log1p, gs.relu, gs.rsqrt),
        *(gs.sigmoid, gs.silu, gs.sin, gs.softplus, gs.sqrt, gs.tanh, abs, round, in_place),
        lambda v: gs.gelu(v, approximate="tanh") + gs.clip(v, max=2) + gs.logaddexp(v, BIAS * 2),
        lambda v: gs.where(True, gs.maximum(v, BIAS), gs.minimum(0, v)) + gs.relu(BIAS) + gs.exp(1),
        lambda v: v + 0.1 * gs.row() + ((gs.column() + 2**40) % 7 == 2) - (~gs.row() >> 1),
        lambda v: -(v**3) + (+v) ** 2.0 + v**0.5 + round(v / 7, 2),
        lambda v: BIAS,
        lambda v: 2,
    ],
    "PyTorch's": [
        *(torch.exp, torch.sigmoid, torch.erf, torch.special.erfc, torch.asinh, torch.round, torch.isnan),
        *(F.relu, F.gelu, F.silu, F.sigmoid, F.leaky_relu, F.softplus, F.logsigmoid, F.elu, F.mish, F.relu6),
        *(F.hardtanh, F.hardswish, F.hardsigmoid, torch.nn.GELU("tanh"), torch.nn.LeakyReLU(0.2)),
        lambda v: F.softplus(v, beta=2, threshold=3) + torch.clamp(v, min=0) + torch.atan2(BIAS, v),
        lambda v: torch.where(v > BIAS, v, BIAS * 2) + BIAS.where(v > 0, v) + BIAS.sub(v),
        *[lambda v, op=op: op(BIAS, v) + op(v, BIAS) * 2 for op in [*ARITHMETIC, *COMPARISONS, operator.pow]],
    ],
    "methods and casts": [
        lambda v: v.clamp(-1, 2) + v.clamp_max(0.5) + v.abs().log1p().mul(BIAS) + v.pow(3) + v.silu(),
        lambda v: v.masked_fill(v > BIAS, 7.0) + v.where(v > 0, BIAS) + v.real + v.imag,
        lambda v: (v / 3).to(torch.bfloat16).float() + (v / 7).half().type_as(BIAS) + (v.int() & 3),
        lambda v: (v / 3).astype(np.float16),
        lambda v: (v / 3).astype("bfloat16"),
        lambda v: (v / 3).astype(int),
        lambda v: (v / 3).type(torch.float16),
        lambda v: gs.cast(v / 3, np.dtype("float16")),
        lambda v: gs.cast(v / 3, ml_dtypes.bfloat16),
        lambda v: gs.cast(v / 3, float),
    ],
    "NumPy's": [
        *(np.exp, np.tanh, np.floor, np.isfinite, np.rint, np.sign, np.cbrt, np.conj, np.deg2rad),
        lambda v: v * SCALE + COUNT * v + operator.lt(SCALE, v) + v / np.sqrt(3) + np.float32(0.1),
        lambda v: gs.where(gs.column() == COUNT, SCALE, v),
        lambda v: np.where(v > 0, np.maximum(v, 2), np.clip(v, -2, 1)) + np.abs(v) + np.round(v / 3),
        lambda v: (gs.silu(np.exp(v) * SCALE) + BIAS).astype(np.float16),
        lambda v: (np.sqrt(v) - 1).astype("float16").real + np.left_shift(gs.row(), 2),
    ],
}


@exhaustive
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function(name):
    def products(x):
        return gs.linear(x, W, epilogue=lambda acc: tuple([f(acc / 3) for f in FUNCTIONS[name]]))

    assert_same(compiled(products)[0](X), products(X))


@exhaustive
def test_slopes_at_corners_and_types_under_autocast():
    def epilogue(v):
        clips = gs.clip(v, 0, 2), v.clip(0, 2), v.clamp(0, 2), np.clip(v, 0, 2), F.relu6(v), F.hardtanh(v)
        return *clips, F.hardswish(v), torch.fmax(v, BIAS), v + BIAS, gs.relu(v) * SCALE

    def products(x):
        with torch.autocast("cpu"):
            return gs.linear(x, W, BIAS, epilogue=epilogue)

    x = X.clone().requires_grad_()
    found, expected = (f(x) for f in (compiled(products)[0], products))
    assert_same(found, expected)
    found, expected = (sum(y.sum() for y in ys) for ys in (found, expected))
    assert_same(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))


@exhaustive
def test_under_a_default_device():
    def products(x, n):
        return *every_operator(x, n), gs.linear(x, W, epilogue=lambda acc: gs.relu(-acc).exp() ** 2 + BIAS)

    expected = products(X, 3)
    with torch.device("cpu"):  # which routes every operator through a torch function mode
        assert_same(compiled(products)[0](X, 3), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("eager", marks=exhaustive)])
def test_a_numpy_scalar_is_a_number_that_may_change(backend):
    def scaled(x, scale):
        return gs.linear(x, W, epilogue=lambda acc: acc * scale + acc)

    ours, graphs = compiled(scaled, backend)
    for scale in (1 / np.sqrt(7), 1 / np.sqrt(3)):
        assert_same(ours(X, scale), scaled(X, scale))
    assert len(graphs) == 1


@exhaustive
@pytest.mark.parametrize("exponents", [(17, 18, 3, 2, 0), (1.5, 1.7, 3.0, 0.5, 2.5)])
def test_an_exponent_that_changes(exponents):
    def power(x, n):
        return gs.linear(x, W, epilogue=lambda acc: (acc / 7) ** n)

    ours, _ = compiled(power)
    for n in exponents:
        assert_same(ours(X, n), power(X, n))


@exhaustive
def test_numbers_that_change_in_every_place():
    def products(x, s, n):
        fp8 = x.to(torch.float8_e4m3fn)
        return (
            gs.gemm(x, W.T, BIAS, alpha=s, beta=n),
            gs.einsum("ik,,jk->ij", x, s, W),
            gs.matmul(fp8, fp8.T, scale_a=s),
            gs.linear(x, W, transform_a=lambda v: v * (s + 1), transform_b=lambda v: v * (gs.row() != n)),
            gs.linear(x, W, epilogue=lambda acc: acc * x.shape[0] ** -0.5 + (n > 3) + gs.where(n, acc, 1)),
            gs.linear(x, W, epilogue=lambda acc: F.leaky_relu(acc, s).clamp(max=s)),
            gs.linear(x, gs.Layout(W, (6, 4), lambda i, j: ((i + n) % 6, j))),
        )

    ours, graphs = compiled(products)
    for m, s, n in ((2, 0.1, 2), (3, 0.3, 4), (5, 0.7, 5), (7, 1.1, 6)):
        assert_same(ours(integers(m, 4), s, n), products(integers(m, 4), s, n))
    assert len(graphs) == 2


@exhaustive
def test_modules_and_checkpoints_with_gradients():
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.shift, self.activation = torch.nn.Parameter(BIAS.clone()), 0.5, torch.nn.SiLU()

        def forward(self, g, u):
            return self.activation(g * SCALE + self.shift) * u * self.gain.exp()

    def block(x):
        return gs.linear(x, (W, W.flip(0)), epilogue=gate)

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)

    gate, x = Gate(), X.clone().requires_grad_()
    results = [f(x) for f in (block, compiled(block)[0], compiled(checkpointed)[0])]
    expected, *found = ((y, *torch.autograd.grad(y.sum(), (x, gate.gain))) for y in results)
    for ours in found:
        assert_same(ours, expected)


@exhaustive
def test_a_graph_break_in_a_function():
    def epilogue(acc):
        acc = gs.relu(acc)
        torch._dynamo.graph_break()
        return acc + (gs.column() == 2)

    def layer(x):
        return gs.linear(x + 1, W, epilogue=epilogue) * 2

    assert_same(torch.compile(layer, backend="aot_eager")(X), layer(X))


@exhaustive
@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc: acc if acc > 0 else 0,
        lambda acc: torch.lgamma(acc),
        lambda acc: acc & 1,
        lambda acc: acc + W,
        lambda acc: BIAS[gs.column()],
        lambda acc: acc @ W,
        lambda acc: acc.sum(),
        lambda acc: None,
        lambda acc: [acc, acc],
        lambda acc, other: acc,
        3,
    ],
)
def test_a_mistake_raises_the_eager_error(epilogue):
    def layer(x):
        return gs.linear(x, W, epilogue=epilogue)

    with pytest.raises((AttributeError, TypeError, ValueError)) as eager:
        layer(X)
    with pytest.raises(eager.type) as found:
        torch.compile(layer, backend="aot_eager")(X)
    assert str(found.value).startswith(str(eager.value))


@exhaustive
def test_the_cause_of_a_graph_break_is_named():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="use this call of PyTorch's `lgamma`"):
        compiled(lambda x: gs.linear(x, W, epilogue=torch.lgamma))[0](X)
    own = gs.Operator(lambda sums, a, b: None)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="can't compile a product with `operator=`"):
        compiled(lambda x: gs.linear(x, W, operator=own))[0](X)


@exhaustive
def test_our_functions_on_numpy_arrays():
    x = np.arange(4.0) - 2
    assert torch.compile(lambda x: gs.relu(x) + 1, backend="aot_eager")(x).tolist() == [1, 1, 1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("with_gradient", [False, True])
# Twelve values pass the limit on recompiles. PyTorch 2.11 compiles again for each value of `2 * s + 1`, in
# its own operators too.
@pytest.mark.parametrize(
    ("epilogue", "count"), [(lambda y, s: y * s, 12), (lambda y, s: y * (2 * s + 1), 4)], ids=["s", "2s+1"]
)
def test_a_float_that_changes_between_replays_of_a_cuda_graph(epilogue, count, with_gradient):
    def step(function, s):
        torch.compiler.cudagraph_mark_step_begin()
        y = function(x, s)
        return [v.detach().clone() for v in (y, *(torch.autograd.grad(y.sum(), x) if with_gradient else ()))]

    def layers(x, s):
        return gs.linear(gs.linear(x, w) + 1, w, epilogue=lambda y: epilogue(y, s)) * 2

    x, w = (integers(rows, 128).to("cuda", torch.bfloat16) for rows in (64, 128))
    x.requires_grad_(with_gradient)
    ours = torch.compile(layers, mode="reduce-overhead", fullgraph=True)
    for s in [0.1 + i for i in range(count)]:
        assert_same(step(ours, s), step(layers, s))


def test_a_gpu_call_with_a_changing_float_is_left_out_of_cuda_graphs():
    def operators_of(graph, _):
        seen.append(
            [x.target for x in graph.graph.nodes if getattr(x.target, "namespace", "") == "gemmsmith"]
        )
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    seen, x = [], torch.empty(4, 4, device="meta")
    backend = pytest.importorskip("torch._dynamo.backends.common").aot_autograd(fw_compiler=operators_of)
    ours = torch.compile(lambda x, s: gs.matmul(x, x, epilogue=lambda acc: acc * s), backend=backend)
    for s in (0.5, 1.5):
        ours(x, s)
    assert [[torch.Tag.cudagraph_unsafe in op.tags for op in ops] for ops in seen] == [[False], [True]]


def test_rounding_to_a_changing_number_of_decimals():
    def function(x, decimals):
        return gs.linear(x, W, epilogue=lambda acc: torch.round(acc / 7, decimals=decimals))

    ours, _ = compiled(function, "aot_eager")
    for decimals in (1, 2, -1):
        assert_same(ours(X, decimals), function(X, decimals))
