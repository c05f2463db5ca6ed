"""Products of JAX's arrays, eagerly and under jit, grad and vmap, against JAX's own."""

import numpy as np
import pytest
from support.targets import cases

import gemmsmith as gs

jax = pytest.importorskip("jax")
jnp = jax.numpy
exhaustive = pytest.mark.exhaustive


def drawn(*shapes, dtype="float32"):
    """Small integers, whose products are exact."""
    rng = np.random.default_rng(len(shapes))
    return [rng.integers(-2, 3, shape).astype(np.dtype(dtype)) for shape in shapes]


def same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert isinstance(x, jax.Array)
        np.testing.assert_array_equal(np.asarray(x), np.asarray(y), strict=True)


def on_host(function, *arrays):
    """JAX's own answer. On the CPU it compiles quickly, and never rounds to tf32."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*arrays)


def with_gradients(function):
    def both(*arrays):
        results, pull = jax.vjp(function, *arrays)
        return results, pull(
            jax.tree.map(lambda x: (jnp.arange(x.size) % 3 - 1).reshape(x.shape).astype(x.dtype), results)
        )

    return both


def check(ours, theirs, arrays):
    same(jax.jit(with_gradients(ours))(*arrays), on_host(with_gradients(theirs), *arrays))


OFFSETS = np.array([2, 2, 6], np.int32)  # of 8 rows


def by_groups(x, w):
    return jnp.concatenate([x[:2] @ w[0], x[2:6] @ w[2], jnp.zeros((2, w.shape[2]), x.dtype)])


def einsum(subscripts, *shapes):
    return (lambda *x: gs.einsum(subscripts, *x), lambda *x: jnp.einsum(subscripts, *x), shapes)


FUNCTIONS = {
    "linear": (
        lambda x, w, bias: gs.linear(x, w, bias, epilogue=lambda acc: acc * acc),
        lambda x, w, bias: (x @ w.T + bias) ** 2,
        [(2, 3, 8), (5, 8), (5,)],
    ),
    "tuples": (
        lambda x, g, u, s: gs.matmul(x, (g, u), epilogue=lambda g, u: (s * g * u, g + gs.column())),
        lambda x, g, u, s: (s * (x @ g) * (x @ u), x @ g + jnp.arange(5)),
        [(3, 8), (8, 5), (8, 5), (3, 1)],
    ),
    "transforms": (
        lambda x, w, s, t: gs.linear(
            x, w, transform_a=lambda x: x * x + s, transform_b=lambda w: t * w - gs.row()
        ),
        lambda x, w, s, t: (x * x + s) @ (t * w - jnp.arange(5)[:, None]).T,
        [(2, 3, 4), (5, 4), (4,), (5, 1)],
    ),
    "grouped": (
        lambda x, w, c: gs.grouped_matmul(x, w, OFFSETS, epilogue=lambda acc: acc * c + c),
        lambda x, w, c: (by_groups(x, w) * c + c) * (jnp.arange(8) < 6)[:, None],
        [(8, 4), (3, 4, 5), (5,)],
    ),
    "einsum": (
        lambda q, k, c: gs.einsum("bshd,bthd->bhts", q, k, epilogue=lambda acc: acc * c),
        lambda q, k, c: jnp.einsum("bshd,bthd->bhts", q, k) * c,
        [(2, 3, 4, 5), (2, 6, 4, 5), (4, 1, 3)],
    ),
}
MORE_FUNCTIONS = {
    "gemm": (
        lambda a, b, c: gs.gemm(a, b, c, alpha=2, beta=-3),
        lambda a, b, c: 2 * a @ b - 3 * c,
        [(3, 4), (4, 5), (3, 5)],
    ),
    "zero_alpha": (
        lambda a, b, c: gs.gemm(a, b, c, alpha=0),
        lambda a, b, c: c + 0,
        [(3, 4), (4, 5), (3, 5)],
    ),
    "broadcast": (gs.matmul, jnp.matmul, [(2, 1, 3, 4), (3, 4, 5)]),
    "row": (lambda a, b, c: gs.gemm(a, b, c), lambda a, b, c: a @ b + c, [(4,), (2, 4, 5), (2, 5)]),
    "column": (lambda a, b, c: gs.gemm(a, b, c), lambda a, b, c: a @ b + c, [(3, 4), (4,), (3,)]),
    "dot": (lambda a, b, c: gs.gemm(a, b, c), lambda a, b, c: a @ b + c, [(4,), (4,), ()]),
    "no_k": (gs.matmul, jnp.matmul, [(3, 0), (0, 5)]),
    "no_m": (gs.linear, lambda x, w: x @ w.T, [(0, 4), (5, 4)]),
    "own_transposes": (
        lambda a, b: gs.matmul(a.T, b.transpose(1, 2, 0)),
        lambda a, b: a.T @ b.transpose(1, 2, 0),
        [(4, 3), (5, 2, 4)],
    ),
    "one_result_unused": (lambda a, b: gs.matmul(a, (b, b))[1], jnp.matmul, [(3, 4), (4, 5)]),
    "chain": einsum("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
    "diagonal": einsum("iij,jk->ki", (3, 3, 4), (4, 2)),
    "lone_sum": einsum("ijk,l->lj", (2, 3, 4), (5,)),
    "trace": einsum("ii", (3, 3)),
    "transpose": einsum("ijk->kij", (2, 1, 4)),
    "elementwise": einsum("ij,kj->kij", (2, 3), (4, 3)),
    "ellipsis": einsum("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 2)),
}


@cases(("ours", "theirs", "shapes"), FUNCTIONS)
def test_values_and_gradients(anywhere, ours, theirs, shapes):
    check(ours, theirs, drawn(*shapes))


def test_a_diagonal_on_either_side(anywhere):
    def products(diagonal, linear):
        def of(x, v):
            scaled = jax.vmap(lambda row: x @ diagonal(row))(x)
            return x @ diagonal(v), diagonal(v) @ x.T, linear(diagonal(v), x), scaled

        return of

    arrays = drawn((3, 4), (4,))
    expected = on_host(products(jnp.diag, lambda x, w: x @ w.T), *arrays)
    same(jax.jit(products(gs.Diagonal, gs.linear))(*arrays), expected)


@exhaustive
@cases(("ours", "theirs", "shapes"), MORE_FUNCTIONS)
def test_more_values_and_gradients(on_cpu, ours, theirs, shapes):
    check(ours, theirs, drawn(*shapes))


@exhaustive
@cases(("ours", "theirs", "shapes"), FUNCTIONS)
def test_vmap_over_each_array(on_cpu, ours, theirs, shapes):
    def each(function):
        def mapped(*arrays):
            alone = [
                jax.vmap(lambda x, i=i: with_gradients(function)(*arrays[:i], x, *arrays[i + 1 :]), -1)(
                    jnp.stack([x, x + 1], -1)
                )
                for i, x in enumerate(arrays)
            ]
            return alone, with_gradients(jax.vmap(function))(*(jnp.stack([x, -x]) for x in arrays))

        return jax.jit(mapped)(*drawn(*shapes))

    same(each(ours), each(theirs))


@exhaustive
@pytest.mark.parametrize("name", ["linear", "grouped"])
def test_second_derivatives_and_remat(on_cpu, name):
    def twice(function):
        first = jax.grad(lambda *x: (jax.checkpoint(function)(*x) ** 2).sum() / 64, (0, 1))
        return jax.jit(jax.grad(lambda *x: sum(y.sum() for y in first(*x)), (0, 1, 2)))(*drawn(*shapes))

    ours, theirs, shapes = FUNCTIONS[name]
    same(twice(ours), twice(theirs))


def test_a_layer_in_bfloat16_eagerly_and_mapped(on_kernels):
    def ours(x, w, bias):
        return gs.linear(x, w, bias, epilogue=lambda acc: gs.where(acc > 0, acc, 0))

    def theirs(x, w, bias):
        return jax.nn.relu(x @ w.T + bias)

    values = drawn((2, 9, 13), (24, 13), (24,), dtype=jnp.bfloat16)  # rows of 13 go through scratch memory
    expected, arrays = on_host(with_gradients(theirs), *values), list(map(jnp.asarray, values))
    same(ours(*arrays), expected[0])
    same(jax.jit(with_gradients(jax.vmap(ours, (0, None, None))))(*arrays), expected)


@exhaustive
def test_a_gated_layer_in_a_scan_is_close(anywhere):
    def ours(x, gate, up):
        return gs.linear(x, (gate, up), epilogue=lambda g, u: gs.silu(g) * u, batch_invariant=True, max_sms=2)

    def loss(layer):
        def step(x, weights):
            return layer(x, *weights), None

        return jax.grad(lambda x, *weights: jax.lax.scan(step, x, weights)[0].sum(), (0, 1, 2))

    rng = np.random.default_rng(0)
    arrays = [rng.normal(0, 0.4, shape).astype("f") for shape in [(5, 8), (2, 8, 8), (2, 8, 8)]]
    expected = on_host(loss(lambda x, gate, up: jax.nn.silu(x @ gate.T) * (x @ up.T)), *arrays)
    for x, y in zip(jax.jit(loss(ours))(*arrays), expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-6)


@exhaustive
def test_gradients_with_no_jit(on_cpu):
    x, w = map(jnp.asarray, drawn((3, 4), (5, 4)))
    same(jax.grad(lambda w: gs.linear(x, w).sum())(w), np.tile(np.asarray(x).sum(0), (5, 1)))
    of_number = jax.grad(lambda s: gs.linear(x, w, epilogue=lambda acc: s * acc).sum())(2.0)
    same(of_number, (x @ w.T).sum())


@exhaustive
def test_a_weight_that_a_transform_decodes(on_cpu):
    (codes,), arrays = drawn((5, 4), dtype="int8"), drawn((3, 4), (5, 1), dtype=jnp.bfloat16)
    check(
        lambda x, s: gs.linear(x, codes, transform_b=lambda w: w * s), lambda x, s: x @ (codes * s).T, arrays
    )


def test_keywords_travel(anywhere):
    a, b = drawn((5, 8), (8, 6))
    x, y, c = jnp.asarray(a), jnp.asarray(b), jnp.asarray(a @ b)
    same(gs.matmul(x, y, operator=gs.MIN_PLUS), (a[:, :, None] + b).min(1))
    pinned = gs.Params(kernel="mma")
    same(gs.matmul(x, b, precision="tf32", params=pinned, epilogue=lambda acc: c * 3 - acc), 2 * a @ b)


@exhaustive
def test_other_types(anywhere):
    a, b, c = drawn((16, 256), (256, 16), (16, 16))
    fp8, scales = jnp.float8_e4m3fn, np.array([[1, 2]] * 16, np.float32)
    scaled = gs.matmul(
        jnp.asarray(a.astype(fp8)), b.astype(fp8), scale_a=scales, scale_b=2.0, out_dtype=jnp.float32
    )
    same(scaled, 2 * (a * scales.repeat(128, 1)) @ b)
    z = (c + 1j * c.T).astype(np.complex64)
    same(gs.matmul(jnp.asarray(z), z, epilogue=lambda acc: acc * 1j), z @ z * 1j)


def test_numbers_keep_their_signs(on_cpu):
    one = jnp.ones((1, 1))
    assert [gs.matmul(one, one, epilogue=lambda acc, x=x: acc / x).item() for x in (0.0, -0.0)] == [
        np.inf,
        -np.inf,
    ]


def test_no_weight_is_transposed_in_memory(on_cpu):
    def loss(x, w, v):
        return gs.matmul(gs.linear(x, w), v.T).sum()

    x, w, v = drawn((3, 8), (5, 8), (7, 5))
    program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(x, w, v).compile().as_text()
    assert program.count('custom_call_target="gemmsmith_product"') == 5
    assert " transpose(%" not in program
    assert " copy(" not in program
    assert "transpose[" not in str(jax.make_jaxpr(jax.grad(lambda x, w: gs.linear(x, w).sum(), (0, 1)))(x, w))


def test_explain_and_plan(on_cpu):
    a, b = map(jnp.asarray, drawn((3, 8), (8, 5)))
    with gs.simulate("sm_90"):
        assert gs.explain(a, b).kernel == gs.explain(np.asarray(a), np.asarray(b)).kernel
    same(jax.jit(gs.plan(a, b))(a, b), np.asarray(a) @ np.asarray(b))


def gradient(function):
    return lambda x: jax.grad(lambda x: function(x).real.sum().astype("float32"))(x)


MISTAKES = {
    "out": (lambda x: gs.matmul(x, x, out=x), TypeError, "use what the call returns"),
    "einsum_out": (lambda x: gs.einsum("ij,jk", x, x, out=x), TypeError, "use what the call returns"),
    "jnp": (lambda x: gs.matmul(x, x, epilogue=lambda acc: jnp.tanh(acc)), TypeError, "gs.exp"),
    "nn": (lambda x: gs.matmul(x, x, epilogue=jax.nn.gelu), TypeError, "gs.exp"),
    "shapes": (lambda x: gs.matmul(x, x[:3]), ValueError, "3"),
    "line": (
        lambda x: (lambda c: gs.matmul(x, x, epilogue=lambda acc: c + acc))(x[:3]),
        ValueError,
        r"c \+ acc",
    ),
    "x64": (lambda x: gs.matmul(x, x, out_dtype="float64"), TypeError, "jax_enable_x64"),
    "semiring": (gradient(lambda x: gs.matmul(x, x, operator=gs.BOOLEAN)), NotImplementedError, "semiring"),
    "not_analytic": (
        gradient(lambda x: gs.matmul(x * 1j, x * 1j, epilogue=abs)),
        NotImplementedError,
        "complex",
    ),
    "diagonal": (gradient(lambda x: x @ gs.Diagonal(x[0])), NotImplementedError, "Diagonal"),
    "sparse": (
        lambda x: gs.matmul(x, gs.BlockSparse.from_dense(np.eye(4, dtype="f"))),
        TypeError,
        "BlockSparse",
    ),
    "quantize": (gs.quantize, TypeError, "Codebook"),
}


@cases(("function", "kind", "words"), MISTAKES)
def test_mistakes_are_found_while_tracing(on_cpu, function, kind, words):
    with pytest.raises(kind, match=words):
        jax.eval_shape(function, jax.ShapeDtypeStruct((4, 4), "float32"))


def test_an_einsum_of_numpys_arrays_closes_over_a_tracer(on_cpu):
    a, b, s = drawn((3, 4), (4, 5), (5,))
    check(lambda s: gs.einsum("ij,,jk", a, 2, b, epilogue=lambda acc: acc * s), lambda s: 2 * a @ b * s, [s])


@pytest.mark.parametrize(
    "gram",
    [lambda x: gs.linear(x, x), jax.jit(lambda x: gs.matmul(x, x.T)), jax.jit(lambda x: gs.matmul(x.T, x))],
)
def test_a_symmetric_product_computes_one_triangle(on_kernels, gram):
    """The two triangles of a complex product would be rounded differently."""
    parts = np.random.default_rng(0).standard_normal((2, 40, 40))
    x = (parts[0] + 1j * parts[1]).astype(np.complex64)
    found = np.asarray(gram(jnp.asarray(x)))
    assert np.array_equal(found, found.T)
    assert np.allclose(found, x @ x.T, atol=1e-4) or np.allclose(found, x.T @ x, atol=1e-4)
