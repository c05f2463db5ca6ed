"""gemmsmith.transformers.from_pretrained, on tiny random models."""

import json

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

from support.checkpoints import IDS, PROJECTIONS, quantized_pair, read, save, tiny  # noqa: E402
from support.writers import OWN, PUBLISHED, writer_called  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402
from gemmsmith.transformers import from_pretrained  # noqa: E402

pytestmark = pytest.mark.usefixtures("as_on_hopper")
EXPERTS = r"experts.*(proj|w\d)(\.weight)?$"
FIRST = [
    ("llama", "awq"),
    ("mixtral", "gptq_desc_act"),
    ("qwen3_moe", "nf4_nested"),
    ("gpt_oss", "mxfp4_blocks"),
    ("gpt2", "gptq"),
]
SECOND = [("qwen3_moe", "fp8_blocks"), ("falcon", "awq")]
ON_THE_GPU = (
    "gptq_desc_act",
    "int4_zero_points",
    "int8",
    "fp8_blocks",
    "fp8_rows",
    "nf4_nested",
    "nvfp4_modelopt",
)
OTHERS = [
    (model, name)
    for model in ("llama", "mixtral")
    for name in (*OWN, *PUBLISHED)
    if (model, name) not in FIRST and name != "mxfp4_blocks"
]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def written(folder, model="llama", name="awq", **settings):
    settings.setdefault("chosen", EXPERTS if model == "gpt_oss" else PROJECTIONS)
    return quantized_pair(tiny(model), folder, writer_called(name), **settings)


def opened(folder, **keywords):
    return from_pretrained(folder / "quantized", **{"dtype": torch.float32, "activations": None} | keywords)


def assert_matches(model, reference):
    assert_close(model(IDS).logits, reference(IDS).logits, rtol=1e-4, atol=1e-4)


def error_of(logits, expected):
    return float(torch.dist(logits.float().cpu(), expected) / expected.norm())


@pytest.mark.parametrize(
    ("model", "name"), [*FIRST, *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in SECOND + OTHERS)]
)
def test_a_checkpoint_gives_the_logits_of_its_decoded_weights(model, name, tmp_path):
    reference = written(tmp_path, model, name, shards=3)
    ours, report = opened(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert isinstance(ours, type(reference))
    if name in OWN:
        assert_matches(ours, reference)
    else:  # those readers round to bfloat16
        assert error_of(ours(IDS).logits, reference(IDS).logits) < 0.02
    formats = gt.coverage(ours).reached
    assert sum(formats.values()) - formats.get("dense", 0) > 0.8 * reference.num_parameters()

    ours.save_pretrained(tmp_path / "again")
    assert torch.equal(from_pretrained(tmp_path / "again")(IDS).logits, ours(IDS).logits)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "name"), FIRST + SECOND + [("llama", name) for name in ON_THE_GPU])
def test_on_the_gpu(model, name, tmp_path):
    reference = written(tmp_path, model, name)
    ours = opened(tmp_path, dtype=torch.bfloat16, device_map="cuda", activations="auto")
    expected = reference(IDS).logits
    rounding = error_of(reference.to("cuda", torch.bfloat16)(IDS.cuda()).logits, expected)
    assert error_of(ours(IDS.cuda()).logits, expected) < (0.2 if "fp8" in name else 2 * rounding + 0.01)
    assert ours.generate(IDS[:1].cuda(), min_new_tokens=2, max_new_tokens=2).shape == (1, 8)


@pytest.mark.parametrize(("model", "name"), [("llama", "awq"), ("gpt_oss", "mxfp4_blocks")])
def test_generate_and_progress(model, name, tmp_path, capsys):
    reference = written(tmp_path, model, name)
    capsys.readouterr()
    ours = opened(tmp_path)
    assert "Loading weights: 100%" in capsys.readouterr().err
    assert torch.equal(*(x.generate(IDS[:1], max_new_tokens=3, do_sample=False) for x in (ours, reference)))


