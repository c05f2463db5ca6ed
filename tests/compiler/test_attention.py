"""Attention with a mask: which masks the backend takes out, and that the results stay right."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as attend  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import gemmsmith as gs  # noqa: E402
import gemmsmith.torch as gt  # noqa: E402
from gemmsmith.torch.compiler import attention, backend  # noqa: E402

HEADS, WIDTH, TOKENS = 4, 16, 24


def inputs_of(device, queries, groups=2, dtype=torch.bfloat16, *, requires_grad=False):
    shapes = (2, HEADS, queries, WIDTH), *[(2, groups, TOKENS, WIDTH)] * 2
    return [torch.randn(shape).to(device, dtype).requires_grad_(requires_grad) for shape in shapes]


def expanded(x):
    return x[:, :, None].expand(-1, -1, HEADS // x.shape[1], -1, -1).reshape(len(x), HEADS, *x.shape[2:])


def interleaved(x):
    return x.repeat_interleave(HEADS // x.shape[1], dim=1)


def tiled(x):
    return x[:, None].expand(-1, HEADS // x.shape[1], -1, -1, -1).reshape(len(x), HEADS, *x.shape[2:])


def rewritten(function, *inputs):
    """Check the rewritten graph in eager mode. Return the new function and its keys' heads, or None."""
    found = []

    def rewrite(graph, _):
        attention.simplify_attention(graph)

        class Recorder(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                if target in (attention.without_mask, attention.as_products):
                    found.append((target.__name__, args[1].shape[1]))
                return super().call_function(target, args, kwargs)

        return Recorder(graph).run

    results = []
    for call in (function, torch.compile(function, backend=rewrite, fullgraph=True, dynamic=False)):
        torch.manual_seed(1)
        results.append(call(*[x.clone() for x in inputs]))
    torch.testing.assert_close(results[1], results[0], atol=0.02, rtol=0.02)
    assert results[1].transpose(1, 2).is_contiguous() == results[0].transpose(1, 2).is_contiguous()
    return found[0] if found else None


def below(q, diagonal=0):
    places = torch.arange(TOKENS, device=q.device)
    return places[None] <= places[:, None] + diagonal


def edited(q):
    mask = below(q)
    mask[4:][:, 0] = False
    return mask


def edited_through_data(q):
    mask = below(q)
    mask.data[4:, 0] = False
    return mask


def edited_in_a_list(q):
    mask = below(q)
    torch._foreach_mul_([mask[4:]], [~below(q, -8)[4:]])
    return mask


CONSTANT_MASKS = {
    "causal": (below, True),
    "added": (lambda q: torch.full((TOKENS, TOKENS), -math.inf, device=q.device).triu(1).to(q.dtype), True),
    "hides nothing": (lambda q: below(q, TOKENS), True),
    "one ahead": (lambda q: below(q, 1), False),
    "a window": (lambda q: below(q) & ~below(q, -8), False),
    "a mild bias": (lambda q: torch.where(below(q), 0.0, -2.0).to(q.dtype), False),
    "edited in place": (edited, False),
    "edited through data": (edited_through_data, False),
    "edited in a list": (edited_in_a_list, False),
    "random": (lambda q: below(q) | (torch.rand(TOKENS, TOKENS, device=q.device) > 2), False),
    "from the input": (lambda q: below(q) | (q[0, 0, :, :1] > 100), False),
}


@pytest.mark.parametrize("name", CONSTANT_MASKS)
def test_only_a_mask_that_is_always_causal_or_empty_is_dropped(device, name):
    mask, is_dropped = CONSTANT_MASKS[name]
    found = rewritten(
        lambda q, k, v: attend(q, expanded(k), expanded(v), mask(q), scale=0.3), *inputs_of(device, TOKENS)
    )
    assert found == (("without_mask", 2) if is_dropped else None)


def changes_the_source(x):
    copy = expanded(x)
    x.mul_(2)
    return copy


def changes_the_copy(x):
    copy = expanded(x)
    copy[:, 0] *= 2
    return copy


@pytest.mark.parametrize(
    ("repeat", "heads"),
    [(interleaved, 2), (tiled, HEADS), (changes_the_source, 2), (changes_the_copy, HEADS)],
)
def test_heads_share_their_keys_only_if_the_copies_are_equal(device, repeat, heads):
    found = rewritten(lambda q, k, v: attend(q, repeat(k), repeat(v), below(q)), *inputs_of(device, TOKENS))
    assert found == ("without_mask", heads)


def test_a_repeat_of_one_head_sees_later_writes(device):
    def updated(q, k, v):
        keys, values = expanded(k), expanded(v)
        v[:, :, 0] = 5
        return attend(q, keys, values, below(q))

    assert rewritten(updated, *inputs_of(device, TOKENS, groups=1)) == ("without_mask", 1)


def test_a_result_with_its_tokens_first_can_still_be_viewed():
    def tokens_first(*inputs):
        q, k, v = (x.permute(1, 2, 0, 3) for x in inputs)
        result = attend(q, k, v, below(q))
        return result.permute(2, 0, 1, 3).view(TOKENS, 2, -1)

    with gs.simulate("sm_90"):  # PyTorch's CPU kernel keeps the queries' layout
        found = rewritten(tokens_first, *torch.randn(3, TOKENS, 2, HEADS, WIDTH, dtype=torch.bfloat16))
    assert found == ("without_mask", HEADS)


def test_dropout_and_masks_that_are_not_square(device):
    def dropped(q, k, v):
        return attend(q, expanded(k), expanded(v), below(q)[-q.shape[2] :], dropout_p=1e-9)

    with torch.inference_mode():
        assert rewritten(dropped, *inputs_of(device, TOKENS)) == ("without_mask", 2)
        assert rewritten(dropped, *inputs_of(device, 2)) is None


def test_attention_under_vmap_stays(device):
    def mapped(q, k, v):
        return torch.vmap(lambda x: attend(x, expanded(k), expanded(v), below(q)))(q[None])[0]

    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels warn under vmap
        assert rewritten(mapped, *inputs_of(device, TOKENS)) is None


def test_a_program_that_chooses_its_kernels_keeps_them(device):
    def chosen(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(q, expanded(k), expanded(v), below(q))

    assert rewritten(chosen, *inputs_of(device, TOKENS)) is None


@pytest.mark.parametrize(("queries", "dtype", "is_boolean"), [(1, "bfloat16", False), (3, "float16", True)])
def test_a_few_queries_take_two_products(device, queries, dtype, is_boolean):
    inputs = inputs_of(device, queries, dtype=getattr(torch, dtype))
    mask = torch.rand(2, HEADS, queries, TOKENS, device=device) > 0.4
    mask[0, 1, 0] = False  # this query sees no key
    mask = mask if is_boolean else torch.where(mask, torch.randn_like(inputs[0][..., :1]), -math.inf)

    def decode(q, k, v, mask):
        return attend(q, expanded(k), expanded(v), attn_mask=mask)

    with sdpa_kernel(SDPBackend.MATH):  # cuDNN doesn't give zeros for a query that sees no key
        assert rewritten(decode, *inputs, mask) == ("as_products", 2)


@pytest.mark.exhaustive
def test_decoding_through_the_backend(device):
    def decode(q, k, v, mask):
        with torch.autocast(device, torch.bfloat16):
            return attend(q, interleaved(k), interleaved(v), mask)

    inputs = *inputs_of(device, 1, dtype=torch.float32), torch.arange(TOKENS, device=device)[None] < 9
    with gt.fusions() as report:
        found = torch.compile(decode, backend=backend, fullgraph=True)(*inputs)
    torch.testing.assert_close(found, decode(*inputs), atol=0.02, rtol=0.02)
    assert str(report[0]) == "2x4x1x24x16 bfloat16 attention as products"
    assert [x.products for x in report if x.is_ours] == [0, 1, 1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("recomputes", [False, True])
def test_gradients_through_the_backend(device, recomputes):
    def layer(q, k, v, mask):
        return attend(q, expanded(k), expanded(v), mask)

    def causal(q, k, v):
        return (
            checkpoint(layer, q, k, v, below(q), use_reentrant=False)
            if recomputes
            else layer(q, k, v, below(q))
        )

    inputs = inputs_of(device, TOKENS, requires_grad=True)
    with gt.fusions() as report:
        results = torch.compile(causal, backend=backend, fullgraph=True)(*inputs), causal(*inputs)
        found, expected = (torch.autograd.grad(x, inputs, inputs[0].detach()) for x in results)
    torch.testing.assert_close(found, expected, atol=0.06, rtol=0.03)
    assert str(report) == "1 x 2x4x24x24x16 bfloat16 attention without its mask, left to PyTorch"
