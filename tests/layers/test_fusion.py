"""What convert fuses in eager mode, and what must go on working."""

import copy
import gc
import pickle
import weakref
from collections import Counter
from functools import partial

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

from support.architectures import ARCHITECTURES, build  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402
from gemmsmith.torch.fusion import logits, patterns, products  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:gemmsmith didn't convert")
CLOSE = {"rtol": 1e-4, "atol": 1e-5}

# The calls with several layers or an epilogue, the norms and the losses
FUSED = {
    "llama": (2, 3, 1),
    "qwen2": (2, 3, 1),
    "gemma2": (2, 5, 1),
    "phi3": (1, 3, 1),
    "gpt2": (1, 0, 1),
    "gpt_neox": (1, 0, 1),
    "qwen3_moe": (1, 5, 1),
    "t5": (5, 7, 1),
    "flan_t5": (5, 7, 1),
    "bert": (5, 0, 1),
    "vit": (2, 0, 0),
}


@pytest.fixture
def counted(monkeypatch):
    """Counts the fused calls, and the products that compute deferred logits."""
    counts = Counter()
    watched = (products, "run"), (patterns, "norm"), (logits, "linear_cross_entropy"), (logits, "linear")

    def count(name, function, *args, **kwargs):
        counts[name] += 1
        return function(*args, **kwargs)

    for module, name in watched:
        monkeypatch.setattr(module, name, partial(count, name, getattr(module, name)))
    return counts


@pytest.fixture
def fused(counted, as_on_hopper):
    return counted


def pair(name, **settings):
    stock, inputs = build(name)
    return gt.convert(copy.deepcopy(stock), **settings), stock, inputs


def step(model, inputs, loss=lambda output: output.loss):
    """Return the output, the gradients and the bytes of activations that were saved for them."""
    model.zero_grad()
    saved = {}

    def pack(x):
        if type(x) is torch.Tensor:
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        output = model(**inputs)
    loss(output).backward()
    for x in model.state_dict().values():
        saved.pop(x.untyped_storage().data_ptr(), None)
    return output, {key: x.grad for key, x in model.named_parameters()}, sum(saved.values())


def assert_same_step(model, stock, inputs, **keywords):
    torch.manual_seed(1)
    ours, our_gradients, our_bytes = step(model, inputs, **keywords)
    torch.manual_seed(1)
    theirs, their_gradients, their_bytes = step(stock, inputs, **keywords)
    assert_close((ours.loss, our_gradients), (theirs.loss, their_gradients), **CLOSE)
    return ours, theirs, our_bytes / their_bytes


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_results_and_gradients_are_stocks(name, fused):
    model, stock, inputs = pair(name)
    assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    ours, theirs, _ = assert_same_step(model, stock, inputs)
    assert (fused["run"], fused["norm"], fused["linear_cross_entropy"]) == FUSED[name]
    assert not fused["linear"]
    assert_close(ours.logits + 0, theirs.logits, **CLOSE)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_less_is_kept_for_the_backward_pass(name, fused):
    model, stock, inputs = pair(name)
    *_, memory = assert_same_step(model, stock, {key: x.repeat(16, 1) for key, x in inputs.items()})
    assert memory < 0.95


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_no_epilogue_keeps_more_than_pytorch(activation, dtype):
    stock = nn.Sequential(nn.Linear(64, 256), activation(), nn.Linear(256, 64)).to("cuda", dtype)
    inputs, model = {"input": torch.randn(128, 64).to("cuda", dtype)}, gt.convert(copy.deepcopy(stock))
    ours, theirs = (step(x, inputs, torch.sum)[2] for x in (model, stock))
    assert ours <= theirs


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_dropout_draws_the_same_numbers_in_training(name, fused):
    model, stock, inputs = pair(name)
    for mode in (False, True, False):
        assert_same_step(model.train(mode), stock.train(mode), inputs)


