"""einsum against NumPy's, on small integers."""

import contextlib

import numpy as np
import pytest
from support.layouts import AWKWARD, COLUMNS, DENSE, REVERSED, ROWS
from support.numbers import BF16, F16, F32, integers
from support.targets import cases, everywhere, on, with_specialists_too

import gemmsmith as gs
from gemmsmith.expression import row
from gemmsmith.lang import E4M3, I8, I32
from gemmsmith.planner.contraction import Contraction
from gemmsmith.runtime.context import forget_plans


def operands_of(shapes, dtype=F32):
    return [integers(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def answer(subscripts, values):
    return np.einsum(subscripts, *(x.astype(np.float64) for x in values))


def run(target, subscripts, values, layout=DENSE, **keywords):
    return gs.einsum(subscripts, *(target.input(x, layout) for x in values), **keywords)


@contextlib.contextmanager
def choosing(choose):
    ways = Contraction.ways
    forget_plans()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Contraction, "ways", lambda self: [choose(ways(self))])
        yield
    forget_plans()


RULES = {
    "product": ("ij,jk->ik", [(5, 6), (6, 7)]),
    "implicit": ("kj, jB", [(5, 6), (6, 7)]),
    "batch": ("bij,jbk->kbi", [(3, 4, 5), (5, 3, 2)]),
    "ellipsis": ("...ij,...jk", [(2, 1, 4, 5), (3, 5, 2)]),
    "inner_ellipsis": ("i...j,j...->...i", [(2, 3, 4), (4, 3)]),
    "broadcast_sum": ("ij,jk", [(3, 1), (4, 5)]),
    "diagonal": ("iij,jkk->ki", [(3, 3, 4), (4, 2, 2)]),
    "summed_alone": ("ijx,jky->ik", [(3, 4, 2), (4, 5, 3)]),
    "outer": ("ia,j->jai", [(3, 2), (4,)]),
    "elementwise": ("ij,ji->ij", [(3, 4), (4, 3)]),
    "dot": ("ij,ji", [(3, 4), (4, 3)]),
    "trace": ("ii", [(5, 5)]),
    "sum": ("ijk->j", [(3, 4, 5)]),
    "transpose": ("ijk->kij", [(3, 4, 5)]),
    "take_diagonal": ("iji->ij", [(3, 4, 3)]),
    "no_axes": (",ij->i", [(), (3, 4)]),
    "only_scalars": (",", [(), ()]),
    "empty_sum": ("ijk,kjl->il", [(3, 0, 2), (2, 0, 4)]),
    "empty_result": ("aij,jk->ika", [(2, 0, 3), (3, 4)]),
    "three": ("ij,jk,kl->li", [(3, 4), (4, 5), (5, 2)]),
    "four": ("bi,ij,bj,b->b", [(3, 4), (4, 5), (3, 5), (3,)]),
}


@everywhere
@cases("subscripts, shapes", RULES)
def test_numpys_rules(target, subscripts, shapes):
    values = operands_of(shapes)
    target.check(run(target, subscripts, values), answer(subscripts, values), F32)


def random_case(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(
        zip("abcde", rng.choice([0, 1, 2, 3, 4, 8], 5, p=[0.03, 0.12, 0.25, 0.25, 0.15, 0.2]), strict=True)
    )
    terms = ["".join(rng.choice(list(sizes), rng.integers(5))) for _ in range(rng.choice([1, 2, 2, 2, 3, 4]))]
    shapes = []
    for term in terms:
        own = {i: 1 if rng.random() < 0.1 else int(size) for i, size in sizes.items()}
        shapes.append(tuple(own[i] for i in term))
    output = "".join(i for i in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.6)
    return rng, f"{','.join(terms)}->{output}", shapes


def check_random(target, seed, dtype):
    rng, subscripts, shapes = random_case(seed)
    values = operands_of(shapes, dtype if len(shapes) < 3 else F32)
    layouts = [DENSE, DENSE, ROWS, COLUMNS, *AWKWARD.values()]
    layouts += [*REVERSED.values()] * target.has_negative_strides
    inputs = [target.input(x, layouts[rng.integers(len(layouts))]) for x in values]
    expected, keywords = answer(subscripts, values), {"out_dtype": F32}
    if rng.random() < 0.5:
        bias = integers(
            [size if rng.random() < 0.6 else 1 for size in expected.shape[rng.integers(2) :]], F32
        )
        placed, expected = target.input(bias), expected + bias
        keywords["epilogue"] = lambda acc: acc + placed
    if rng.random() < 0.5:
        keywords["out"] = target.output(expected.shape, F32, layouts[rng.integers(len(layouts))])
    place = rng.integers(1000) * (rng.random() < 0.7)
    with choosing(lambda ways: ways[place % len(ways)]):
        target.check(gs.einsum(subscripts, *inputs, **keywords), expected)
    target.guarded.clear()


@on("numpy", "torch_cpu")
def test_any_way_of_any_contraction(target):
    for seed in range(400):
        check_random(target, seed, BF16)


@with_specialists_too
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(6, 30))]
)
def test_any_way_in_kernels(target, seed):
    check_random(target, seed, BF16)


