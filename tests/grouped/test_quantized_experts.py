"""Experts of fp8, of 8-bit integers, of codes, or behind a transform are multiplied with no copy."""

import ml_dtypes
import numpy as np
import pytest
from support.codebooks import BYTES, coded
from support.compiling import complaints
from support.layouts import AWKWARD, ROWS, Layout
from support.numbers import BF16, F16, F32, assert_equal, integers
from support.quantized import quantized
from support.targets import Target, cases, everywhere, on

import gemmsmith as gs
from gemmsmith.api.quantized_weight import quantization_of
from gemmsmith.backends.device import H200
from gemmsmith.planner.families import grouped

E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
I8, U8, I32 = map(np.dtype, (np.int8, np.uint8, np.int32))
COLUMNS = Layout(column_major=True, grain=16, gap=16)
OFFSETS = np.array([3, 3, 90, 125], np.int32)  # a short group, an empty one, and one of several tiles
M, G, N, K = 130, len(OFFSETS), 136, 272


def hopper(block_m, block_n, cluster_m=1):
    return gs.Params(kernel="persistent", block_m=block_m, block_n=block_n, cluster_m=cluster_m)


def slow(x):
    return pytest.param(x, marks=pytest.mark.exhaustive)


def expected(tokens, experts, offsets=OFFSETS):
    sums = np.zeros((len(tokens), experts.shape[2]))
    for expert, start, stop in zip(experts, [0, *offsets], offsets, strict=False):
        sums[start:stop] = tokens[start:stop].astype(float) @ expert.astype(float)
    return sums


def run(target, tokens, experts, *, fuses=True, **keywords):
    """Multiply, and check that on Hopper that takes one launch of the wgmma kernel, if it should."""
    arrays = target.input(tokens, BYTES), experts
    result = gs.grouped_matmul(*arrays, target.input(OFFSETS), **keywords)
    if fuses:
        plan = gs.explain(*arrays, offsets=target.input(OFFSETS), device=H200, **keywords)
        assert (plan.params.kernel, len(plan.steps), plan.scratch_bytes) == ("persistent", 1, 0)
    return result


TYPES = {
    "e4m3": (E4M3, E4M3, BF16),
    "mixed": (E5M2, E4M3, F32),
    "int8": (I8, I8, I32),
    "uint8": (U8, U8, I32),
}


@cases("params", {"planned": None, "pairs": slow(hopper(128, 128, 2)), "small": slow(hopper(64, 32))})
@cases("dtypes", TYPES)
def test_bytes(target, dtypes, params):
    tokens, experts = integers((M, K), F32, 1), integers((G, K, N), F32, 2)
    tokens, experts = (abs(tokens) * 50, abs(experts) * 60) if dtypes[0] == U8 else (tokens, experts)
    placed = target.input(experts.astype(dtypes[1]), COLUMNS)
    result = run(target, tokens.astype(dtypes[0]), placed, out_dtype=dtypes[2], params=params)
    target.check(result, expected(tokens, experts), dtypes[2])


@cases("dtype", {"fp8": E4M3, "int8": I8})
def test_gate_and_up_of_bytes_share_a_launch(target, dtype):
    tokens, gate, up = (integers(x, dtype, i) for i, x in enumerate([(M, K), (G, K, 72), (G, K, 72)]))
    stacks = target.input(gate, COLUMNS), target.input(up, COLUMNS)
    result = run(target, tokens, stacks, epilogue=lambda g, u: g - 2 * u, out_dtype=F32)
    target.check(result, expected(tokens, gate) - 2 * expected(tokens, up), F32)


def test_row_major_bytes_are_copied_first(target):
    tokens, experts = integers((M, 48), E4M3, 1), integers((G, 48, 24), E4M3, 2)
    result = run(target, tokens, target.input(experts, ROWS), fuses=False, out_dtype=F32)
    target.check(result, expected(tokens, experts), F32)


def powers_of_two(shape, seed):
    return np.asarray(2.0 ** integers(shape, F32, seed), F32)


def spread(scales, shape):
    """Give each element of an operand its scale."""
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, shape[axis]):
            scales = scales.repeat(128, axis).take(range(shape[axis]), axis)
    return scales


