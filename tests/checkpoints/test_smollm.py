"""SmolLM2-135M in each format, against transformers' model of the decoded weights."""

import os
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

from support.checkpoints import read, write_checkpoint  # noqa: E402
from support.writers import OWN, writer_called  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402
from gemmsmith.transformers import from_pretrained  # noqa: E402

pytestmark = pytest.mark.exhaustive
MODEL = os.environ.get("GEMMSMITH_TEST_SMOLLM", "HuggingFaceTB/SmolLM2-135M-Instruct")  # or its folder


@pytest.fixture(scope="module")
def pretrained():
    try:
        folder = Path(transformers.utils.cached_file(MODEL, "model.safetensors")).parent
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{MODEL} can't be fetched")
    return *read(folder), reference, tokenizer("The capital of France is", return_tensors="pt").input_ids


@pytest.mark.parametrize(
    "name",
    [
        "awq",
        "gptq_desc_act",
        "W4A16_ASYM",
        "W8A8",
        "FP8_DYNAMIC",
        "fp8_blocks",
        "MXFP4A16",
        "NVFP4A16",
        "bitsandbytes_nested",
    ],
)
@torch.no_grad()
def test_the_logits_are_the_references(name, pretrained, tmp_path):
    tensors, config, reference, ids = pretrained
    decoded = write_checkpoint(tensors, config, folder := tmp_path / "model", writer_called(name), shards=2)
    assert reference.load_state_dict(decoded, strict=False).missing_keys == ["lm_head.weight"]
    model = from_pretrained(folder, dtype=torch.float32, activations=None)
    assert sum(isinstance(x, gt.QuantizedLinear) for x in model.modules()) == 30 * 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    size = (
        sum(x.stat().st_size for x in folder.glob("*.safetensors"))
        - tensors["model.embed_tokens.weight"].nbytes
    )
    assert sum(x.nbytes for x in model.buffers()) < 1.05 * size

    for key in ("model.layers.0.self_attn.k_proj", "model.layers.29.mlp.down_proj"):
        expected = decoded[f"{key}.weight"]
        assert torch.equal(model.get_submodule(key).weight.to(expected.dtype), expected)

    ours, theirs = (x(ids).logits for x in (model, reference))
    error = float(torch.dist(ours, theirs) / theirs.norm())
    print(f"{name}: relative error {error:.1e}")
    # The formats' own readers round each weight to bfloat16, and a float32 model of ours doesn't.
    assert error < (1e-4 if name in OWN else 0.03)
    assert ours[0, -1].argmax() == theirs[0, -1].argmax()
    shutil.rmtree(folder)


@torch.no_grad()
def test_fusion_keeps_the_perplexity(pretrained, as_on_hopper):
    stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["for"], return_tensors="pt").input_ids[
        :, :128
    ]
    expected = stock(ids, labels=ids)
    found = gt.convert(stock)(ids, labels=ids)
    assert type(found.logits).__name__ == "DeferredLogits"
    assert 3 < expected.loss.exp() < 40
    assert float(found.loss.exp()) == pytest.approx(float(expected.loss.exp()), rel=1e-4)
