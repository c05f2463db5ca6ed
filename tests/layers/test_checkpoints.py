"""`save_pretrained` and `from_pretrained` with converted models."""

import json
import os
import subprocess
import sys

import pytest

import gemmsmith as gs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

from safetensors.torch import load_file, save_file  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:gemmsmith didn't convert")
IDS = torch.tensor([[1, 2, 3]])


def llama(**settings):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.2, **sizes, **settings)
    return transformers.LlamaForCausalLM(config).eval()


def forms(model):
    return {name: (type(x), getattr(x, "batch_invariant", None)) for name, x in model.named_modules()}


@torch.no_grad()
def assert_same(model, other, **inputs):
    assert forms(other) == forms(model)
    assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(other(IDS, **inputs)[0], model(IDS, **inputs)[0])


def reopened(model, folder, **settings):
    model.save_pretrained(folder, **settings)
    other, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return other


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4},
        {"bits": 8, "group": None, "batch_invariant": True},
        {"bits": 2, "group": 16, "only": lambda name, layer: "mlp" in name},
        {"bits": 4, "table": gs.NF4},
        {"block": 16},
    ],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_converted_model_comes_back_exactly(settings, is_tied, tmp_path):
    model = llama(tie_word_embeddings=is_tied, mlp_bias=True)
    model.model.layers[0].mlp.up_proj.weight.data[16:32] = 0
    model.model.layers[0].self_attn.k_proj.weight.data.zero_()
    other = reopened(gt.convert(model, **settings), tmp_path / "first")
    assert_same(model, other)
    assert (other.lm_head.weight is other.model.embed_tokens.weight) == is_tied
    assert_same(model.half(), reopened(other, tmp_path / "second").half())


def test_shards_of_bfloat16_with_mixed_formats_and_ties(tmp_path):
    llama().save_pretrained(tmp_path)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    gt.convert(gt.convert(model, block=16, only=lambda name, layer: "attn" in name), 4)
    other = reopened(model, tmp_path / "shards", max_shard_size=1000)
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 3
    assert_same(model, other)
    assert other.model.layers[0].mlp.up_proj.weight is other.model.layers[0].mlp.gate_proj.weight


@pytest.mark.parametrize("part", ["model", "model.layers", "lm_head", None])
def test_a_model_of_which_a_part_was_converted_comes_back(part, tmp_path):
    model = llama()
    if part is None:
        model.lm_head = gt.QuantizedLinear(gs.quantize(model.lm_head.weight))
    else:
        gt.convert(model.get_submodule(part), 4)
    assert_same(model, reopened(model, tmp_path))


def test_a_parent_that_initializes_its_layers_leaves_the_loaded_ones(tmp_path):
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    model = gt.convert(transformers.T5ForConditionalGeneration(config).eval(), 4)
    assert_same(model, reopened(model, tmp_path), decoder_input_ids=IDS)


@pytest.mark.parametrize(
    "settings", [{"bits": 4}, {"block": 16}, {"bits": 4, "only": lambda name, layer: "k_proj" in name}]
)
def test_layers_that_transformers_would_save_as_one_tensor_come_back(settings, tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    transformers.NomicBertModel(transformers.NomicBertConfig(num_hidden_layers=1, **sizes)).save_pretrained(
        tmp_path
    )
    assert any("Wqkv" in key for key in load_file(tmp_path / "model.safetensors"))
    model = gt.convert(transformers.AutoModel.from_pretrained(tmp_path), **settings)
    assert_same(model, reopened(model, tmp_path))


def test_a_checkpoint_opens_with_another_head_or_none(tmp_path):
    model = gt.convert(llama(), 4)
    model.save_pretrained(tmp_path)
    assert_same(model.model, bare := transformers.AutoModel.from_pretrained(tmp_path))
    bare.save_pretrained(tmp_path)
    assert_same(model.model, transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).model)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("settings", [{"bits": 4}, {"block": 16}])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_a_checkpoint_opens_with_a_device_map(device, settings, offload_buffers, tmp_path):
    pytest.importorskip("accelerate")
    model = gt.convert(
        llama(), fuse=False, **settings
    )  # offloaded layers aren't fused, and the bits must match
    model.save_pretrained(tmp_path)
    devices = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], device)
    other = type(model).from_pretrained(
        tmp_path,
        device_map=devices | {"model.layers": "disk"},
        offload_folder=tmp_path / "offloaded",
        offload_buffers=offload_buffers,
    )
    assert torch.equal(other(IDS.to(device))[0], model.to(device)(IDS.to(device))[0])
    assert_same(model.cpu(), reopened(other, tmp_path / "again"))


def test_dense_models_stay_ordinary_checkpoints(tmp_path):
    gt.convert(model := llama()).save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    gt.convert(model, 4).save_pretrained(tmp_path)
    sibling = type(model)(model.config).eval()
    assert_same(sibling, reopened(sibling, tmp_path))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda state: state.pop("lm_head.matrix.codes"), "lists 32 .* have 31"),
        (lambda state: state["lm_head.matrix.scales"].fill_(torch.nan), "lm_head is damaged"),
    ],
)
def test_a_damaged_checkpoint_is_refused(spoil, reason, tmp_path):
    gt.convert(llama(), 4).save_pretrained(tmp_path)
    spoil(state := {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()})
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=reason):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)


def test_an_epilogue_is_not_dropped(tmp_path):
    model = gt.convert(llama(), 4)
    model.lm_head.epilogue = gs.tanh
    with pytest.raises(ValueError, match="lm_head was saved with an epilogue"):
        reopened(model, tmp_path)


@pytest.mark.parametrize("part", ["", "lm_head"])
def test_transformers_refuses_the_checkpoint_when_it_does_not_know_the_method(part, tmp_path, monkeypatch):
    gt.convert((model := llama()).get_submodule(part), 4)
    model.save_pretrained(tmp_path)
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "gemmsmith")
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("imports", "opens"),
    [
        ("import gemmsmith.torch; assert 'transformers' not in sys.modules", True),
        ("from transformers import LlamaForCausalLM; import gemmsmith.torch", True),
        ("import transformers, gemmsmith.torch", True),
        ("import gemmsmith.transformers", True),
        ("pass", False),
    ],
)
def test_another_process_opens_the_checkpoint_only_with_gemmsmith(imports, opens, tmp_path):
    model = gt.convert(llama(), 4)
    model.save_pretrained(tmp_path)
    script = f"""import sys; {imports}
import torch, transformers
print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])(torch.tensor({IDS.tolist()}))[0].tolist())"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, env=environment, check=False
    )
    if opens:
        assert done.stdout.strip() == str(model(IDS)[0].tolist()), done.stderr
    else:
        assert done.returncode
        assert "got gemmsmith" in done.stderr
        assert "mismatched_sizes" in done.stderr


def test_transformers_4_gets_no_quantizer(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    monkeypatch.delitem(sys.modules, "gemmsmith.transformers")
    gt.register_with_transformers()
    assert "gemmsmith.transformers" not in sys.modules