# The shapes of scale_a and of scale_b. K has three blocks, and N two.
SCALES = {
    "tokens_by_blocks": ((M, 3), (G, 3, 2)),
    "tokens_by_columns": slow(((M, 3), (G, 3, N))),
    "rows_and_columns": ((M,), (G, N)),
    "one_each": slow(((), (G,))),
    "only_b": slow((None, (G, 3, 2))),
    "only_a": slow(((M, 3), None)),
    "one_by_blocks": ((), (G, 3, 2)),
    "rows_by_blocks": slow(((M, 1), (G, 3, 2))),
    "blocks_by_columns": slow(((M, 3), (G, N))),
    "blocks_by_experts": slow(((M, 3), (G,))),
    "blocks_by_one": slow(((M, 3), ())),
    "stacked_columns": slow(((M,), (G, 1, N))),
}


def check_scales(target, shapes, **keywords):
    tokens, experts = integers((M, K), E4M3, 1), integers((G, K, N), E4M3, 2)
    scaled = [tokens.astype(float), experts.astype(float)]
    for side, shape in enumerate(shapes):
        if shape is not None:
            scales = powers_of_two(shape or (1,), 3 + side).reshape(shape)
            layout = AWKWARD["steps"] if len(shape) > 1 else ROWS
            keywords["scale_" + "ab"[side]] = target.input(scales, layout) if shape else float(scales)
            if len(shape) < 2 + side:
                scales = scales.reshape(len(scales) if shape else 1, *[1] * side, -1)
            scaled[side] = scaled[side] * spread(scales, scaled[side].shape)
    result = run(target, tokens, target.input(experts, COLUMNS), out_dtype=F32, **keywords)
    target.check(result, expected(*scaled), F32)


@on("simulator", "numpy", "torch_gpu")
@cases("shapes", SCALES)
def test_scales(target, shapes):
    check_scales(target, shapes)


@cases("params", {"pairs": hopper(128, 96, 2), "portable": slow(gs.Params(kernel="portable"))})
def test_scales_by_blocks_on_other_kernels(target, params):
    check_scales(target, SCALES["tokens_by_blocks"], params=params, fuses=params.kernel == "persistent")


@pytest.mark.parametrize("results", [1, 2])
def test_a_tile_of_96_tokens_is_stored_whole(target, results):
    tokens, experts = integers((90, 16), E4M3, 1), integers((1, 16, 64), E4M3, 2)
    given = target.input(tokens), target.input(experts, COLUMNS), target.input(np.int32([90]))
    for got in gs.grouped_matmul(*given, epilogue=lambda acc: (acc,) * results, params=hopper(64, 96)):
        target.check(got, tokens.astype(F32) @ experts[0].astype(F32), BF16)


def check_codebook(target, bits, group, dtype=BF16, shape=(N, K), **keywords):
    n, k = shape
    q, (table, scales) = coded(target, (G * n, k), bits, group, dtype)
    tokens, weights = integers((M, k), dtype, 1), (table.astype(F32) * scales.astype(F32)).reshape(G, n, k)
    result = run(target, tokens, q.T, out_dtype=F32, **keywords)
    target.check(result, expected(tokens, weights.swapaxes(1, 2)), F32)


@everywhere
def test_a_codebook(target):
    check_codebook(target, 4, 128)


@pytest.mark.exhaustive
@cases("params", {"small": hopper(64, 32), "pairs": hopper(128, 128, 2), "wide": hopper(128, 256, 2)})
@pytest.mark.parametrize(("bits", "group"), [(8, None), (4, 32), (2, 64)])
def test_each_kind_of_codebook(target, bits, group, params):
    check_codebook(target, bits, group, F16, params=params)


@cases("params", {"packed": gs.Params(pack=True), "mma": gs.Params(kernel="mma")})
def test_a_codebook_is_decoded_first_for_other_kernels(target, params):
    check_codebook(target, 4, 16, shape=(20, 40), params=params, fuses=False)