def test_no_dense_weight_is_made_and_one_copy_remains(tmp_path, monkeypatch):
    written(tmp_path, "mixtral", "awq")
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            x = func(*args, **kwargs or {})
            if isinstance(x, torch.Tensor) and x.is_floating_point() and not x.is_meta:
                sizes.append(x.numel())
            return x

    with Watch():
        ours = opened(tmp_path)
    assert 0 < max(sizes) < 64 * 64
    held = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in ours.buffers()}
    assert sum(held.values()) < 1.05 * (tmp_path / "quantized" / "model.safetensors").stat().st_size


def test_ignored_layers_ties_and_quantized_embeddings(tmp_path):
    reference = written(tmp_path, name="fp8_tensor", chosen="embed_tokens|mlp")
    ours = opened(tmp_path)
    assert type(ours.model.layers[0].self_attn.q_proj) is gt.Linear
    assert type(ours.model.layers[0].mlp.up_proj) is gt.QuantizedLinear
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert_matches(ours, reference)


def test_a_quantized_router_and_head_beside_dense_experts(tmp_path):
    reference = written(tmp_path, "mixtral", "int8", chosen=r"gate\.weight|lm_head")
    assert_matches(ours := opened(tmp_path), reference)
    assert type(ours.lm_head) is gt.QuantizedLinear
    ours.save_pretrained(tmp_path / "again")
    assert_matches(from_pretrained(tmp_path / "again"), reference)


def test_every_float_takes_the_dtype_and_the_scales_keep_theirs(tmp_path):
    reference = written(tmp_path, "mixtral", "nf4")
    ours = opened(tmp_path, dtype=torch.bfloat16, use_cache=False)
    assert {x.dtype for x in ours.state_dict().values()} == {torch.bfloat16, torch.uint8}
    assert not ours.config.use_cache
    ours, theirs = (x.float().model.layers[0].mlp.experts for x in (ours, reference))
    assert torch.equal(ours.gate_up_proj, theirs.gate_up_proj)


@pytest.mark.parametrize(
    ("name", "expected"), [("fp8_blocks", "fp8"), ("fp8_rows", "fp8"), ("fp8_tensor", None)]
)
def test_activations_follow_the_checkpoint(name, expected, tmp_path):
    reference = written(tmp_path, name=name)
    ours = opened(tmp_path, activations="auto")
    assert ours.model.layers[0].mlp.up_proj.operand().activations == expected
    assert error_of(ours(IDS).logits, reference(IDS).logits) < 0.2


@pytest.mark.exhaustive
def test_our_own_checkpoint_keeps_its_activations(tmp_path):
    written(tmp_path, name="fp8_rows")
    (ours := opened(tmp_path, activations="fp8")).save_pretrained(tmp_path / "ours")
    again = from_pretrained(tmp_path / "ours", dtype=torch.float32, activations="fp8")
    assert torch.equal(again(IDS).logits, ours(IDS).logits)
    with pytest.raises(ValueError, match="can't be opened with activations=None"):
        from_pretrained(tmp_path / "ours", activations=None)


def edited(folder, tensors=(), **settings):
    """Add tensors to the quantized checkpoint, and settings to its quantization_config."""
    saved, config = read(folder / "quantized")
    config["quantization_config"] |= settings
    save(saved | dict(tensors), config, folder / "edited")
    return folder / "edited"


