"""Tiny transformers models, and their checkpoints in other projects' formats."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

IDS = torch.tensor([[1, 5, 9, 2, 7, 3], [4, 4, 8, 6, 0, 11]])
PROJECTIONS = r"(proj|w\d|c_attn|c_fc|query_key_value|dense\w*)(\.weight)?$"

_SIZES = {"vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_MLP = {"intermediate_size": 192, "num_key_value_heads": 2}
_ROUTING = {"num_local_experts": 3, "num_experts_per_tok": 2}
MODELS = {
    "llama": _MLP | {"tie_word_embeddings": True, "attention_bias": True},
    "mixtral": _MLP | _ROUTING,
    "qwen3_moe": _MLP | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "gpt_oss": _MLP | _ROUTING | {"head_dim": 32},
    "gpt2": {"n_positions": 16, "bos_token_id": 1, "eos_token_id": 1},
    "falcon": {"bias": True},
}


def tiny(name, **settings):
    config = transformers.AutoConfig.for_model(name, **_SIZES | MODELS[name] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, x in model.named_parameters():
        if x.ndim > 1 or key.endswith("bias"):
            torch.nn.init.normal_(x, std=0.15)
    return model


def write_checkpoint(tensors, config, folder, writer, chosen=PROJECTIONS, shards=1):
    """Quantize the chosen tensors of a dense checkpoint. Return the dense tensors that it stands for."""
    saved, reference = {}, dict(tensors)
    for key, x in tensors.items():
        if x.ndim < 2 or not re.search(chosen, key):
            saved[key] = x
        elif x.ndim == 3:  # gpt-oss's experts, which are [g, k, n]
            each, values = zip(*map(writer.write, x.mT), strict=True)
            saved |= {f"{key}_{name}": torch.stack([y[name] for y in each]) for name in each[0]}
            reference[key] = torch.stack(values).mT
        else:
            is_conv1d = config["model_type"] == "gpt2"
            written, values = writer.write(x.T if is_conv1d else x)
            saved |= {key.removesuffix("weight") + name: y for name, y in written.items()}
            reference[key] = values.T if is_conv1d else values
    save(saved, config | {"quantization_config": writer.config}, folder, shards)
    return reference


def save(tensors, config, folder, shards=1):
    """With several shards, a layer's tensors lie in different ones."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    files = {key: names[i % shards] if shards > 1 else "model.safetensors" for i, key in enumerate(tensors)}
    for name in set(files.values()):
        own = {
            key: x.clone(memory_format=torch.contiguous_format)
            for key, x in tensors.items()
            if files[key] == name
        }
        save_file(own, folder / name, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )


def read(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def quantized_pair(model, folder, writer, **settings):
    """Write a checkpoint to `folder / "quantized"`, and return transformers' model of its decoded weights."""
    model.save_pretrained(folder / "dense")
    tensors, config = read(folder / "dense")
    save(
        write_checkpoint(tensors, config, folder / "quantized", writer, **settings),
        config,
        folder / "decoded",
    )
    return type(model).from_pretrained(
        folder / "decoded", dtype=torch.float32, experts_implementation="eager"
    )
