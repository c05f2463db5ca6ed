"""Layers that hold a QuantizedWeight: writes, states, adapters and training."""

import copy
import io
import pickle
from pathlib import Path

import pytest
from support.processes import run_python
from support.quantized import KINDS, quantized
from support.targets import Torch, on

import gemmsmith as gs

torch = pytest.importorskip("torch")

from safetensors.torch import load, save  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402

N, K = 40, 144  # ragged against groups and blocks
every_kind = pytest.mark.parametrize("kind", KINDS)
FORMATS = "int4", "int8", "fp8", "mxfp4", "nvfp4", "nf4"


def layer_of(kind, shape=(N, K), seed=0):
    weight, values = quantized(Torch("cpu"), kind, shape, exact=False, seed=seed)
    if "nested" in kind:  # the levels that bitsandbytes has run from -1 to 1
        arguments = weight.unpacked()
        _, outer, offset = arguments["nested"]
        weight = gs.QuantizedWeight(
            **arguments | {"nested": (torch.linspace(-1, 1, 256), outer / 10, offset)}
        )
        values = weight.dequantize(torch.float32)
    return gt.QuantizedLinear(weight).float(), torch.as_tensor(values)


def trained_layer(kind, shape=(N, K)):
    """A layer of this kind that holds normal values."""
    layer, _ = layer_of(kind, shape)
    layer.weight.data = torch.randn(shape) / 10
    return layer


@torch.no_grad()
def multiplied(layer):
    return layer(torch.eye(layer.in_features)).T


@every_kind
def test_a_change_of_dtype_leaves_the_values_exact(kind):
    layer, values = layer_of(kind)
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    assert torch.equal(layer.weight, values.bfloat16())
    assert torch.equal(multiplied(layer.half().float()), values)


@on("torch_simulator", "torch_gpu")
@pytest.mark.parametrize("kind", ["int4_ordered", "nvfp4"])
@torch.no_grad()
def test_a_layer_moves_runs_on_the_kernels_and_takes_a_write(target, kind, kernel_calls):
    weight, values = quantized(Torch("cpu"), kind, (N, K))
    layer = gt.QuantizedLinear(weight).to(target.device, torch.float16)
    x, values = torch.randint(-1, 2, (3, K)).half(), torch.as_tensor(values)
    layer.weight[5] = values[5] = 0
    assert torch.equal(layer(x.to(target.device)).cpu(), (x.float() @ values.T).half())
    assert kernel_calls


@every_kind
@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_new_values_of_any_size_keep_the_format(kind, size):
    layer, new = trained_layer(kind), size * torch.randn(N, K)
    metadata, addresses = layer.operand().metadata, [x.data_ptr() for x in layer.buffers()]
    layer.weight.copy_(new)
    assert torch.dist(multiplied(layer), new) < (0.14 if "4" in kind else 0.035) * new.norm()
    assert layer.operand().metadata == metadata
    assert [x.data_ptr() for x in layer.buffers()] == addresses  # which a CUDA graph may hold


@every_kind
def test_a_write_changes_only_what_it_reaches(kind):
    layer = trained_layer(kind).bfloat16()
    expected = layer.operand().dequantize(torch.float32)
    layer.weight[3] = expected[3] = 0
    assert torch.equal(multiplied(layer.float()), expected)
    with pytest.raises(ValueError, match="non-finite"):
        layer.weight[0, 0] = torch.nan
    assert torch.equal(multiplied(layer), expected)


