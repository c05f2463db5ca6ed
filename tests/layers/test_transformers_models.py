"""convert on experts, on Conv1D and on subclasses of nn.Linear, and its account of what it reached."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

from support.checkpoints import IDS, tiny  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from transformers.pytorch_utils import Conv1D  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:gemmsmith didn't convert"),
    pytest.mark.usefixtures("as_on_hopper"),
]
MODELS = "mixtral", "qwen3_moe", "gpt_oss", "gpt2", "falcon"


def decoded_twin(original, converted):
    """Return the original model, with the values that the converted one holds."""
    for name, x in original.named_parameters():
        module, _, key = name.rpartition(".")
        x.data = getattr(converted.get_submodule(module), key).detach().clone()
    return original


def gradients(model):
    model(IDS, labels=IDS).loss.backward()
    return {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.parametrize("name", MODELS)
def test_a_dense_model_keeps_its_state_its_logits_and_its_gradients(name):
    original = tiny(name)
    model = gt.convert(copy.deepcopy(original))
    assert gt.coverage(model).share > 0.95
    assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert_close(model(IDS).logits, original(IDS).logits, rtol=1e-4, atol=1e-4)
    assert_close(gradients(model), gradients(original), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "settings", [pytest.param({"bits": 4}, marks=pytest.mark.exhaustive), {"format": "int4", "group": 64}]
)
@pytest.mark.parametrize("name", MODELS)
def test_a_quantized_model_shrinks_and_is_its_decoded_twin(name, settings, tmp_path):
    original = tiny(name)
    model = gt.convert(copy.deepcopy(original), **settings)
    before, after = (sum(x.nbytes for x in each.state_dict().values()) for each in (original, model))
    assert after < 0.3 * before
    dense = original(IDS).logits
    twin, logits = decoded_twin(original, model), model(IDS).logits
    assert torch.dist(logits, dense) < 0.7 * dense.norm()
    assert_close(logits, twin(IDS).logits, rtol=1e-4, atol=1e-4)
    ours, theirs = gradients(model), gradients(twin)
    assert_close(ours, {key: theirs[key] for key in ours}, rtol=1e-3, atol=1e-4)

    model.save_pretrained(tmp_path)
    again, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(again(IDS).logits, logits)
    for each in (again, model):
        assert_close(each.dequantize().state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"bits": 4}, {"format": "int4", "group": 64}])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "gpt2"])
@torch.no_grad()
def test_on_the_gpu(name, settings):
    original = tiny(name).to("cuda", torch.float16)
    model = gt.convert(copy.deepcopy(original), **settings)
    assert gt.coverage(model).share > 0.9
    ours, theirs = (x(IDS.cuda()).logits.float() for x in (model, decoded_twin(original, model)))
    assert torch.dist(ours, theirs) < 0.02 * theirs.norm()


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_experts_implementation_runs_our_experts(name, monkeypatch):
    model, calls, moe = tiny(name), [], gt.experts.moe
    expected = model(IDS).logits
    monkeypatch.setattr(gt.experts, "moe", lambda *x, **y: calls.append(x) or moe(*x, **y))
    model.set_experts_implementation("gemmsmith")
    assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == 1


@pytest.mark.parametrize(("name", "split"), [("mixtral", "halves"), ("gpt_oss", "alternate")])
def test_only_training_passes_gate_and_up_as_one_stack(name, split, monkeypatch):
    model, splits, moe = gt.convert(tiny(name)), [], gt.experts.moe
    monkeypatch.setattr(gt.experts, "moe", lambda *x, **y: splits.append(y.get("split")) or moe(*x, **y))
    assert_close(model(IDS).logits, torch.no_grad()(model)(IDS).logits, rtol=1e-4, atol=1e-4)
    assert splits == [split, None]


@pytest.mark.parametrize("settings", [{"bits": 8}, {"format": "int8"}])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_the_experts_parameters_read_and_write_as_dense_ones(name, settings):
    dense = tiny(name).model.layers[0].mlp.experts
    experts = gt.convert(copy.deepcopy(dense), **settings)
    assert not hasattr(experts, "up_proj")
    for each in (dense, experts):
        each.gate_up_proj[1, 3:9] = 0.25
        each.down_proj.data = -each.down_proj
    experts = pickle.loads(pickle.dumps(experts))
    for key in ("gate_up_proj", "down_proj"):
        assert_close(getattr(experts, key).clone(), getattr(dense, key), rtol=0, atol=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", [{}, {"format": "mxfp4"}])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.filterwarnings("error:Dynamo detected a call")
def test_experts_compile_whole(name, settings):
    mlp, x = gt.convert(tiny(name).model.layers[0].mlp, **settings), torch.randn(2, 3, 64)
    torch.compiler.reset()
    assert_close(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), mlp(x))


def test_experts_that_no_kernel_can_run_are_left():
    experts = tiny("mixtral").model.layers[0].mlp.experts
    experts.act_fn = nn.Softmax(-1)
    with pytest.warns(UserWarning, match="reached 0% .*\n.*activation can't be an epilogue"):
        assert "gate_up_proj" in gt.convert(experts, 4).state_dict()


def test_a_choice_that_was_written_for_linear_layers_leaves_the_experts():
    with pytest.warns(UserWarning, match="experts: left alone, since `only` takes only an nn.Linear"):
        model = gt.convert(tiny("mixtral"), 4, only=lambda name, layer: layer.out_features == 32)
    assert isinstance(model.lm_head, gt.QuantizedLinear)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("settings", [{"bits": 8}, {"format": "int8"}, {"block": 16}])
@torch.no_grad()
def test_an_adapter_merges_into_a_conv1d(settings, safe_merge):
    peft = pytest.importorskip("peft")
    model, x = gt.convert(nn.Sequential(Conv1D(32, 32)), **settings), torch.randn(4, 32)
    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False, fan_in_fan_out=True)
    tuned = peft.get_peft_model(model, config)
    expected = tuned(x)
    merged = tuned.merge_and_unload(safe_merge=safe_merge)
    assert isinstance(merged[0], Conv1D)
    assert "matrix" in repr(merged)
    assert torch.dist(merged(x), expected) < 0.02 * expected.norm()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mixtral", "gpt2"])
@torch.no_grad()
def test_layers_with_accelerates_hooks_are_reached(name):
    accelerate = pytest.importorskip("accelerate")
    model = tiny(name)
    expected = gt.convert(copy.deepcopy(model), format="int8")(IDS).logits
    for module in model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.AlignDevicesHook("cpu"))
    assert_close(gt.convert(model, format="int8")(IDS).logits, expected, rtol=1e-4, atol=1e-4)


def test_a_layer_whose_hook_was_removed_runs_our_forward():
    hooks = pytest.importorskip("accelerate.hooks")
    layer = hooks.remove_hook_from_module(hooks.add_hook_to_module(nn.Linear(8, 8), hooks.ModelHook()))
    assert gt.convert(layer, 4).forward.__func__ is gt.Linear.forward


@pytest.mark.parametrize(
    ("body", "is_reached"),
    [
        ("x @ self.weight.T + self.bias", True),
        ("self.bias + torch.matmul(x, self.weight.t())", True),
        ("x.matmul(self.weight.transpose(0, 1)).add(self.bias)", True),
        ("nn.functional.linear(x, self.weight, bias=self.bias)", True),
        ("super().forward(x)", True),
        ("x @ self.weight + self.bias", False),
        ("x @ self.weight.T", False),
        ("torch.add(x @ self.weight.T, self.bias, alpha=2)", False),
        ("super().forward(x).clamp(max=1e9)", False),
        ("super().forward(x if self.training else 2 * x)", False),
        ("super().forward(x) * 2 if getattr(self, 'doubles', False) else super().forward(x)", False),
        ("(self.weight.mul_(1), super().forward(x))[1]", False),
    ],
)
@torch.no_grad()
def test_a_subclass_is_reached_if_it_only_multiplies(body, is_reached):
    names = {"torch": torch, "nn": nn}
    exec(f"class Own(nn.Linear):\n    def forward(self, x):\n        return {body}", names)
    layer, x = names["Own"](32, 32), torch.randn(3, 32)
    expected = layer(x)
    assert isinstance(gt.convert(layer, 8), gt.QuantizedLinear) == is_reached
    assert_close(layer(x), expected, rtol=0, atol=0.02)


def test_coverage_counts_each_weight_once_and_gives_the_reasons():
    model = nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 10), nn.Linear(32, 20), nn.Linear(32, 30))
    model[1].weight = model[0].weight
    model.extend([nn.Conv1d(32, 5, 1), nn.Embedding(15, 32), nn.Bilinear(32, 1, 20)])
    assert gt.coverage(model).share == 0
    with pytest.warns(
        UserWarning, match=r"(?s)reached 20% .*1: kept dense.*6: left alone.*no layer for its class"
    ):
        account = gt.coverage(gt.convert(model, format="nf4", only=lambda name, layer: name != "3"))
    assert (account.total, account.share, account.reached) == (3200, 0.2, {"nf4": 640})
    reasons = {name: (count, why) for why, counts in account.left.items() for name, count in counts.items()}
    expected = {"1": (320, "tied"), "3": (960, "`only`"), "4": (160, "convolution"), "5": (480, "embedding")}
    assert all(reasons[x][0] == count and word in reasons[x][1] for x, (count, word) in expected.items())
    assert "30.0%  3: left alone" in str(account)