@cases("offsets", {"rising": [3, 3, 20, 28], "clamped": [9, -1, 4, 99], "many": np.arange(70) // 2 - 3})
def test_each_expert_may_store_k_in_an_order_of_its_own(target, offsets):
    (w, values), x = quantized(target, "int4_ordered", (len(offsets), 16, 128)), integers((12, 128))
    assert not (target.read(w.arrays["places"]) == target.read(w.arrays["places"])[0]).all()
    index, offsets = np.arange(30, dtype=I32) % 13, np.array(offsets, np.int64)
    given, ends = (gs.gather(target.input(x), target.input(index)), w.mT), target.input(offsets)
    result = gs.grouped_matmul(*given, ends, out_dtype=F32)
    tokens = np.concatenate([x, 0 * x[:1]])[index]
    target.check(result, expected(tokens, values.swapaxes(1, 2), np.maximum.accumulate(offsets).clip(0)), F32)
    assert gs.explain(*given, offsets=ends, device=H200).scratch_bytes == tokens.nbytes


@pytest.mark.parametrize("kernel", ["persistent", "mma", slow("portable")])
@pytest.mark.parametrize("kind", ["int4_ordered", slow("nf4_nested")])
def test_a_product_along_the_rows_decodes_a_few_experts_at_a_time(target, monkeypatch, kind, kernel):
    monkeypatch.setattr(grouped, "_MOST_COPIED_BYTES", 3 * 24 * 64 * 2)
    offsets, x, values = np.int32([3, 3, 9, 10, 20]), integers((22, 24)), integers((5, 64), F32)
    (w, weights), bias = quantized(target, kind, (5, 24, 64)), target.input(values)
    keywords = {
        "epilogue": lambda acc: acc + gs.per_group(bias),
        "params": gs.Params(kernel=kernel, pack=True),
    }
    result = gs.grouped_matmul(target.input(x), w, target.input(offsets), out_dtype=F32, **keywords)
    wanted = expected(x, weights, offsets) + expected(np.ones((22, 1)), values[:, None], offsets)
    target.check(result, wanted, F32)
    assert not target.simulator or [y.name for y in target.simulator.launches[-4::2]] == ["pack"] * 2


@pytest.mark.parametrize(
    "kind", ["int4", "mxfp4", *map(slow, ("int8_zero_points", "fp8", "nvfp4", "nf4_nested"))]
)
@cases(
    "params",
    {"narrow": None, "pairs": hopper(128, 160, 2), "halves": slow(gs.Params(block_n=64, cluster_n=2))},
)
def test_a_product_along_the_rows_decodes_them_as_they_load(target, kind, params):
    (w, values), x, offsets = (
        quantized(target, kind, (3, 200, 192)),
        integers((70, 200)),
        np.int32([3, 3, 66]),
    )
    result = gs.grouped_matmul(target.input(x), w, target.input(offsets), out_dtype=F32, params=params)
    target.check(result, expected(x, values, offsets), F32)
    assert not target.simulator or "pack" not in [y.name for y in target.simulator.launches]


@pytest.mark.exhaustive
@pytest.mark.parametrize("m", [256, 4096, 32768])
@pytest.mark.parametrize("kind", ["int4", "nvfp4"])
def test_those_products_compile_cleanly(kind, m):
    w, old = like(quantized(Target(), kind, (1, 16, 128))[0], (128, 768, 2048)), np.empty((m, 2048), BF16)
    given = {"offsets": np.zeros(128, I32), "epilogue": lambda acc: acc + old, "device": H200}
    assert not complaints(gs.explain(np.empty((m, 768), BF16), w, **given).source)


@on("torch_simulator", "torch_gpu")
def test_the_tokens_gradient_through_a_codebook(target):
    (q, factors), offsets, d = coded(target, (2 * 24, 64), 4, 32), np.int32([3, 9]), integers((9, 24))
    x = target.input(integers((9, 64))).requires_grad_()
    gs.grouped_matmul(x, q.T, target.input(offsets)).backward(target.input(d))
    weights = np.multiply(*(y.astype(F32) for y in factors)).reshape(2, 24, 64)
    assert_equal(target.read(x.grad), expected(d, weights, offsets).astype(BF16))


def test_the_copy_of_many_experts_is_bounded():
    w = like(quantized(Target(), "int4", (1, 16, 128))[0], (128, 768, 2048))
    plan = gs.explain(
        np.empty((512, 768), BF16), w, offsets=np.zeros(128, I32), device=H200, params=gs.Params(pack=True)
    )
    assert 0 < plan.scratch_bytes <= 2**27


@pytest.mark.parametrize("stacks", [1, 2])
@pytest.mark.parametrize("kind", ["mxfp4", "int4"])
def test_two_blocks_share_an_sm_for_few_tokens(target, kind, stacks):
    (w, values), x = quantized(target, kind, (3, 136, 320)), integers((40, 320))
    offsets, weights = np.int32([1, 12, 38]), values.swapaxes(1, 2)
    large = like(w, (128, 1024, 2048)).mT
    keywords = {"epilogue": lambda *accs: sum(accs), "out_dtype": F32}
    plan = gs.explain(
        np.empty((256, 2048), BF16), (large,) * stacks, offsets=np.zeros(128, I32), device=H200, **keywords
    )
    assert f"({2 * H200.multiprocessors} blocks" in plan.steps[0]
    result = gs.grouped_matmul(
        target.input(x), (w.mT,) * stacks, target.input(offsets), params=plan.params, **keywords
    )
    target.check(result, stacks * expected(x, weights, offsets), F32)


def decoding_layer(stacks, of_b=(16, 8), **keywords):
    """Explain a product of 128 experts of fp8 with two tokens each. With two stacks, it gathers them."""
    x, w = np.empty((256, 2048), E4M3), np.empty((128, 1024, 2048), E4M3).swapaxes(1, 2)
    keywords = {"epilogue": lambda *accs: sum(accs), "offsets": np.zeros(128, I32), "device": H200} | keywords
    scales = {"scale_a": np.empty((256, 16), F32), "scale_b": (np.empty((128, *of_b), F32),) * stacks}
    return gs.explain(
        gs.gather(x, np.zeros(256, I32)) if stacks > 1 else x, (w,) * stacks, **scales, **keywords
    )


@pytest.mark.parametrize("stacks", [1, 2])
def test_two_blocks_share_an_sm_for_few_tokens_of_fp8(target, stacks):
    plan, index = decoding_layer(stacks), np.arange(M) * 7 % M
    assert f"({2 * H200.multiprocessors} blocks" in plan.steps[0]
    x, w = integers((M, K), E4M3, 1), integers((G, K, N), E4M3, 2)
    of_x, of_w, tokens = powers_of_two((M, 3), 3), powers_of_two((G, 3, 2), 4), target.input(x, BYTES)
    tokens, x = (gs.gather(tokens, target.input(index)), x[index]) if stacks > 1 else (tokens, x)
    scales = {"scale_a": target.input(of_x), "scale_b": (target.input(of_w),) * stacks}
    arrays = tokens, (target.input(w, COLUMNS),) * stacks, target.input(OFFSETS)
    result = gs.grouped_matmul(
        *arrays, epilogue=lambda *accs: sum(accs), out_dtype=F32, params=plan.params, **scales
    )
    target.check(
        result,
        stacks * expected(*(y.astype(float) * spread(z, y.shape) for y, z in ((x, of_x), (w, of_w)))),
        F32,
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("of_b", [(16, 8), (16, 1024)], ids=str)
@pytest.mark.parametrize("stacks", [1, 2])
def test_those_tiles_compile_cleanly(stacks, of_b):
    bias = np.empty((128, 1024), BF16)
    for epilogue in (lambda *accs: sum(accs), lambda *accs: gs.silu(accs[0] + gs.per_group(bias)) * accs[-1]):
        assert not complaints(decoding_layer(stacks, of_b, epilogue=epilogue).source)


def test_a_pinned_wide_tile_has_its_sm_to_itself():
    w, params = (
        like(quantized(Target(), "int4", (1, 16, 128))[0], (128, 1024, 2048)),
        gs.Params(block_n=256, stages=2),
    )
    plan = gs.explain(
        np.empty((256, 2048), BF16), w.mT, offsets=np.zeros(128, I32), params=params, device=H200
    )
    assert f"({H200.multiprocessors} blocks" in plan.steps[0]


def like(w, shape):
    """Return a weight of the same format with another shape, whose memory is never touched."""
    metadata = w.metadata | {"shape": shape}
    shapes = quantization_of(*list(metadata.values())[:-1]).array_shapes
    return w.from_arrays(
        metadata, {name: np.empty(shapes[name], x.dtype) for name, x in w.to(None).arrays.items()}
    )


def test_a_block_takes_tiles_of_several_groups(target):
    check_codebook(target, 4, 128, params=hopper(64, 64), max_sms=2)
    check_scales(target, SCALES["tokens_by_blocks"], params=hopper(64, 64), max_sms=2)


@pytest.mark.parametrize("architecture", ["sm_80", "gfx942"])
def test_other_gpus(architecture):
    with gs.simulate(architecture):
        check_codebook(Target(), 4, 16, shape=(20, 40), fuses=False)


@on("simulator", "numpy", "torch_gpu")
@cases("layout", {"columns": COLUMNS, "rows": slow(ROWS)})
def test_a_transform_of_the_experts(target, layout):
    tokens, experts = integers((M, 88), seed=1), integers((G, 88, N), seed=2)
    arrays = integers((N,), seed=3), integers((88, 1), seed=4)
    of_columns, of_k = map(target.input, arrays)
    placed = target.input(experts, layout)
    result = run(target, tokens, placed, transform_b=lambda w: w * of_columns + of_k, out_dtype=F32)
    target.check(result, expected(tokens, experts.astype(F32) * arrays[0] + arrays[1]), F32)


@on("simulator", "numpy", "torch_gpu")
def test_transforms_that_take_a_copy(target):
    tokens, experts = integers((M, 40), seed=1), integers((G, 40, 24), I8, 2)
    functions = {"transform_a": gs.relu, "transform_b": lambda w: (w + 1).astype(BF16)}
    result = run(target, tokens, target.input(experts), fuses=False, out_dtype=F32, **functions)
    target.check(result, expected(np.maximum(tokens.astype(F32), 0), experts + 1), F32)


def test_a_tuple_of_codebooks_with_a_bias_for_each_group(target):
    (gate, gate_factors), (up, up_factors) = (
        coded(target, (G * 24, 64), 4, 32),
        coded(target, (G * 24, 64), 8, 32),
    )
    tokens, values = integers((M, 64), seed=1), integers((G, 24), F32, 2)
    bias = target.input(values)
    keywords = {"epilogue": lambda g, u: g - 2 * u + gs.per_group(bias), "out_dtype": F32}
    result = run(target, tokens, (gate.T, up.T), fuses=False, **keywords)
    g, u = ((x.astype(F32) * y).reshape(G, 24, 64).swapaxes(1, 2) for x, y in (gate_factors, up_factors))
    target.check(result, expected(tokens, g - 2 * u) + expected(np.ones((M, 1)), values[:, None]), F32)


def test_gradients_reach_the_tokens_through_a_codebook_and_a_transform():
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-3, 4, (M, 32), generator=generator).float().requires_grad_()
    q = gs.quantize(torch.randn(G * 8, 32, generator=generator), bits=4, group=16)
    dense, offsets = q.dequantize(torch.float32).reshape(G, 8, 32).mT, torch.from_numpy(OFFSETS)
    found = gs.grouped_matmul(x, q.T, offsets, transform_a=gs.relu)
    plain = gs.grouped_matmul(x.relu(), dense, offsets)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, plain)))
    with pytest.raises(NotImplementedError, match="a grouped product with transform_b"):
        gs.grouped_matmul(x, dense, offsets, transform_b=gs.relu).sum().backward()


