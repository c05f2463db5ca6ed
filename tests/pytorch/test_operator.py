"""The registered operator, and what traces through it."""

import io
from pathlib import Path

import numpy as np
import pytest
from support.targets import on

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.compiled_functions import assert_same, compiled, integers  # noqa: E402
from support.gradients import CASES, assert_follows, mlp, plain_mlp, randoms, with_gradients  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", CASES)
def test_meta_tensors(name):
    ours, _, shapes = CASES[name]
    found, real = (
        with_gradients(ours, randoms(shapes, torch.bfloat16, device)) for device in ("meta", "cpu")
    )
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in real]


@exhaustive
@pytest.mark.parametrize("name", ["gelu", "einsum's epilogue", "grouped epilogue"])
def test_opcheck(name):
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append((operator, args))
            return operator(*args, **kwargs or {})

    ours, _, shapes = CASES[name]
    with torch.no_grad(), Noting():
        ours(*randoms(shapes))
    ((operator, (tensors, *rest)),) = [x for x in calls if x[0].namespace == "gemmsmith"]
    tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    assert set(torch.library.opcheck(operator, (tensors, *rest)).values()) == {"SUCCESS"}


@exhaustive
@pytest.mark.parametrize(
    "name", ["gemm", "broadcast", "positions", "transforms", "einsum's epilogue", "grouped epilogue"]
)
def test_compiled_in_one_graph(name):
    ours, theirs, shapes = CASES[name]
    assert_follows(compiled(ours, dynamic=True)[0], theirs, randoms(shapes), 1e-12)


@on("torch_cpu", "torch_gpu")
def test_one_compile_serves_every_m(target):
    function, graphs = compiled(mlp, "inductor" if target.on_gpu else "aot_eager")
    for m in (72, 80, 99):
        inputs = randoms([(m, 64), (128, 64), (128, 64), (64, 128)], torch.bfloat16, target.device)
        torch._dynamo.mark_dynamic(inputs[0], 0)
        assert_follows(function, plain_mlp, inputs, 2**-6)
    assert len(graphs) == 1


@exhaustive
@on("torch_cpu", "torch_gpu")
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_calls_a_product_without_the_dispatcher(target, dynamic):
    from torch._inductor.utils import run_and_get_code

    def chain(a, b, c):
        left, right = gs.matmul(a, (b, c), epilogue=lambda x, y: (x + 2, y))
        return gs.matmul(gs.matmul(left, right.T), left)  # two calls that differ only in their shapes

    def inputs(m, seed, offset=0):
        b, c = (integers(16, 8, seed=seed + i).to(target.device) for i in (1, 2))
        return integers(offset + m * 16, seed=seed).to(target.device)[offset:].view(m, 16), b, c

    function = torch.compile(chain, fullgraph=True, dynamic=dynamic)
    _, (code,) = run_and_get_code(function, *inputs(24, 0))
    assert code.count("kernel_for_site(None)(" if dynamic else "kernel_for_site('") == 3
    for given in (inputs(24, 3), inputs(24, 6, offset=1), inputs(40, 9), inputs(24, 12)):
        assert torch.equal(function(*given), chain(*given))


@exhaustive
def test_numbers_that_change():
    function, graphs = compiled(lambda a, b, s, n: gs.matmul(a, b, epilogue=lambda v: gs.tanh(v * s) + n))
    for i in range(2, 12):
        ours, theirs = (
            (lambda a, b, i=i: function(a, b, 1 / i, i)),
            (lambda a, b, i=i: (a @ b / i).tanh() + i),
        )
        assert_follows(ours, theirs, randoms([(3, 4), (4, 5)]), 1e-12)
    assert len(graphs) == 2  # the first took them for constants


@exhaustive
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_with_formats_and_autocast(dynamic):
    x, w = randoms([(5, 32), (32, 32)], torch.float32)
    coded, sparse = gs.quantize(w.detach(), group=16), gs.BlockSparse.from_dense(w.tril(-16), 16)

    def layers(x, _):
        with torch.autocast("cpu"):
            return gs.linear(
                gs.linear(x, coded, epilogue=gs.relu), sparse, params=gs.Params(), out_dtype="float32"
            )

    inputs = [x, sparse.values.requires_grad_()]
    found = with_gradients(compiled(layers, dynamic=dynamic)[0], inputs)
    torch.testing.assert_close(found, with_gradients(layers, inputs), rtol=0, atol=0)


@exhaustive
def test_compiled_with_out_and_a_plan():
    a, b = (x.detach() for x in randoms([(3, 4), (4, 5)]))
    out, run = torch.zeros(3, 5), gs.plan(a, b, epilogue=lambda acc: acc * 0.5)
    compiled(lambda a, b, out: run(a, b, out=out))[0](a, b, out)
    torch.testing.assert_close(out, (a @ b / 2).float())


@exhaustive
def test_each_plan_keeps_its_own_functions_and_numbers():
    def planned(scale, function):
        def epilogue(acc, bias):
            return function(acc * scale + bias)

        return gs.plan(a, b, a[0], b[0], transform_a=lambda x, shift: x - shift, epilogue=epilogue)

    a, b = integers(3, 4), integers(4, 5, seed=1)
    ours, _ = compiled(lambda run, a: run(a, b, a[1], b[1]))
    for run in (planned(2, gs.relu), planned(3, gs.relu), planned(3, abs), planned(0.5, abs)):
        assert_same(ours(run, a), run(a, b, a[1], b[1]))
    with pytest.raises(TypeError, match="takes 1 right operands, and was given 2"):
        torch.compile(lambda a: run(a, (b, b), a[1], b[1]), backend="aot_eager")(a)