FP8 = {"type": "float", "num_bits": 8}
STATIC = {"targets": ["Linear"], "weights": FP8, "input_activations": FP8 | {"dynamic": False}}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        {"config_groups": {"group_0": STATIC}, "transform_config": {"config_groups": {}}},
        {"config_groups": {"FP8": ["Linear"]}},
        {"quant_method": "fp8", "activation_scheme": "static"},
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ],
)
def test_static_scales_give_way_to_a_scale_for_each_token(settings, tmp_path):
    reference = written(tmp_path, name="fp8_tensor")
    names = "q_proj.input_scale", "q_proj.activation_scale", "k_proj.output_scale", "q_scale", "k_scale"
    clipping = {f"model.layers.0.self_attn.{x}": torch.full((), 1e-6) for x in names}
    folder = edited(tmp_path, clipping, **settings)
    assert_matches(from_pretrained(folder, dtype=torch.float32, activations=None), reference)
    logits = from_pretrained(folder, dtype=torch.float32)(IDS).logits
    assert torch.equal(logits, opened(tmp_path, activations="fp8")(IDS).logits)
    assert 1e-3 < error_of(logits, reference(IDS).logits) < 0.2


def test_awqs_scaled_activation_is_refused(tmp_path):
    written(tmp_path, "falcon")
    with pytest.raises(ValueError, match=r"mlp\.act\.scales"):
        from_pretrained(edited(tmp_path, {"transformer.h.0.mlp.act.scales": torch.full((256,), 2.0)}))


@pytest.mark.exhaustive
def test_zero_biases_of_experts_and_a_layer_that_the_model_lacks_are_harmless(tmp_path):
    reference = written(tmp_path, "mixtral", "gptq")
    more = {f"{UP}.bias": torch.zeros(192), "model.layers.1.self_attn.q_proj.scales": torch.ones(1, 64)}
    assert_matches(from_pretrained(edited(tmp_path, more), dtype=torch.float32), reference)


@pytest.mark.exhaustive
def test_the_config_tells_a_short_last_group(tmp_path):
    written(tmp_path, name="int8", chosen="down_proj")
    weights = {"type": "int", "num_bits": 8, "strategy": "group", "group_size": 128}
    key, groups = (
        "model.layers.0.mlp.down_proj.weight_scale",
        {"0": {"targets": ["Linear"], "weights": weights}},
    )
    ours = from_pretrained(edited(tmp_path, {key: torch.ones(64, 2)}, config_groups=groups))
    assert ours.model.layers[0].mlp.down_proj.operand().block == (1, 128)  # and not half of 192