def scaled_layer(tokens, experts, offsets, of_tokens, of_experts):
    return gs.grouped_matmul(tokens, experts, offsets, scale_a=of_tokens, scale_b=of_experts)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shapes", [((M, 3), (G, 3, 2)), ((M, 1), (G, N)), ((M, 3), (G,))], ids=str)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_scales_in_a_compiled_function(framework, shapes):
    library = pytest.importorskip(framework)
    arrays = integers((M, K), E4M3, 1), integers((G, K, N), E4M3, 2), OFFSETS
    arrays += tuple(powers_of_two(x, 3) for x in shapes)
    if framework == "jax":
        found = np.asarray(library.jit(scaled_layer)(*arrays))
    else:
        tensors = [library.from_numpy(x.astype(F32)).to(library.float8_e4m3fn) for x in arrays[:2]]
        compiled = library.compile(scaled_layer, fullgraph=True, backend="aot_eager")
        found = compiled(*tensors, *map(library.from_numpy, arrays[2:])).float().numpy()
    assert_equal(found.astype(F32), scaled_layer(*arrays).astype(F32))


@pytest.mark.exhaustive
def test_a_codebook_in_a_compiled_function():
    torch = pytest.importorskip("torch")
    x, weights = (torch.from_numpy(integers(shape, F32)) for shape in [(M, 32), (G * 8, 32)])
    q, offsets = gs.quantize(weights, bits=4, group=16), torch.from_numpy(OFFSETS)

    def layer(x):
        return gs.grouped_matmul(x, q.T, offsets)

    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