@exhaustive
def test_a_plan_that_is_made_while_compiling():
    def square(x):
        return gs.plan(x, x, epilogue=gs.relu)(x, x) + 1

    x = integers(4, 4)
    assert_same(torch.compile(square, backend="aot_eager")(x), square(x))


def test_dynamo_traces_only_the_front_end():
    def products(x):
        y = gs.linear(x, coded, x[0], epilogue=lambda v: gs.where(gs.row() > 1, gs.silu(v), v))
        y = gs.gemm(y, sparse.T, x, alpha=2, params=gs.Params(split=1), transform_a=gs.relu)
        y = gs.matmul(y, gs.Layout(w, (16, 16), lambda i, j: (j, 15 - i)).T)
        return gs.einsum("ij,jk", gs.grouped_matmul(y, w[None], ends), w, out_dtype="float64")

    def backend(graph, _):
        traced.update(torch._guards.TracingContext.get().traced_code)
        return graph

    x, w, ends, traced = integers(3, 16), integers(16, 16, seed=1), torch.tensor([3]), set()
    coded, sparse = gs.quantize(w, group=16), gs.BlockSparse.from_dense(w, 16)
    assert_same(torch.compile(products, backend=backend, fullgraph=True)(x), products(x))
    package = Path(gs.__file__).parent
    ours = [x for x in traced if package in Path(x.co_filename).parents]
    assert "_flattened" in {x.co_name for x in ours}
    assert {x.co_name for x in ours if "frontends" not in x.co_filename} <= {
        *("einsum", "gemm", "grouped_matmul", "linear", "matmul", "dynamo", "relu", "row", "silu", "where"),
        *("T", "__post_init__", "replaced", "pinned", "<dictcomp>", "<genexpr>", "<lambda>"),
    }


@exhaustive
@pytest.mark.parametrize("strict", [True, False])
def test_export_of_formats_and_out(strict):
    class Block(torch.nn.Module):
        def forward(self, x):
            y = gs.linear(
                gs.linear(x, coded, epilogue=gs.relu), sparse, epilogue=lambda v: v * scale + np.sqrt(2)
            )
            return gs.matmul(y, w, out=torch.empty_like(x))

    w, scale = integers(16, 16, seed=1), np.float64(0.3)
    coded, sparse = gs.quantize(w, group=16), gs.BlockSparse.from_dense(w, 16)
    shapes = ({0: torch.export.Dim("m")},)
    program = torch.export.export(Block(), (integers(3, 16),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    assert_same(torch.export.load(file).module()(integers(5, 16)), Block()(integers(5, 16)))


@exhaustive
def test_a_public_function_is_compiled_by_itself():
    x = integers(4, 4)
    ours, graphs = compiled(gs.matmul)
    assert_same(ours(x, x, epilogue=gs.relu), (x @ x).relu())
    assert len(graphs) == 1


@exhaustive
def test_complex_gradients_across_a_graph_break():
    def ours(a, b):
        return gs.einsum("ij,kj", a, gs.gemm(b, b.mH, b @ b.mH, alpha=0) @ b)

    inputs = [torch.randn(3, 4, dtype=torch.complex128, requires_grad=True) for _ in range(2)]
    found = with_gradients(torch.compile(ours, backend="aot_eager"), inputs)
    torch.testing.assert_close(found, with_gradients(lambda a, b: a @ (b @ b.mH @ b).T, inputs))


@exhaustive
def test_what_the_operator_cannot_hold_breaks_the_graph():
    min_plus = gs.MIN_PLUS.recorded().typed(np.dtype("float32"))

    def paths(x):
        return gs.linear(x + 1, x, operator=min_plus, transform_b=gs.sqrt, max_sms=2) * 2

    x = torch.rand(4, 4)
    assert torch.equal(torch.compile(paths, backend="aot_eager")(x), paths(x))
    with pytest.raises(NotImplementedError, match="leave the product out"):
        make_fx(paths)(x)


@exhaustive
def test_export_and_make_fx():
    class Block(torch.nn.Module):
        def forward(self, x, gate, up, down):
            return mlp(x, gate, up, down)

    inputs, file = randoms(CASES["mlp"][2]), io.BytesIO()
    others = [*randoms([(7, 8)]), *inputs[1:]]
    shapes = {0: torch.export.Dim("m")}, None, None, None
    torch.export.save(torch.export.export(Block(), tuple(inputs), dynamic_shapes=shapes), file)
    file.seek(0)
    assert_follows(torch.export.load(file).module(), plain_mlp, others, 1e-12)
    for mode in ("real", "symbolic"):
        assert_follows(make_fx(mlp, tracing_mode=mode)(*inputs), plain_mlp, others, 1e-12)


def test_a_description_is_never_evaluated():
    import gemmsmith.torch  # noqa: F401

    with pytest.raises(ValueError, match="no part of a product"):
        torch.ops.gemmsmith.product([torch.ones(1)], 1, [], "print('text')")


def test_a_meta_tensor_beside_a_real_one():
    with pytest.raises(ValueError, match="one device, not on cpu and meta"):
        gs.matmul(torch.ones(3, 4, device="meta"), torch.ones(4, 4))
    with pytest.raises(ValueError, match="one device, not on cpu and meta"):
        gs.matmul(torch.ones(3, 4), torch.ones(4, 4, device="meta"))


def test_equal_gradients_share_no_memory_when_compiled():
    def branches(x, w, v, a, b):
        return gs.linear(x, w, a) + gs.linear(x, v, b)

    x = torch.randn(4, 4)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((4, 4), (4, 4), 4, 4)]
    compiled = torch.compile(branches, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        compiled(x, *leaves).sum().backward()
    for leaf, once in zip(leaves, torch.autograd.grad(branches(x, *leaves).sum(), leaves), strict=True):
        torch.testing.assert_close(leaf.grad, 2 * once)
