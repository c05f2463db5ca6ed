"""A converted router of experts is a product and `gs.route`, and returns what it did before."""

import copy
import importlib
import pickle
from types import SimpleNamespace

import pytest
from support.targets import on

torch = pytest.importorskip("torch")

import gemmsmith.torch as gt  # noqa: E402
from gemmsmith.torch.fusion.entry import fused_as  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:gemmsmith didn't convert")
G, K = 12, 16
CLASSES = {
    "qwen3_moe": "Qwen3MoeTopKRouter",
    "mixtral": "MixtralTopKRouter",
    "gpt_oss": "GptOssTopKRouter",
    "granitemoe": "GraniteMoeTopKRouter",
}


class Router(torch.nn.Module):
    def __init__(self, choose=None):
        super().__init__()
        self.weight, self.choose = torch.nn.Parameter(torch.empty(G, K)), choose

    def forward(self, x):
        return self.choose(torch.nn.functional.linear(x, self.weight))


def usual(logits):
    top = logits.float().softmax(-1).topk(3)
    return top.indices, top.values / top.values.sum(-1, True)


def smallest(logits):
    values, ids = logits.topk(3, largest=False)
    return ids, values.softmax(-1)


def down_the_columns(logits):
    values, ids = logits.topk(3)
    return ids, values.softmax(0)


def scaled(logits):
    values, ids = logits.topk(3)
    return ids, 2 * values.softmax(-1)


def raw(logits):
    values, ids = logits.topk(3)
    return ids, values


def pair(router, target):
    """Return the router, converted and not, and tokens. Their logits are exact and have no ties."""
    rows = torch.rand(K, G, generator=torch.Generator().manual_seed(0)).argsort()
    with torch.no_grad():
        for x in router.parameters():
            x.copy_(rows.T / 4 if x.ndim == 2 else torch.arange(G) / 64)
    stock = router.to(target.device, torch.bfloat16)
    return gt.convert(copy.deepcopy(stock)), stock, torch.eye(K).to(stock.weight)


def assert_same(target, ours, stock, x, *, is_fused):
    if target.simulator:
        target.simulator.launches.clear()
    torch.testing.assert_close(ours(x), stock(x))
    assert not target.simulator or len(target.simulator.launches) == 2 * is_fused


@on("torch_simulator", "torch_gpu")
@pytest.mark.parametrize("model", CLASSES)
def test_the_routers_of_transformers(target, model):
    pytest.importorskip("transformers", minversion="5")
    config = SimpleNamespace(
        num_experts=G, num_local_experts=G, num_experts_per_tok=3, hidden_size=K, norm_topk_prob=True
    )
    kind = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), CLASSES[model])
    ours, stock, x = pair(kind(config), target)
    with torch.no_grad():
        assert_same(target, ours, stock, x, is_fused=True)
        for router in (ours, stock):
            router.top_k, router.norm_topk_prob = 2, False
        assert_same(target, pickle.loads(pickle.dumps(ours)), stock, x, is_fused=True)
        assert_same(target, ours, stock, x, is_fused=True)
        assert_same(target, ours, stock, x.view(2, -1, K), is_fused=model in ("qwen3_moe", "mixtral"))
    assert_same(target, ours, stock, x, is_fused=False)  # it needs gradients


@on("torch_simulator")
@pytest.mark.parametrize("choose", [usual, smallest, down_the_columns, scaled, raw])
@torch.no_grad()
def test_a_router_that_does_anything_else_is_left_alone(target, choose):
    ours, stock, x = pair(Router(choose), target)
    assert bool(fused_as(ours)) == (choose is usual)
    assert_same(target, ours, stock, x, is_fused=choose is usual)