TOKENS, EXPERTS = np.zeros((M, K), E4M3), np.zeros((G, K, N), E4M3)


@cases(
    "keywords,reason",
    {
        "too_few_experts": ({"scale_b": np.ones((G - 1, 3, 2), F32)}, "For 4 experts"),
        "one_matrix": ({"scale_b": np.ones((3, 2), F32)}, "For 4 experts"),
        "transposed": ({"scale_b": np.ones((G, 2, 3), F32)}, r"needs \(3, 136\) or \(3, 2\)"),
        "blocks_of_tokens": ({"scale_a": np.ones((2, 3), F32)}, "2 rows for 130 tokens"),
    },
)
def test_scales_of_the_wrong_shape_are_refused(keywords, reason):
    with pytest.raises(ValueError, match=reason):
        gs.grouped_matmul(TOKENS, EXPERTS, OFFSETS, **keywords)


@pytest.mark.parametrize(("shape", "transposes"), [((32, 32), False), ((30, 32), True), ((32, 48), True)])
def test_a_codebook_that_is_no_stack_is_refused(shape, transposes):
    q = gs.Codebook(np.zeros(shape, U8), np.zeros(256, F32))
    with pytest.raises(ValueError, match=r"\[g \* n, k\]"):
        gs.grouped_matmul(np.zeros((M, 32), F32), q.T if transposes else q, OFFSETS)