@pytest.mark.parametrize("name", ["llama", "gemma2", "vit", "bert"])
def test_under_autocast(name, fused):
    model, stock, inputs = pair(name)
    exact = step(stock, inputs)[1]
    with torch.autocast("cpu"):
        (ours, our_gradients, _), (theirs, their_gradients, _) = (step(x, inputs) for x in (model, stock))
    assert fused["run"] == FUSED[name][0]
    assert (ours.loss.dtype, ours.logits.dtype) == (theirs.loss.dtype, theirs.logits.dtype)
    errors = [sum(torch.dist(x[key], exact[key]) for key in exact) for x in (our_gradients, their_gradients)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("settings", [{"bits": 4}, {"format": "nvfp4"}])
@pytest.mark.parametrize("name", ["qwen2", "flan_t5"])
def test_quantized_layers_fuse(name, settings, fused):
    model, unfused, inputs = pair(name, **settings)
    assert_same_step(model, gt.convert(unfused, **settings, fuse=False), inputs)
    assert (fused["run"], fused["norm"], fused["linear_cross_entropy"]) == FUSED[name]


@torch.no_grad()
def test_a_simulated_llama_layer_is_four_launches():
    model, inputs = build("llama", dtype=torch.bfloat16)
    expected = model(inputs["input_ids"]).logits
    with gs.simulate("sm_90") as simulation:
        found = gt.convert(model)(inputs["input_ids"]).logits
    assert len(simulation.launches) == 4 + 1
    assert torch.dist(found, expected) < 0.02 * expected.norm()


def test_on_the_cpu_the_work_is_left_to_pytorch(counted):
    model, stock, inputs = pair("qwen3_moe")
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    assert not counted


@torch.no_grad()
def test_hooks_see_and_change_what_they_did_before(fused):
    model, stock, inputs = pair("llama")
    for name in ("mlp.gate_proj", "mlp.act_fn", "mlp", "self_attn.k_proj", "input_layernorm", ""):
        found = []
        for each in (model, stock):
            module = each.get_submodule(f"model.layers.0.{name}" if name else "lm_head")
            with module.register_forward_hook(lambda module, x, y: 2 * y):
                found.append(each(**inputs, output_hidden_states=True))
        assert_close(*((x.loss, x.hidden_states) for x in found), **CLOSE)
    fused.clear()
    model(**inputs)
    assert (fused["run"], fused["norm"], fused["linear_cross_entropy"]) == FUSED["llama"]


@torch.no_grad()
def test_later_changes_to_a_module_count(fused):
    model, stock, inputs = pair("llama")
    changes = [
        "layer.mlp.act_fn = nn.ReLU()",
        "layer.mlp.up_proj = nn.Sequential(layer.mlp.up_proj, nn.Tanh())",
        "layer.input_layernorm.variance_epsilon = 0.5",
        "layer.input_layernorm.weight = nn.Parameter(torch.linspace(0, 2, 32))",
        "layer.self_attn.v_proj.bias = nn.Parameter(torch.ones(16))",
        "prune.l1_unstructured(layer.self_attn.k_proj, 'weight', 0.5)",
    ]
    for change in changes:
        for each in (model, stock):
            each(**inputs)
            exec(
                f"from torch.nn.utils import prune; {change}",
                {"layer": each.model.layers[0], "nn": nn, "torch": torch},
            )
        assert_close(model(**inputs).loss, stock(**inputs).loss, **CLOSE)


@pytest.mark.parametrize("name", ["mlp", "mlp.act_fn"])
@torch.no_grad()
def test_a_class_that_is_patched_later_counts(name, fused, monkeypatch):
    model, stock, inputs = pair("llama")
    model(**inputs)
    monkeypatch.setattr(type(stock.model.layers[0].get_submodule(name)), "forward", lambda self, x: x * 3)
    for each in (model, pair("llama")[0]):
        assert_close(each(**inputs).loss, stock(**inputs).loss, **CLOSE)


@pytest.mark.parametrize(("width", "gains"), [(16, 1), (1, 16)])
def test_a_norms_weight_broadcasts_as_before(width, gains, fused):
    stock, x = transformers.models.llama.modeling_llama.LlamaRMSNorm(gains), torch.randn(3, width)
    assert_close(gt.convert(copy.deepcopy(stock))(x), stock(x), **CLOSE)


def test_adapters_and_gradient_checkpointing(fused):
    peft = pytest.importorskip("peft")
    *models, inputs = pair("llama")
    for i, model in enumerate(models):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable()
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        models[i] = peft.get_peft_model(model, config).train()
    assert_same_step(*models, inputs)
    assert (fused["run"], fused["linear_cross_entropy"]) == (2 * 2, 1)  # q, k and v, and the gate, each twice


@pytest.mark.exhaustive
def test_a_model_that_has_run_is_freed_without_the_garbage_collector(fused):
    model, _, inputs = pair("llama")
    model(**inputs).loss.backward()
    gc.collect()
    weights = [weakref.ref(x) for x in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(x() is not None for x in weights)
    finally:
        gc.enable()


def test_copies_fuse_by_themselves(fused):
    model, stock, inputs = pair("llama")
    model(**inputs)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other) is type(model)
        assert_same_step(other, stock, inputs)
    assert fused["run"] == 3 * 2
    assert all(x.grad is None for x in model.parameters())


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
def test_logits_that_are_read_after_the_optimizers_step_are_those_of_the_call(name, fused):
    model, stock, inputs = pair(name)
    ours, theirs, _ = assert_same_step(model, stock, inputs | {"output_hidden_states": True})
    ours.hidden_states[-1].data.zero_()
    for x in model.parameters():
        x.data -= x.grad
    assert torch.equal(ours.logits.argmax(-1), theirs.logits.argmax(-1))
    assert_close(torch.tensor(ours.logits.detach().numpy()), theirs.logits, **CLOSE)
    assert fused["linear"] == 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: x.loss + x.logits.square().mean(),
        lambda x: functional.cross_entropy(
            x.logits[:, :-1].reshape(10, -1), torch.arange(10), label_smoothing=0.1
        ),
        lambda x: functional.cross_entropy(x.logits[..., 1:].flatten(0, 1), torch.arange(12)),
        lambda x: functional.cross_entropy(x.logits.flatten(0, 1) / 2, torch.arange(12)),
        lambda x: functional.cross_entropy(x.logits.mT, torch.arange(12).view(2, 6)),
        lambda x: x.loss + functional.cross_entropy(x.logits.detach().flatten(0, 1), torch.arange(12)),
        lambda x: (x.logits * 2 + x.logits.add_(1) * 0).exp().mean(),
    ],
)
@pytest.mark.parametrize("name", ["qwen2", "bert"])
def test_a_callers_own_loss_of_the_logits_has_gradients(name, loss, fused):
    assert_same_step(*pair(name), loss=loss)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_behave_as_a_tensor(mode, fused):
    model, stock, inputs = pair("llama")
    with mode():
        assert type(model(inputs["input_ids"]).logits) is torch.Tensor
        ours, theirs = (x(**inputs).logits for x in (model, stock))
        assert (ours.shape, ours.dtype, ours.float()[0:1].shape) == (theirs.shape, theirs.dtype, (1, 6, 48))
        assert (fused["linear_cross_entropy"], fused["linear"]) == (1, 0)
        halves = [x / 2 for x in (ours, theirs)]
        for x in (ours, theirs):
            x[0, 1:3] = 7
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), torch.tensor(ours.tolist())):
        assert_close(other, theirs, **CLOSE)
    assert_close(halves[0].cpu() + 0, halves[1], **CLOSE)


