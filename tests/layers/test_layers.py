"""Linear, and its quantized and sparse forms."""

import copy
import io
import pickle
import weakref
from pathlib import Path

import pytest
from support.targets import on

import gemmsmith as gs
from gemmsmith.core.call import leaves
from gemmsmith.runtime.context import Context, using

torch = pytest.importorskip("torch")

from safetensors.torch import load, load_file, save  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import parametrize, prune  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402

N, K = 40, 72  # ragged against the blocks, the groups and the padding of a row of codes


def quantized(bits=4, group=32, shape=(N, K)):
    return gt.QuantizedLinear(gs.quantize(torch.randn(shape), bits, group=group), torch.randn(shape[0]))


def sparse(density=0.6, block=16, shape=(N, K)):
    mask = torch.rand([-(-size // block) for size in shape]) < density
    return gt.SparseLinear(gs.BlockSparse.from_dense(torch.randn(shape), block, mask), torch.randn(shape[0]))


both_forms = pytest.mark.parametrize("make", [quantized, sparse])


def integers(*shape):
    return torch.randint(-2, 3, shape).float()


@torch.no_grad()
def assert_same(layer, other):
    x = torch.randn(3, K).to(layer.bias)
    assert torch.equal(layer(x), other(x))


def test_linear_starts_loads_and_differentiates_as_pytorchs():
    ours = gt.Linear(K, N, epilogue=gs.gelu)
    torch.manual_seed(0)
    theirs, x = torch.nn.Linear(K, N), torch.randn(2, 3, K, requires_grad=True)
    assert isinstance(ours, torch.nn.Linear)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert repr(ours) == "Linear(in_features=72, out_features=40, bias=True, epilogue=gelu)"
    y, expected = ours(input=x), functional.gelu(theirs(x))
    assert_close(y, expected)
    assert_close(
        torch.autograd.grad(y.sum(), [x, *ours.parameters()]),
        torch.autograd.grad(expected.sum(), [x, *theirs.parameters()]),
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@torch.no_grad()
def test_linear_takes_nested_tensors(layout):
    layer, parts = gt.Linear(K, N), [torch.randn(2, K), torch.randn(5, K)]
    x = torch.nested.nested_tensor(parts, layout=layout)
    assert_close(layer(x).unbind(), [layer(part) for part in parts])
    assert layout == torch.strided or layer(x).shape[1] == x.shape[1]


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("inner", [(), (3,)])
def test_a_jagged_result_pads_and_differentiates_as_pytorchs(inner, is_compiled):
    ours, theirs = gt.Linear(K, N), torch.nn.Linear(K, N)
    theirs.load_state_dict(ours.state_dict())
    x = torch.nested.nested_tensor([torch.randn(rows, *inner, K) for rows in (2, 0, 5)], layout=torch.jagged)
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if is_compiled else ours
    ys = [y.to_padded_tensor(0.0) for y in (run(x), theirs(x))]
    assert ys[0].shape == (3, 5, *inner, N)
    assert_close(*ys)
    assert_close(
        torch.autograd.grad(ys[0].sum(), ours.weight), torch.autograd.grad(ys[1].sum(), theirs.weight)
    )


def test_jagged_tensors_that_pytorch_refuses_are_refused():
    values, offsets = torch.randn(7, 3, K), torch.tensor([0, 2, 7])
    transposed = torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)
    with_holes = torch.nested.nested_tensor_from_jagged(values, offsets, torch.tensor([1, 3]))
    for x in (transposed, with_holes):
        for layer in (torch.nn.Linear(K, N), gt.Linear(K, N), quantized()):
            with pytest.raises(ValueError, match="jagged"):
                layer(x)


@pytest.mark.parametrize("change", ["prune", "parametrize"])
def test_a_weight_that_is_computed_later_is_used(change):
    layer, x = gt.Linear(K, N), torch.randn(3, K)
    for name in ("weight", "bias"):
        if change == "prune":
            prune.l1_unstructured(layer, name, 0.5)
        else:
            parametrize.register_parametrization(layer, name, torch.nn.Tanh())
    assert_close(layer(x), functional.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("is_pickled", [False, True])
@torch.no_grad()
def test_what_release_0_3_0_saved_still_loads(is_pickled):
    folder = Path(__file__).parent / "saved_by_0.3.0"
    state, expected = (load_file(folder / f"{name}.safetensors") for name in ("state", "expected"))
    if is_pickled:
        model = torch.load(folder / "model.pt", weights_only=False)
    else:
        model = torch.nn.Sequential(*(torch.nn.Linear(*x) for x in ((24, 20), (20, 32), (32, 8), (8, 4))))
        gt.convert(model[1], block=16)
        gt.convert(model, 8, only=lambda name, layer: name != "3").load_state_dict(state)
    assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert all(torch.equal(layer.weight, expected[f"{i}.weight"]) for i, layer in enumerate(model))
    assert_close(model(expected["input"]), expected["output"])


@on("torch_simulator", "torch_gpu")
@both_forms
@torch.no_grad()
def test_a_loaded_layer_moves_and_runs_on_the_kernels(target, make, kernel_calls):
    with using(Context()):  # NumPy fits a table sooner than the simulator
        other = make()
    if make is sparse:
        weight = gs.BlockSparse.from_dense(integers(N, K), 16, torch.rand(3, 5) < 0.4)
        source, dense = gt.SparseLinear(weight, integers(N)), weight.to_dense()
    else:
        weight = gs.Codebook(torch.randint(256, (N, K // 2), dtype=torch.uint8), range(-8, 8), bits=4)
        dense = torch.stack([weight.codes & 15, weight.codes >> 4], 2).flatten(1) - 8.0
        source = gt.QuantizedLinear(weight, integers(N))
    layer, x = copy.deepcopy(source).to(target.device).half(), integers(5, K)
    layer.load_state_dict(other.state_dict())
    layer.load_state_dict(source.state_dict())
    y = layer(placed := x.to(layer.bias))
    assert kernel_calls
    if target.on_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(placed)
        graph.replay()
    assert torch.equal(y.cpu(), (x @ dense.T + source.bias).half())
    assert torch.equal(layer.cpu().weight, dense.half())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (quantized, {}),
        (quantized, {"bits": 8, "group": None}),
        (sparse, {"block": 32}),
        (sparse, {"density": 0}),
    ],
)
def test_a_state_loads_through_safetensors_over_other_codes_or_patterns(make, settings, assign):
    first, second, layer = make(**settings), make(), make()
    parameters = list(layer.parameters())
    for source in (first, second):
        layer.load_state_dict(load(save(source.state_dict())), assign=assign)
        assert_same(layer, source)
        assert_close(layer.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert assign or all(x is y for x, y in zip(parameters, layer.parameters(), strict=True))


@both_forms
def test_copies_are_equal_and_apart(make):
    layer, file = make(), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    before = layer.weight.detach().clone()
    for other in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.load(file, weights_only=False),
    ):
        assert_same(other, layer)
        with torch.no_grad():
            (other.matrix.values if make is sparse else other.matrix.scales).zero_()
            assert torch.equal(other(torch.ones(K)), other.bias)
    assert torch.equal(layer.weight, before)


@both_forms
@torch.no_grad()
def test_a_layer_survives_types_and_devices_that_it_cannot_run_in(make):
    layer = make()
    other = copy.deepcopy(layer).double()
    if make is sparse:
        torch.testing.assert_close(other(torch.ones(K).double()).float(), layer(torch.ones(K)))
    else:
        with pytest.raises(TypeError, match="float64"):
            other(torch.ones(K).double())
    assert_same(other.float(), layer)
    with pytest.raises(ValueError, match="no values yet"):
        other.to("meta")(torch.ones(K, device="meta"))
    other.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert_same(other, layer)


@both_forms
@torch.no_grad()
def test_tensors_that_are_swapped_in_count(make):
    layer, other, x = make(), make(), torch.randn(K)
    before = layer(x)
    assert torch.equal(torch.func.functional_call(layer, other.state_dict(), x), other(x))
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize(
    ("make", "name", "spoil", "reason"),
    [
        (quantized, "table", lambda x: x[:5], r"table has shape \(16,\)"),
        (quantized, "table", lambda x: x / 0, "finite"),
        (quantized, "codes", lambda x: x[:, :16], "codes has shape"),
        (quantized, "codes", lambda x: x.int(), "uint8"),
        (quantized, "scales", lambda x: x[:, :1], "scales has shape"),
        (quantized, "form", lambda x: x + torch.tensor([0, 0, 1, 0]), "bits must be"),
        (quantized, "form", lambda x: x - torch.tensor([0, 2, 0, 0]), r"the layer's is \(40, 72\)"),
        (quantized, "form", lambda x: x.tolist(), "tensors"),
        (sparse, "indices", lambda x: x + 5, "out of range"),
        (sparse, "indices", lambda x: x - 5, "out of range"),
        (sparse, "indices", lambda x: x.float(), "integers"),
        (sparse, "indptr", lambda x: x * 2, "must rise"),
        (sparse, "values", lambda x: x[1:], "indices for"),
        (sparse, "form", lambda x: x + 1, "the layer's is"),
    ],
)
def test_a_damaged_state_is_refused_and_the_weight_stays(make, name, spoil, reason):
    layer, state = make(), make().state_dict()
    before = layer.weight.detach().clone()
    state[f"matrix.{name}"] = spoil(state[f"matrix.{name}"])
    with pytest.raises(RuntimeError, match=f'"matrix": .*{reason}'):
        layer.load_state_dict(state)
    assert torch.equal(layer.weight, before)


def test_loaded_blocks_are_sorted_added_and_cut_at_the_edge():
    layer = sparse()
    parts = {
        "values": torch.ones(3, 16, 16),
        "indices": torch.tensor([4, 0, 4]),
        "indptr": torch.tensor([0, 0, 0, 3]),
    }
    layer.load_state_dict(layer.state_dict() | {f"matrix.{name}": x for name, x in parts.items()})
    assert layer.matrix.indices.tolist() == [0, 4]
    assert layer.matrix.values.sum((1, 2)).tolist() == [8 * 16, 2 * 8 * 8]


def test_loading_the_same_pattern_keeps_the_addresses_that_a_graph_holds():
    layer = sparse()
    arrays = list(leaves(layer.operand()))
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    assert [x.data_ptr() for x in list(leaves(layer.operand()))] == [x.data_ptr() for x in arrays]


@both_forms
def test_gradients_are_those_of_the_dense_weight(make):
    layer, x, cotangent = make(), torch.randn(5, K, requires_grad=True), torch.randn(5, N)
    leaves = [x, *layer.parameters()]
    assert len(leaves) == (3 if make is sparse else 2)
    for _ in range(2):  # the second has another pattern
        expected = torch.autograd.grad(functional.linear(x, layer.weight, layer.bias), leaves, cotangent)
        assert_close(torch.autograd.grad(layer(x), leaves, cotangent), expected)
        layer.load_state_dict(make().state_dict())


@pytest.mark.exhaustive
@pytest.mark.parametrize("make", [lambda: gt.Linear(K, N, epilogue=gs.gelu), quantized, sparse])
def test_layers_compile_whole(make):
    layer, x = make().bfloat16(), torch.randn(5, K).bfloat16().requires_grad_()
    torch.compiler.reset()
    ys = torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x)
    assert_close(*ys)
    assert_close(*(torch.autograd.grad(y.sum(), [x, *layer.parameters()]) for y in ys))
    with torch.inference_mode():
        assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x.detach()), ys[1])


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match=r"QuantizedWeight or a gs\.Codebook, not Tensor"):
        gt.QuantizedLinear(torch.ones(N, K))
    with pytest.raises(ValueError, match="not a transpose"):
        gt.QuantizedLinear(quantized().operand().T)
    with pytest.raises(ValueError, match="one element for each row"):
        gt.SparseLinear(sparse().operand(), torch.ones(K))
    with pytest.raises(ValueError, match="values of shape"):
        sparse().operand().with_values(torch.ones(1, 16, 16))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@both_forms
def test_export(make):
    layer, file = make(), io.BytesIO()
    sizes = {"input": {0: torch.export.Dim.DYNAMIC}}
    torch.export.save(torch.export.export(layer, (torch.randn(5, K),), dynamic_shapes=sizes), file)
    file.seek(0)
    loaded, x = torch.export.load(file).module(), torch.randn(7, K)
    assert_close(loaded(x), layer(x), rtol=0, atol=0)
    with torch.no_grad():
        for module in (layer, loaded):
            for name, part in module.state_dict().items():
                if name in ("matrix.values", "matrix.scales"):
                    part.mul_(2)
    assert_close(loaded(x), layer(x), rtol=0, atol=0)


@torch.no_grad()
def test_a_pattern_that_is_written_in_place_is_followed():
    masks = torch.eye(2, dtype=torch.bool), ~torch.eye(2, dtype=torch.bool)
    layer, other = (gt.SparseLinear(gs.BlockSparse.from_dense(integers(32, 32), 16, x)) for x in masks)
    for own, given in zip(layer.state_dict().values(), other.state_dict().values(), strict=True):
        own.copy_(given)
    x = integers(3, 32)
    assert torch.equal(layer(x), other(x))
    layer.matrix.indices.fill_(2)
    with pytest.raises(ValueError, match="out of range"):
        layer(x)


@torch.no_grad()
def test_a_compiled_layer_refuses_a_pattern_that_is_written_in_place():
    layer = gt.SparseLinear(gs.BlockSparse.from_dense(integers(32, 32), 16, torch.eye(2, dtype=torch.bool)))
    torch.compiler.reset()
    compiled, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), integers(3, 32)
    assert torch.equal(compiled(x), layer(x))
    layer.matrix.indices.copy_(torch.tensor([1, 0]))
    with pytest.raises(RuntimeError, match="written in place"):
        compiled(x)
    assert torch.equal(layer(x), compiled(x))


