"""convert: what it swaps, what it keeps, and what it leaves."""

import copy
import pickle

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, prune  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:gemmsmith")
FORMS = {gt.Linear: {}, gt.QuantizedLinear: {"bits": 4}, gt.SparseLinear: {"block": 16}}
every_form = pytest.mark.parametrize(("form", "settings"), FORMS.items())


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def layers(count=2):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(count)))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Described(nn.Linear):
    def describe(self):
        return f"{self.in_features} inputs"


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = layers()

    def forward(self, x):
        return self.called(x.to(self.called.weight.dtype)) @ self.read.weight


@every_form
def test_hooks_modes_and_sharing_remain(form, settings):
    first, frozen = layers()
    model, seen = nn.Sequential(first, frozen.requires_grad_(False).eval(), first), []
    handle, bias = first.register_forward_hook(lambda layer, x, y: seen.append(layer)), first.bias
    assert gt.convert(model, **settings) is model
    assert [(type(x), x.training) for x in model] == [(form, True), (form, False), (form, True)]
    assert all(x.requires_grad for x in first.parameters())
    assert not any(x.requires_grad for x in frozen.parameters())
    assert model[2].bias is bias
    x = expected = torch.randn(3, 32)
    for layer in model:
        expected = expected @ layer.weight.T + layer.bias
    assert_close(model(x), expected)
    handle.remove()
    model(x)
    assert seen == [first, first]


@every_form
def test_tied_layers_stay_tied(form, settings):
    model = layers()
    model[1].weight = model[0].weight
    model = copy.deepcopy(gt.convert(model, **settings)).half()
    assert type(model[1]) is form
    assert model[0].operand() is model[1].operand()


@every_form
def test_functional_call_gives_tied_layers_their_tensors_back(form, settings):
    model, other, x = layers(), layers(), torch.randn(3, 32)
    for each in (model, other):
        each[1].weight = each[0].weight
        gt.convert(each, **settings)
    before, tensors = model(x), dict(other.named_parameters()) | dict(other.named_buffers())
    assert torch.equal(torch.func.functional_call(model, tensors, x), other(x))
    assert torch.equal(model(x), before)


def test_a_low_rank_pair_beside_a_frozen_layer_stays_trainable():
    model = nn.ModuleList([nn.Linear(32, 48).requires_grad_(False), nn.Linear(32, 4), nn.Linear(4, 48)])
    gt.convert(model.append(nn.Linear(32, 16)), 4)
    assert [type(x) for x in model] == [gt.QuantizedLinear, gt.Linear, gt.Linear, gt.QuantizedLinear]


@pytest.mark.parametrize("by_data", [False, True])
def test_a_weight_that_an_embedding_shares_stays_dense(by_data):
    model = nn.Sequential(nn.Embedding(32, 32), *layers())
    model[2].weight = nn.Parameter(model[0].weight.data) if by_data else model[0].weight
    with pytest.warns(UserWarning, match="2: kept dense, since the weight is tied"):
        gt.convert(model, 8)
    assert [type(x) for x in model] == [nn.Embedding, gt.QuantizedLinear, gt.Linear]
    assert model[2].weight.data_ptr() == model[0].weight.data_ptr()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@every_form
def test_a_state_loads_into_a_freshly_converted_model(form, settings, device):
    model, x = layers(), torch.randn(3, 32)
    model[0].weight[:16, 16:] = 0
    gt.convert(model, **settings)
    with torch.device(device):
        fresh = layers()
    gt.convert(fresh, **settings).load_state_dict(model.state_dict(), assign=device == "meta")
    assert torch.equal(fresh(x), model(x))
    assert form is not gt.SparseLinear or fresh[0].operand().density == 0.75


@every_form
def test_layers_that_do_more_are_left_alone(form, settings):
    model = nn.Sequential(Doubling(32, 32), *layers(3), nn.LazyLinear(32), nn.MultiheadAttention(32, 2))
    parametrizations.weight_norm(model[1])
    prune.l1_unstructured(model[2], "weight", 0.5)
    model[3].forward = lambda x: x
    kinds = [type(x) for x in model.modules()]
    with pytest.warns(UserWarning, match=r"(?s)0, 3: .*forward.*1, 2: .*computed.*4: .*lazy.*5.out_proj: "):
        gt.convert(model, **settings)
    assert [type(x) for x in model.modules()] == kinds


@pytest.mark.parametrize("name", ["epilogue", "matrix"])
def test_a_layers_own_attribute_is_not_overwritten(name):
    layer, own = nn.Linear(32, 32), nn.Tanh()
    setattr(layer, name, own)
    with pytest.warns(UserWarning, match=f"`{name}` is its own"):
        gt.convert(layer, 4)
    assert getattr(layer, name) is own


