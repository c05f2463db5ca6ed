"""gs.import_weight."""

import json

import numpy as np
import pytest
from support.targets import on

import gemmsmith as gs

torch = pytest.importorskip("torch")

from support.targets import Torch  # noqa: E402
from support.writers import OWN, PUBLISHED, integers, words  # noqa: E402

N, K = 136, 192  # ragged against blocks of 128, and more than one nested block of NF4's


def written(name, shape=(N, K)):
    w = torch.randn(shape)
    w[1] = w[1].abs()  # so that some zero points are 0
    return OWN[name].write(w)


def imported(name, tensors, **keywords):
    return gs.import_weight(OWN[name].format, **tensors, **OWN[name].keywords | keywords)


def host(x):
    return Torch("cpu").read(x.contiguous().view(-1)).reshape(x.shape)


@on("numpy", "torch_cpu", "torch_gpu", "cupy_gpu")
@pytest.mark.parametrize("name", OWN)
def test_the_values_are_the_checkpoints(target, name):
    tensors, values = written(name)
    w = imported(name, {key: target.input(host(x)) for key, x in tensors.items()})
    assert isinstance(w.arrays["codes"], target.kind)
    assert np.array_equal(w.to(np.empty(0)).dequantize("float32"), values.numpy())
    assert w.nbytes <= 1.05 * sum(x.nbytes for x in tensors.values())


@pytest.mark.parametrize("name", OWN)
def test_one_more_axis_is_a_stack_of_experts(name):
    each, values = zip(*(written(name, (16, 128)) for _ in range(3)), strict=True)
    tensors = {key: [x[key] for x in each] for key in each[0]}
    w = imported(name, {key: x if "quant_state" in key else torch.stack(x) for key, x in tensors.items()})
    assert torch.equal(w.dequantize(torch.float32), torch.stack(values))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PUBLISHED)
def test_dequantize_equals_the_formats_own_reader(name):
    writer = PUBLISHED[name]()
    tensors, values = writer.write(torch.randn(N, K).bfloat16())
    ours = gs.import_weight(writer.format, **tensors).dequantize()
    assert ours.dtype == values.dtype
    assert torch.equal(ours, values)


@pytest.mark.exhaustive
@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_blocks_may_run_across_rows(nested):
    tensors, values = PUBLISHED["bitsandbytes"].func(nested, blocksize=128).write(torch.randn(9, K))
    assert torch.equal(gs.import_weight("nf4", **tensors).dequantize(), values)


def test_gpt_oss_equals_the_reader_in_transformers():
    reader = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = torch.randint(256, (2, 6, 3, 16)).byte(), torch.randint(110, 140, (2, 6, 3)).byte()
    w = gs.import_weight("mxfp4", down_proj_blocks=blocks, down_proj_scales=scales)
    assert torch.equal(w.dequantize(), reader.convert_moe_packed_tensors(blocks, scales).mT)


def test_words_that_were_worked_out_by_hand():
    ones = torch.ones(1, 8).half()
    qweight, qzeros = torch.full((16, 1), 0x75316420).int(), torch.tensor([[0x00010000]]).int()
    awq = gs.import_weight("awq", qweight=qweight, qzeros=qzeros, scales=ones).dequantize()
    assert awq[:, 0].tolist() == [0, 0, 2, 3, 4, 5, 6, 7]
    qweight, qzeros = torch.full((2, 8), 0x76543210).int(), torch.tensor([[0x777777F7]]).int()
    gptq = gs.import_weight("gptq", qweight=qweight, qzeros=qzeros, scales=ones).dequantize()
    assert gptq[:2, :8].tolist() == [list(range(-8, 0)), list(range(8))]