def large(kind, m):
    dtype = {"fp8": E4M3, "blocks": E4M3, "columns": E4M3, "int8": I8}.get(kind, BF16)
    experts, keywords = np.empty((8, 2048, 2048), dtype).swapaxes(1, 2), {}
    if kind in ("blocks", "columns"):
        of_b = np.empty((8, 16, 16 if kind == "blocks" else 2048), F32)
        keywords = {"scale_a": np.empty((m, 16), F32), "scale_b": of_b}
    elif kind == "transform":
        keywords = {"transform_b": gs.relu}
    elif kind == "codes":
        arrays = np.empty((8 * 2048, 1024), U8), np.zeros(16, BF16), np.empty((8 * 2048, 16), BF16)
        experts = gs.Codebook(*arrays, bits=4, group=128).T
    return gs.explain(np.empty((m, 2048), dtype), experts, offsets=np.zeros(8, I32), device=H200, **keywords)


@pytest.mark.exhaustive
@pytest.mark.parametrize("m", [64, 8192])
@pytest.mark.parametrize("kind", ["fp8", "blocks", "columns", "int8", "transform", "codes"])
def test_the_compiler_has_no_complaint(kind, m):
    assert not complaints(large(kind, m).source)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["int4", "mxfp4", "nvfp4"])
def test_the_tiles_of_a_decoding_layer_compile_cleanly(kind):
    w = like(quantized(Target(), kind, (1, 16, 128))[0], (128, 1024, 2048)).mT
    x, offsets = np.empty((256, 2048), BF16), np.zeros(128, I32)
    for given in (x, w), (gs.gather(x, np.zeros(256, I32)), (w, w)):
        plan = gs.explain(*given, offsets=offsets, epilogue=lambda *accs: sum(accs), device=H200)
        assert not complaints(plan.source)