def test_a_dense_checkpoint_and_another_head(tmp_path):
    reference = written(tmp_path, "mixtral")
    dense = from_pretrained(tmp_path / "decoded")
    assert gt.coverage(dense).share > 0.95
    assert_matches(dense, reference)
    bare = opened(tmp_path, model_class=transformers.AutoModel)
    assert_close(bare(IDS)[0], reference.model(IDS)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:gemmsmith didn't convert")
@pytest.mark.parametrize("model", ["mixtral", "gpt2"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_dict_of_0_3_0_has_dense_experts_and_conv1d(model, device):
    saved, ours = (tiny(model, tie_word_embeddings=False) for _ in range(2))
    gt.convert(saved, bits=8, only=lambda name, layer: isinstance(layer, torch.nn.Linear))
    gt.convert(ours.to(device), bits=8)
    with pytest.warns(UserWarning, match="dense again"):
        ours.load_state_dict(saved.state_dict(), assign=device == "meta")
    assert_close(dict(ours.state_dict()), dict(saved.state_dict()), rtol=0, atol=0)
    if device == "cpu":
        assert_matches(ours, saved)


def test_a_missing_layer_is_refused_with_any_class(tmp_path):
    written(tmp_path)
    tensors, config = read(tmp_path / "quantized")
    without(tensors, QUERY)
    save(tensors, config, tmp_path / "quantized")
    with pytest.raises(ValueError, match=f"lacks {QUERY}"):
        opened(tmp_path, model_class=transformers.AutoModelForCausalLM)


def test_our_layers_that_the_config_lacks_are_refused(tmp_path):
    model = gt.convert(tiny("llama", tie_word_embeddings=False), format="int8")
    save(model.state_dict(), model.config.to_diff_dict(), tmp_path)
    with pytest.raises(ValueError, match="use `load_state_dict`"):
        from_pretrained(tmp_path)


def test_older_files_open(tmp_path):
    reference = written(tmp_path, name="nvfp4_modelopt")
    tensors, config = read(folder := tmp_path / "quantized")
    quantization = config.pop("quantization_config")
    del quantization["quant_method"]
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    (folder / "config.json").write_text(json.dumps(config))
    biases = {
        "model.layers.0.mlp.up_proj.bias": torch.zeros(192),
        "model.layers.0.mlp.down_proj.bias": torch.ones(64),
    }
    torch.save(tensors | biases, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    reference.model.layers[0].mlp.down_proj.bias = torch.nn.Parameter(torch.ones(64))
    ours, report = opened(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_matches(ours, reference)
    ours.save_pretrained(tmp_path / "again")
    assert_matches(from_pretrained(tmp_path / "again"), reference)


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize(("model", "name"), [("llama", "gptq_desc_act"), ("gpt_oss", "mxfp4_blocks")])
def test_a_device_map_with_the_disk(model, name, offload_buffers, tmp_path):
    pytest.importorskip("accelerate")
    reference = written(tmp_path, model, name)
    devices = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    ours = opened(
        tmp_path,
        device_map=devices | {"model.layers": "disk"},
        offload_folder=tmp_path / "offloaded",
        offload_buffers=offload_buffers,
    )
    for _ in range(2):
        assert_matches(ours, reference)


UP = "model.layers.0.block_sparse_moe.experts.1.w3"
QUERY = "model.layers.0.self_attn.q_proj"


def without(tensors, prefix):
    for key in [x for x in tensors if x.startswith(prefix)]:
        del tensors[key]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda t, c: c["quantization_config"].update(quant_method="hqq"), "method is 'hqq'"),
        (lambda t, c: c["quantization_config"].update(version="gemv"), "version='gemv'"),
        (lambda t, c: c["quantization_config"].update(group_size=32), "doesn't fit group_size=32"),
        (lambda t, c: c.update(quantization_config=OWN["gptq"].config | {"bits": 3}), "bits=3"),
        (
            lambda t, c: c.update(quantization_config=OWN["int4"].config | {"format": "marlin-24"}),
            "marlin-24",
        ),
        (
            lambda t, c: c.update(quantization_config={"load_in_4bit": False, "load_in_8bit": True}),
            "load_in_8bit",
        ),
        (lambda t, c: c.pop("quantization_config"), "no quantization_config"),
        (lambda t, c: c.update(intermediate_size=128), r"has the shape \(3, \d+, \d+\), and the model's"),
        (lambda t, c: t.pop(f"{QUERY}.qzeros"), "q_proj.* qzeros is missing"),
        (lambda t, c: t.update({f"{QUERY}.pre_quant_scale": torch.ones(64)}), "pre_quant_scale is unknown"),
        (lambda t, c: c["quantization_config"].update(rotation="hadamard"), "rotation='hadamard'"),
        (lambda t, c: t.update({f"{QUERY}.lora_A.weight": torch.ones(2, 64)}), "q_proj.lora_A.weight"),
        (lambda t, c: t.update({f"{UP}.bias": torch.ones(192)}), "w3.bias isn't zero"),
        (lambda t, c: without(t, QUERY), f"lacks {QUERY}.weight"),
        (lambda t, c: without(t, UP), "2 experts are quantized, and the model has 3"),
        (lambda t, c: t.pop(f"{UP}.scales"), "don't all have the same tensors"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_is_refused_by_name(spoil, reason, tmp_path):
    written(tmp_path, "mixtral")
    tensors, config = read(tmp_path / "quantized")
    spoil(tensors, config)
    save(tensors, config, tmp_path / "spoiled")
    with pytest.raises(ValueError, match=reason):
        from_pretrained(tmp_path / "spoiled")