def test_a_short_last_group_and_an_order_in_compressed_tensors():
    codes, scales, _, _ = integers(torch.randn(8, 256), 4, 128, torch.float16, symmetric=True)
    codes, groups = codes[:, :K], (torch.randperm(K) // 128).int()
    tensors = {"weight_packed": words(codes, 4), "weight_scale": scales}
    w = gs.import_weight("compressed-tensors", **tensors, weight_g_idx=groups)
    assert torch.equal(w.dequantize(torch.float32), (codes - 8) * scales[:, groups])
    w = gs.import_weight("compressed-tensors", **tensors, group_size=128)
    assert torch.equal(w.dequantize(torch.float32), (codes - 8) * scales[:, torch.arange(K) // 128])


@pytest.mark.parametrize("spelling", ["text", "dictionary", "keywords"])
def test_each_spelling_of_the_quant_state(spelling):
    tensors, values = written("nf4_nested")
    text = bytes(tensors.pop("weight.quant_state.bitsandbytes__nf4").tolist()).decode()
    state = json.loads(text)
    keywords = {"text": {"quant_state": text}, "dictionary": {"quant_state": state}, "keywords": state}
    w = gs.import_weight(
        "nf4", **{x.removeprefix("weight."): y for x, y in tensors.items()}, **keywords[spelling]
    )
    assert torch.equal(w.dequantize(), values.bfloat16())


def test_the_weight_shares_no_memory_with_the_checkpoint():
    tensors, values = written("fp8_blocks")
    w = imported("fp8_blocks", tensors, activations="fp8", dtype="float32")
    for x in tensors.values():
        x.zero_()
    assert (w.activations, w.block) == ("fp8", (128, 128))
    assert torch.equal(w.dequantize(), values)


@pytest.mark.parametrize(
    ("name", "key", "spoil", "reason"),
    [
        ("awq", "qzeros", lambda x: None, "qzeros is missing"),
        ("awq", "bias", lambda x: torch.ones(N), "bias is unknown"),
        ("awq", "qweight", lambda x: x.long(), "qweight must be int32"),
        ("awq", "qweight", lambda x: x.tolist(), "qweight must be an array"),
        ("awq", "qweight", lambda x: x.view(-1), "qweight must have 2 axes"),
        ("awq", "scales", lambda x: x[:, 1:], r"scales must have the shape \(3, 136\)"),
        ("awq", "scales", lambda x: x.numpy(), "qweight and scales must be of one library"),
        ("awq", "scales", lambda x: x / 0, "scales must hold finite"),
        ("awq", "group_size", lambda x: 128, "doesn't fit group_size=128"),
        ("gptq", "qzeros", lambda x: x[:, :13], "qzeros, its codes have 3 bits"),
        ("int4_zero_points", "weight_zero_point", lambda x: 3, "weight_zero_point must be an array"),
        ("nf4", "weight.quant_map", lambda x: x.long(), "quant_map must be float16"),
        ("nf4_nested", "weight.nested_absmax", lambda x: x.long(), "nested_absmax must be float16"),
        ("gptq", "g_idx", lambda x: x + 1, "g_idx runs from 1 to 3"),
        ("gptq", "g_idx", lambda x: x.clamp(max=1), "g_idx must give 64 columns"),
        ("gptq", "g_idx", lambda x: x[1:], "g_idx must have the shape"),
        ("gptq", "version", lambda x: 3, "version must be 1 or 2"),
        ("int4", "weight_shape", lambda x: x + 1, "doesn't fit weight_shape"),
        ("int4", "weight_shape", lambda x: x * torch.tensor([1, 2]), "2 bits"),
        ("int4", "weight_scale", lambda x: x.T, "weight_scale must have the shape"),
        ("int4_zero_points", "weight_zero_point", lambda x: x.T, "weight_zero_point must have the shape"),
        ("fp8_blocks", "weight", lambda x: x.to(torch.float8_e5m2), "weight must be float8_e4m3fn"),
        ("fp8_blocks", "weight", lambda x: x.view(torch.uint8).fill_(127).view(x.dtype), "NaN"),
        ("fp8_blocks", "weight_scale_inv", lambda x: x[:1], r"weight_scale_inv must have the shape \(2, 2\)"),
        ("mxfp4", "weight_scale", lambda x: x.fill_(255), "exponent 255"),
        ("mxfp4_blocks", "blocks", lambda x: x[..., :8], "16 bytes"),
        ("nvfp4", "weight_global_scale", lambda x: x * 0, "can't be zero"),
        ("nvfp4_modelopt", "weight_scale", lambda x: x.float(), "weight_scale must be float8_e4m3fn"),
        ("nvfp4_modelopt", "weight_scale_2", lambda x: torch.ones(2), "one value for each matrix"),
        ("nf4", "weight", lambda x: x[1:], "weight must have 13,056 elements"),
        ("nf4", "weight.absmax", lambda x: x[1:], "absmax must have 408 elements"),
        ("nf4", "weight.quant_map", lambda x: x[1:], "table of 16"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda x: x[1:], "quant_state must be"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda x: None, "must give the weight's shape"),
        ("nf4_nested", "weight.nested_quant_map", lambda x: None, "needs nested_quant_map"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(name, key, spoil, reason):
    tensors = written(name)[0] | OWN[name].keywords
    with pytest.raises((TypeError, ValueError), match=reason):
        gs.import_weight(OWN[name].format, **tensors | {key: spoil(tensors.get(key))})


def test_an_unknown_format_is_refused_by_name():
    with pytest.raises(ValueError, match=r"reads 'awq', .* not the format 'gguf'"):
        gs.import_weight("gguf", weight=torch.ones(2, 2))