LOG, SCALE = [], 2.0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(16, 16), nn.Linear(16, 16), nn.ReLU(inplace=True)
        self.gain, self.log, self.sizes = nn.Parameter(torch.randn(16)), [], (1, 2)


@pytest.mark.parametrize(
    ("body", "calls"),
    [
        ("return self.b(self.act(self.a(x)))", 1),
        ("return x + self.gain * self.b(functional.gelu(self.a(x), approximate='tanh'))", 2),
        ("y = self.a(x); y *= SCALE; y += x; return 1 - y", 1),
        ("return self.a(x) * torch.sigmoid(self.b(x))", 1),
        ("return self.a(x) * self.b(x + 1)", 0),
        ("y = self.a(x); return self.b(y.relu()), y", 0),
        ("y = self.a(x); return self.b(y.relu()) + y", 0),
        ("return self.a(x).relu() if len(x) > 2 else x", 0),
        ("return self.a(x).relu() if x.sum() > -1e9 else x", 0),
        ("return self.a(x).relu() if torch.is_grad_enabled() else x", 0),
        ("return self.a(x).relu() + torch.rand(())", 0),
        ("LOG.append(1); return self.a(x).relu()", 0),
        ("self.log.append(1); return self.a(x).relu()", 0),
        ("self.last = self.a(x); return self.last.relu()", 0),
        ("x.mul_(2); return self.a(x).relu()", 0),
        ("return self.a(x).softmax(-1)", 0),
        ("return functional.leaky_relu_(self.a(x), 0.3)", 1),
        ("return self.a(x).relu() if self.sizes == (1, 2) else self.a(x).tanh()", 0),
        ("return self.a(x).relu() if self.a is self.a else self.a(x).tanh()", 0),
        ("return self.a(x).relu() if isinstance(self.gain, nn.Parameter) else self.a(x).tanh()", 0),
        ("return self.a(x).relu() if torch.are_deterministic_algorithms_enabled() else self.a(x).tanh()", 0),
    ],
)
@torch.no_grad()
def test_a_module_is_fused_by_what_it_does(body, calls, fused):
    names = dict(globals())
    exec(f"class Own(Block):\n    def forward(self, x):\n        {body}", names)
    stock, x = names["Own"](), torch.randn(3, 16)
    model, found = gt.convert(copy.deepcopy(stock)), []
    assert (model.log, LOG) == ([], [])
    for each in (model, stock):
        torch.manual_seed(0)
        found.append(each(x.clone()))
    LOG.clear()
    assert_close(*found, **CLOSE)
    assert fused["run"] == calls
    assert calls or type(model) is type(stock)