@pytest.mark.parametrize("settings", [{}, {"bits": 4}, {"block": 16}])
def test_a_layer_names_the_shapes_that_it_was_given(settings):
    (layer,) = gt.convert(torch.nn.Sequential(torch.nn.Linear(32, 48)), **settings)
    with pytest.raises(ValueError, match=r"\(48, 32\)"):
        layer(torch.ones(2, 31))


def test_a_layer_that_has_run_keeps_none_of_its_old_tensors():
    (layer,) = gt.convert(torch.nn.Sequential(torch.nn.Linear(32, 48)), bits=4)
    layer(torch.ones(2, 32))
    scales = weakref.ref(layer.matrix.scales)
    layer.bfloat16()
    assert scales() is None


def test_the_functions_refuse_a_jagged_tensor_by_name():
    x = torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=torch.jagged)
    with pytest.raises(TypeError, match="no nested tensor"):
        gs.linear(x, torch.ones(4, 8))


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(K, N), torch.nn.Linear(K, N)

    def forward(self, x):
        return functional.silu(self.gate(x)) * self.up(x)


@pytest.mark.parametrize("make", [lambda: gt.Linear(K, N), sparse, lambda: gt.convert(Gated())])
@torch.no_grad()
def test_an_input_of_another_type_is_refused_as_by_pytorch(make):
    layer, x = make(), torch.ones(2, K)
    with gs.simulate("sm_90"):
        with pytest.raises(TypeError, match=r"input is torch\.float16 and the weight is torch\.float32"):
            layer(x.half())
        with torch.autocast("cpu"):
            assert layer(x.half()).dtype == torch.bfloat16
            with pytest.raises(TypeError, match="Convert one of them"):
                layer(x.double())


def test_the_last_token_of_any_prompt_takes_one_plan(monkeypatch):
    from gemmsmith.frontends.torch import dispatch

    layer, made, plan_for = gt.Linear(8, 4, bias=False), [], dispatch.plan_for
    layer.load_state_dict({"weight": torch.arange(32.0).view(4, 8)})
    monkeypatch.setattr(dispatch, "plan_for", lambda *given: made.append(1) or plan_for(*given))
    with gs.simulate(), torch.no_grad():
        for length in (2, 3, 9):
            x = torch.arange(length * 8.0).view(1, length, 8)[:, -1:]
            assert torch.equal(layer(x), x @ layer.weight.T)
    assert len(made) == 1