@on("simulator", "torch_gpu", "cupy_gpu")
@pytest.mark.parametrize("copied", [0, 1, 2])
def test_tensor_cores_with_and_without_copies(target, copied):
    def choose(ways):
        return next(x for x in ways if sum(map(bool, x.copies)) == copied)

    values = operands_of([(2, 16, 24), (3, 16, 8)], BF16)
    with choosing(choose):
        got = run(target, "akb,ckd->abcd", values)
    target.check(got, answer("akb,ckd->abcd", values), BF16)
    if target.simulator:
        assert [x.name for x in target.simulator.launches].count("permute") == copied
        assert target.simulator.launches[-1].mma_flops


@everywhere
def test_out_may_be_an_operand(target):
    a, b = operands_of([(4, 4, 4), (4, 4)])
    for choose in (lambda ways: ways[0], lambda ways: next(x for x in ways if x.copies_out)):
        x = target.updated(a, DENSE)
        with choosing(choose):
            assert gs.einsum("ikj,kl->lij", x, target.input(b), out=x, epilogue=lambda acc, x=x: acc - x) is x
        target.check(x, answer("ikj,kl->lij", [a, b]) - a)
    x = target.updated(a, DENSE)
    target.check(gs.einsum("ijk->kji", x, out=x), a.T)


@on("simulator", "numpy", "torch_gpu")
def test_float16_does_not_overflow_between_products(target):
    values = [np.full((2, 8), 256, F16), np.full((8, 2), 256, F16), np.full((2, 64), 2.0**-12, F16)]
    target.check(run(target, "ij,jk,kl", values), np.full((2, 64), 256), F16)


@on("simulator", "numpy", "torch_gpu")
@pytest.mark.parametrize(("dtype", "result"), [(I8, I32), (E4M3, BF16)], ids=str)
def test_bytes_are_widened(target, dtype, result):
    x = np.full((4, 4), 64, dtype)
    target.check(run(target, "ij,jk,kl", [x] * 3), np.full((4, 4), 16 * 64**3), result)
    target.check(run(target, "ij,ij->ij", [x] * 2), np.full((4, 4), 64**2), result)
    target.check(run(target, "ij->i", [x]), np.full(4, 256), result)


def test_a_long_index_of_one_operand_is_summed_first():
    a, b = operands_of([(2, 2**18), (2, 2**18)])
    assert gs.einsum("ix,iy->", a, b) == a.sum(1) @ b.sum(1)


def test_numbers_are_operands():
    (x,) = operands_of([(3, 4)])
    np.testing.assert_array_equal(gs.einsum(",ij,->j", 2, x, np.float32(3)), 6 * x.sum(0))
    assert gs.einsum(",", 2.0, 3.0) == 6


def test_complex_sums():
    x = np.arange(6).reshape(2, 3) * (1 + 2j)
    np.testing.assert_array_equal(gs.einsum("ij->j", x), x.sum(0))


@pytest.mark.exhaustive
def test_torch_compile_leaves_it_alone():
    torch = pytest.importorskip("torch")
    x = torch.arange(24.0).reshape(2, 3, 4)
    compiled = torch.compile(lambda x: gs.einsum("ijk,ljk->il", x, x) + 1, backend="eager")
    assert torch.equal(compiled(x), torch.einsum("ijk,ljk->il", x, x) + 1)


X = np.ones((2, 3), F32)
MISTAKES = {
    "not_a_letter": (("i$", X), {}, "letters"),
    "two_arrows": (("ij->i->", X), {}, "letters"),
    "too_few_operands": (("ij,jk", X), {}, "2 terms"),
    "rank": (("ijk", X), {}, "has 2 axes"),
    "unknown_index": (("ij->k", X), {}, "no operand does"),
    "repeated_index": (("ij->ii", X), {}, "twice"),
    "sizes": (("ij,jk", X, X), {}, "'j' has size 3 in one operand and 2"),
    "diagonal": (("ii", X), {}, "diagonal"),
    "sublists": ((X, 0), {}, "list of its axes' labels"),
    "no_array": (("i", {}), {}, "not dict"),
    "dtypes": (("ij,ij,ij", *[X.astype(BF16)] * 2, X.astype(F16)), {}, "one dtype"),
    "out_shape": (("ij,kj", X, X), {"out": np.ones((4,), F32)}, "out has shape"),
    "out_overlaps": (("ij,kj", X, X), {"out": np.lib.stride_tricks.as_strided(X, (2, 2), (0, 4))}, "itself"),
    "bias": (("ij,kj", X, X), {"epilogue": lambda acc: acc + X}, "(?s)doesn't broadcast.*test_einsum.py"),
    "position": (("ij,kj", X, X), {"epilogue": lambda acc: acc + row()}, "array of indices"),
    "scale": (("ij,kj", X, X), {"scale_a": 2.0}, "in an epilogue"),
    "operator_alone": (("ij->i", X), {"operator": object()}, "exactly two"),
    "transform": (("ij,kj", X, X), {"transform_a": lambda x: x * X}, "can't use an array"),
}


@cases("arguments, keywords, message", MISTAKES)
def test_mistakes(arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.einsum(*arguments, **keywords)