class Residual(Block):
    def forward(self, x, residual):
        return self.a(x) + residual


@pytest.mark.parametrize("residual", [(3, 16), (16,), (2, 3, 16), (3, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_residual_broadcasts_and_promotes_as_before(residual, dtype, fused):
    stock, x, y = Residual(), torch.randn(3, 16), torch.randn(residual, dtype=dtype)
    assert_close(gt.convert(copy.deepcopy(stock))(x, y), stock(x, y), **CLOSE)


class WritesTheInput(Block):
    def forward(self, x, alias):
        first = self.a(x)
        if alias is not None:
            x.add_(1)
        return first, self.b(x)


class WritesAnAlias(Block):
    def forward(self, x, alias):
        first = self.a(x)
        alias *= 2
        return first, self.b(x)


class WritesInAChild(Block):
    def forward(self, x, alias):
        return self.a(x), self.act(alias), self.b(x)


def doubled(x):
    return x.data.mul_(2)


class WritesInAFunction(Block):
    def forward(self, x, alias):
        return self.a(x), doubled(alias), self.b(x)


class WritesInAMethod(Block):
    def scaled(self, x):
        return doubled(x)

    def forward(self, x, alias):
        return self.a(x), self.scaled(alias), self.b(x)


class WritesAWeight(Block):
    def forward(self, x, alias):
        return self.a(x), doubled(self.b.weight).sum(), self.b(x)


class CallsBothInAHelper(Block):
    def helper(self, x):
        return self.a(x), doubled(x).sum(), self.b(x)

    def forward(self, x, alias):
        return self.helper(x), self.a(x), self.b(x)


class AssignsBetween(Block):
    def forward(self, x, alias):
        x, first = alias, self.a(x)
        return first, self.b(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "kind",
    [
        *(WritesTheInput, WritesAnAlias, WritesInAChild, WritesInAFunction, WritesInAMethod),
        *(WritesAWeight, CallsBothInAHelper, AssignsBetween),
    ],
)
def test_layers_share_a_launch_only_if_their_input_does_not_change(kind, mode, fused):
    stock, found = kind(), []
    for model in (gt.convert(copy.deepcopy(stock)), stock):
        with mode():
            x = torch.linspace(-1, 1, 48).view(3, 16)
            found.append(model(x, x[1:]))
    assert_close(*found, **CLOSE)


class Attention(Block):
    def __init__(self):
        super().__init__()
        self.c, self.norm = nn.Linear(16, 16), nn.LayerNorm(8)

    def heads(self, x):
        return x.view(*x.shape[:-1], 2, 8).transpose(0, 1)

    def forward(self, x):
        q = self.norm(self.heads(self.a(x)))
        return functional.scaled_dot_product_attention(q, self.heads(self.b(x)), self.heads(self.c(x)))


@pytest.mark.parametrize(("hooked", "calls"), [(None, 1), ("norm", 1), ("b", 0)])
@torch.inference_mode()
def test_a_hook_between_two_layers_may_write_to_their_input(hooked, calls, fused):
    stock, found = Attention(), []
    for model in (gt.convert(copy.deepcopy(stock)), stock):
        x = torch.linspace(-1, 1, 48).view(3, 16)
        model(x)
        if hooked:
            model.get_submodule(hooked).register_forward_hook(lambda *_, x=x: [doubled(x), None][1])
        found.append(model(x))
    assert_close(*found, **CLOSE)
    assert fused["run"] == 1 + calls


def test_a_sequential_mlp_fuses_and_follows_its_children(fused):
    stock, x = (
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)),
        torch.randn(3, 16),
    )
    model = gt.convert(copy.deepcopy(stock))
    assert_close(model(x), stock(x), **CLOSE)
    assert_close(model.append(nn.Tanh())(x), stock.append(nn.Tanh())(x), **CLOSE)
    assert fused["run"] == 1 + 2


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_a_fused_model_compiles_whole(fused):
    model, stock, inputs = pair("llama")
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(**inputs, use_cache=False).loss, stock(**inputs).loss, **CLOSE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "bert"])
def test_on_the_gpu(name, counted, monkeypatch):
    monkeypatch.setattr("gemmsmith.api.cross_entropy_sizes.LossSizes.wins_eagerly", lambda *_, **__: True)
    exact, inputs = build(name, "cuda")
    inputs = {key: x.repeat(4, 1) for key, x in inputs.items()}
    stock = copy.deepcopy(exact).bfloat16()
    model = gt.convert(copy.deepcopy(stock))
    expected, ours, theirs = (step(x, inputs)[1] for x in (exact, model, stock))
    assert (counted["run"], counted["norm"], counted["linear_cross_entropy"]) == FUSED[name]
    errors = [sum(torch.dist(x[key], expected[key]) for key in expected) for x in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_200_steps_of_training_follow_stocks_loss(counted, monkeypatch):
    monkeypatch.setattr("gemmsmith.api.cross_entropy_sizes.LossSizes.wins_eagerly", lambda *_, **__: True)
    stock, _ = build("llama", "cuda", hidden_size=128, intermediate_size=256, vocab_size=64)
    starts = torch.randint(64, (200, 16, 1), device="cuda")
    batches = (
        starts
        + starts % 7 * torch.arange(32, device="cuda")
        + torch.randint_like(starts.expand(-1, -1, 32), 2)
    ) % 64
    curves = []
    for model in (gt.convert(copy.deepcopy(stock)), stock):
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-3, fused=True), []
        for ids in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=ids).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    gap = float((curves[0] / curves[1] - 1).abs().max())
    print(f"Loss from {curves[0][0]:.3f} to {curves[0][-1]:.3f}, at most {gap:.2%} from stock's")
    assert counted["linear_cross_entropy"] == 200
    assert curves[0][-1] < 0.75 * curves[0][0]
    assert gap < 0.01