@pytest.mark.exhaustive
@every_kind
def test_an_update_far_below_a_step_is_kept_on_average_and_can_be_taken_back(kind):
    layer = trained_layer(kind, (256, 256))
    before, update = (
        layer.weight.clone(),
        (2e-3 if "4" in kind else 2e-4) * torch.randn(256, 1) * torch.randn(256),
    )
    layer.weight.data += update
    assert 0.8 < ((layer.weight - before) * update).sum() / update.square().sum() < 1.15
    layer.weight.data -= update
    assert abs(((layer.weight - before) * update).sum() / update.square().sum()) < 0.2


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("format", FORMATS)
@torch.no_grad()
def test_an_adapter_merges(format, safe_merge):
    peft = pytest.importorskip("peft")
    model, x = gt.convert(nn.Sequential(nn.Linear(64, 48)), format=format), torch.randn(16, 64)
    base = model(x)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False))
    expected = tuned(x)
    merged = tuned.merge_and_unload(safe_merge=safe_merge)
    assert merged[0].operand().format == format
    assert torch.dist(merged(x), expected) < (0.25 if "4" in format else 0.06) * torch.dist(expected, base)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_loads_over_any_other_format_and_ties_remain(assign):
    model = nn.ModuleList([layer_of("int4")[0], layer_of("int4")[0]])
    model[1].weight = model[0].weight
    coded = gt.convert(nn.Linear(K, N, bias=False), 4)
    for source in (coded, *(layer_of(kind, seed=1)[0] for kind in KINDS), coded):
        model[0].load_state_dict(load(save(source.state_dict())), assign=assign)
        assert torch.equal(multiplied(model[1]), multiplied(source))
        assert_close(model[0].state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("over_codebook", [False, True])
@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("codes", lambda x: x[1:], "codes must be"),
        ("scales", lambda x: x[1:], "scales must be"),
        ("scales", lambda x: x.index_fill(0, torch.arange(4), 255), "finite"),
        ("scales", lambda x: torch.cat([x[:-4], x[-8:-4]]), "each column once"),
        ("form", lambda x: x[1:], "doesn't describe"),
        ("form", lambda x: layer_of("int4_ordered", (8, K))[0].matrix.form, "the layer's is"),
    ],
)
def test_a_damaged_state_is_refused_and_the_weight_stays(name, spoil, reason, over_codebook):
    layer = gt.convert(nn.Linear(K, N, bias=False), 4) if over_codebook else layer_of("nf4")[0]
    before, state = multiplied(layer), layer_of("int4_ordered")[0].state_dict()
    state[f"matrix.{name}"] = spoil(state[f"matrix.{name}"])
    with pytest.raises(RuntimeError, match=f'"matrix": .*{reason}'):
        layer.load_state_dict(state)
    assert torch.equal(multiplied(layer), before)


def test_copies_are_equal_and_apart():
    layer, values = layer_of("nf4_nested")
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(multiplied(other), values)
        other.weight.zero_()
    assert torch.equal(multiplied(layer), values)


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4"])
@torch.no_grad()
def test_a_checkpoint_is_dispatched_into_an_empty_model(format, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(nn.Linear(K, 160), nn.Linear(160, 32)), torch.randn(2, K)
    empty = gt.convert(copy.deepcopy(model).to("meta"), format=format)
    torch.save(gt.convert(model, format=format).state_dict(), path := tmp_path / "model.bin")
    settings = {"offload_folder": tmp_path / "offloaded", "offload_buffers": True}
    accelerate.load_checkpoint_and_dispatch(empty, str(path), {"0": "cpu", "1": "disk"}, **settings)
    assert torch.equal(empty(x), model(x))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_a_layer_compiles_and_exports():
    (layer, values), x, file = layer_of("nvfp4"), torch.randn(5, K, requires_grad=True), io.BytesIO()
    torch.compiler.reset()
    run = torch.compile(lambda x: layer(x) * layer.weight.sum(1), fullgraph=True, backend="aot_eager")
    ys = run(x), x @ values.T * values.sum(1)
    assert_close(*ys, rtol=1e-4, atol=0.1)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in ys), rtol=1e-4, atol=0.1)
    torch.export.save(torch.export.export(layer, (x.detach(),)), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(x.detach()), layer(x))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"format": "int3"}, "format must be one of"),
        ({"format": "int4", "block": 16}, "not both"),
        ({"format": "int4", "activations": "fp8"}, "activations"),
        ({"bits": 8, "activations": "fp8"}, "activations"),
    ],
)
def test_wrong_settings_are_refused_before_anything_changes(settings, reason):
    layer = nn.Linear(32, 32)
    with pytest.raises((TypeError, ValueError), match=reason):
        gt.convert(layer, **settings)
    assert type(layer) is nn.Linear


@pytest.mark.exhaustive
def test_qlora_trains_under_fsdp2_as_it_does_alone(tmp_path):
    pytest.importorskip("peft")
    pytest.importorskip("torch", minversion="2.13")  # before it, FSDP2 can't shard integers
    script = f"""
        import sys; sys.path.append({str(Path(__file__).parents[1])!r})
        from support import qlora; qlora.main({str(tmp_path / "store")!r})
    """
    assert run_python(script, GLOO_SOCKET_IFNAME="lo").count("trained") == 3