def test_a_subclass_keeps_its_methods():
    layer, x = gt.convert(gt.convert(Described(32, 32)), 4), torch.randn(32)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(other, Described)
        assert isinstance(other, gt.QuantizedLinear)
        assert other.describe() == "32 inputs"
        assert torch.equal(other(x), layer(x))


def test_a_weight_that_a_parent_reads_stays_dense():
    with pytest.warns(UserWarning, match="read: kept dense, since a parent"):
        model = gt.convert(Reading(), 4)
    assert (type(model.read), type(model.called)) == (gt.Linear, gt.QuantizedLinear)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("bits", [None, 4])
def test_pytorchs_encoder_works_on_and_off_its_fast_path(bits):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    dense = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="out_proj"):
        gt.convert(model, bits)
    for name in ("layers.0.linear1", "layers.0.linear2"):
        assert type(model.get_submodule(name)) is (gt.QuantizedLinear if bits else gt.Linear)
        dense.get_submodule(name).weight.copy_(model.get_submodule(name).weight)
    expected = dense(x, src_key_padding_mask=padding)
    assert_close(model(x, src_key_padding_mask=padding), expected)
    model.layers[0].linear1.register_forward_hook(lambda *_: None)  # which leaves the fast path
    assert_close(model(x, src_key_padding_mask=padding), expected)


@pytest.mark.parametrize("settings", [{"bits": 8}, {"block": 16}, {"batch_invariant": True}])
def test_an_encoder_calls_the_layers_that_its_fast_path_would_misread(settings, monkeypatch):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    with pytest.warns(UserWarning, match="out_proj"):
        gt.convert(model, **settings)
    calls = []

    def noted(spec, tensors, numbers, run=gt.layers.run):
        calls.append(tensors[0].shape)
        return run(spec, tensors, numbers)

    monkeypatch.setattr("gemmsmith.torch.layers.run", noted)
    model(x)
    model(x, src_key_padding_mask=padding)
    assert calls == [(2, 5, 32), (2, 5, 64), (8, 32), (8, 64)]


def test_an_encoder_applies_the_epilogue_of_a_layer_that_was_assigned_by_hand():
    model, x = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True), torch.randn(2, 5, 32)
    model.linear2 = gt.Linear(64, 32, epilogue=gs.relu)
    assert_close(model.train()(x), model.eval()(x))  # training never takes the fused path


def test_off_hopper_dense_layers_are_left_unless_they_must_be_invariant():
    with gs.simulate("sm_80"):
        with pytest.warns(UserWarning, match="0, 1, 2 and 2 more: left alone.* trail the vendor's on sm_80"):
            assert {type(x) for x in gt.convert(layers(5))} == {nn.Linear}
        assert type(gt.convert(nn.Linear(32, 32), block=16)) is gt.SparseLinear
        assert gt.convert(nn.Linear(32, 32), batch_invariant=True).batch_invariant
    with gs.simulate("sm_90"):
        assert type(gt.convert(nn.Linear(32, 32))) is gt.Linear


@pytest.mark.exhaustive
def test_an_invariant_layer_gives_a_row_the_same_bits_in_any_batch():
    layer, x = gt.convert(nn.Linear(512, 32), batch_invariant=True), torch.randn(70, 512)
    assert torch.equal(layer(x[3:4]), layer(x)[3:4])


def test_only_chooses_and_a_second_conversion_keeps_the_first():
    model = nn.Sequential(gt.Linear(32, 32, epilogue=gs.relu), nn.Linear(32, 32))
    gt.convert(model, 4, table=gs.NF4, group=None, only=lambda name, layer: name == "0")
    assert type(model[1]) is nn.Linear
    assert [x.operand().bits for x in gt.convert(model, 8)] == [4, 8]
    assert model[0].epilogue is gs.relu


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"bits": 3}, "bits must be"),
        ({"bits": 4, "group": 24}, "multiple of 16"),
        ({"bits": 4, "block": 16}, "not both"),
        ({"block": 24}, "each side"),
        ({"table": gs.NF4}, "needs `bits`"),
        ({"bits": 4}, "weight of 1 holds NaN"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(settings, reason):
    model = layers()
    model[1].weight[3, 4] = torch.nan
    with pytest.raises(ValueError, match=reason):
        gt.convert(model, **settings)
    assert {type(x) for x in model} == {nn.Linear}


def test_an_epilogue_that_0_3_0_pickled_with_its_layer_loads():
    layer = gt.Linear(4, 4, epilogue=gs.gelu)
    old = pickle.dumps(layer, 2).replace(b"gemmsmith.expression.", b"gemmsmith.components.expression.")
    assert b".components." in old
    assert pickle.loads(old).epilogue is gs.gelu
