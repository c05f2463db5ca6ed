"""Whole models through the backend, against their eager results and gradients."""

import copy

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from support.architectures import ARCHITECTURES, build  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402
from gemmsmith.torch.compiler import backend  # noqa: E402

pytestmark = pytest.mark.exhaustive
DENSE = [name for name in ARCHITECTURES if "moe" not in name]


def loss_and_gradients(model, loss):
    value = loss()
    return [value, *torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)]


def distance(found, expected):
    found, expected = (torch.cat([x.flatten().float() for x in xs]) for xs in (found, expected))
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("converts", [False, True])
@pytest.mark.parametrize("name", DENSE)
def test_training(device, name, converts):
    model, inputs = build(name, device, torch.bfloat16 if device == "cuda" else torch.float32)
    if name == "gpt2":
        model.loss_type = "ForCausalLM"  # or transformers logs a warning, which breaks the graph
    expected = loss_and_gradients(model, lambda: model(**inputs).loss)
    ours = gt.convert(copy.deepcopy(model)) if converts else model
    with gt.fusions() as report:
        found = loss_and_gradients(ours, lambda: torch.compile(ours, backend=backend)(**inputs).loss)
    assert distance(found, expected) < (0.05 if device == "cuda" else 1e-5)
    assert any(x.is_ours and x.folded for x in report)
    if device == "cpu":  # on a GPU, what PyTorch multiplies as fast is left to it
        assert all(x.is_ours for x in report if x.products)
        assert any("cross_entropy" in x.folded for x in report)


@pytest.mark.parametrize("name", DENSE)
def test_inference_with_dynamic_shapes(device, name):
    model, inputs = build(name, device, torch.bfloat16 if device == "cuda" else torch.float32)
    with torch.no_grad(), gt.fusions() as report:
        found = torch.compile(model, backend=backend, dynamic=True)(**inputs).logits
        assert distance([found], [model(**inputs).logits]) < (0.05 if device == "cuda" else 1e-5)
    assert any(x.folded for x in report)
