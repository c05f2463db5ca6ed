"""Tiny transformers models of many architectures, each with inputs that give a loss."""

import torch
import transformers

_SIZES = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = _SIZES | {"intermediate_size": 64, "num_key_value_heads": 1, "pad_token_id": 0}
_DECODER |= {"bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = _DECODER | {"num_local_experts": 3, "num_experts_per_tok": 2}
_CAUSAL = "AutoModelForCausalLM"
_T5 = {"vocab_size": 48, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
_T5 |= {"decoder_start_token_id": 0, "dropout_rate": 0.0}

# Each has its model type, its auto class and its config.
ARCHITECTURES = {
    "llama": ("llama", _CAUSAL, _DECODER | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", _CAUSAL, _DECODER),
    "gemma2": ("gemma2", _CAUSAL, _DECODER | {"head_dim": 16, "final_logit_softcapping": 3.0}),
    "phi3": ("phi3", _CAUSAL, _DECODER),
    "gpt2": ("gpt2", _CAUSAL, _SIZES | {"n_positions": 16, "bos_token_id": 1, "eos_token_id": 1}),
    "gpt_neox": ("gpt_neox", _CAUSAL, _SIZES | {"intermediate_size": 64}),
    "qwen3_moe": ("qwen3_moe", _CAUSAL, _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32}),
    "t5": ("t5", "AutoModelForSeq2SeqLM", _T5),
    "flan_t5": ("t5", "AutoModelForSeq2SeqLM", _T5 | {"feed_forward_proj": "gated-gelu"}),
    "bert": ("bert", "AutoModelForMaskedLM", _SIZES | {"intermediate_size": 64}),
    "vit": (
        "vit",
        "AutoModelForImageClassification",
        _SIZES | {"intermediate_size": 64, "image_size": 8, "patch_size": 4, "num_labels": 5},
    ),
}


def build(name, device="cpu", dtype=torch.float32, **changes):
    """Return a model in evaluation mode, and its keywords. Biases and norms' weights are random too."""
    kind, auto, settings = ARCHITECTURES[name]
    generator = torch.Generator().manual_seed(0)
    model = getattr(transformers, auto).from_config(
        transformers.AutoConfig.for_model(kind, **settings | changes)
    )
    with torch.no_grad():
        for x in model.parameters():
            noise = 0.15 * torch.randn(x.shape, generator=generator)
            x.copy_(noise if x.ndim > 1 else x + noise)
    if name == "vit":
        pixels = torch.randn(2, 3, 8, 8, generator=generator).to(dtype)
        inputs = {"pixel_values": pixels, "labels": torch.tensor([1, 4])}
    else:
        ids = torch.randint(3, 48, (2, 6), generator=generator)
        inputs = {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}
    return model.to(device, dtype).eval(), {key: x.to(device) for key, x in inputs.items()}