@pytest.mark.gpu
def test_on_the_gpu_a_layer_norm_is_ours_until_it_gets_a_hook(monkeypatch):
    stock = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)).to("cuda", torch.bfloat16)
    nn.init.normal_(stock[2].bias)
    model, x = gt.convert(copy.deepcopy(stock)), torch.randn(5, 64, device="cuda", dtype=torch.bfloat16)
    with torch.no_grad():
        expected = stock(x)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "layer_norm", None)
            assert_close(model(x), expected, rtol=0.03, atol=0.03)
        model[2].register_forward_hook(lambda module, given, y: -y)
        assert_close(model(x), -expected, rtol=0.03, atol=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", [False, True])
def test_on_the_gpu_autocast_casts_a_shared_weight_once(fuse):
    stock = nn.Sequential(nn.Linear(1024, 1024), nn.GELU()).cuda()
    x, found = torch.randn(8, 1024, device="cuda"), []
    for model in (stock, gt.convert(copy.deepcopy(stock), fuse=fuse)):
        with torch.autocast("cuda", torch.bfloat16):
            first = model(x)
            before = torch.cuda.memory_allocated()
            y = model(model(first))
            assert torch.cuda.memory_allocated() - before < 2**20  # a cast takes 2 MiB
        found.append(torch.autograd.grad(y.sum(), list(model.parameters())))
    for ours, theirs in zip(*reversed(found), strict=True):
        assert torch.dist(ours, theirs) < 0.02 * theirs.norm()
