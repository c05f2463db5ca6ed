"""What each section runs. The models have random bf16 weights, and nothing is built until it is needed."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from unittest import mock

import torch

import gemmsmith as gs
from gemmsmith.timing.timer import ROUNDS, Call, Clock
from gemmsmith.timing.torch_clocks import GRAPH, HOST, WALL

STOCK, DENSE, QUANTIZED, LIGER = "stock", "bf16", "4-bit", "Liger"
ENABLED = "enable"  # the stock call, which the runner makes under `enable`

# These bound the difference from stock PyTorch's result, relative to its norm. An all-zero result gives 1.
MOST_ERROR = 0.05
MOST_ERROR_WITH_EXPERTS = 0.25  # one rounding can send a token to another expert
MOST_QUANTIZED_ERROR = 0.8  # each layer of random weights adds about 0.1

# A host's speed can change by half within a second. Where it limits a workload, the sides take many short
# turns, so that each meets the same mix of speeds.
SHORT_TURNS = 41


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The workloads' sizes and device. Each model is described by its transformers config."""

    device: str
    compilers: tuple[str, str]  # the back ends of torch.compile for stock PyTorch and for us
    llama: Mapping[str, Any]
    small_llama: Mapping[str, Any]  # for training
    experts: Mapping[str, Any]
    encoder: Mapping[str, Any]
    layer_width: int  # for the section `host`
    context: int  # the tokens in the KV cache when decoding, and in each of the encoder's sequences
    long_prompt: int
    prompts: int
    decoding_batch: int
    training_batch: int
    encoder_batch: int
    most_repeats: int | None = None  # caps every workload's repeats and rounds

    def compiled(self, model: Any, variant: str, **settings: Any) -> Any:
        from gemmsmith.torch.compiler import backend

        # Our back end's name is registered only where gemmsmith is installed.
        name = self.compilers[variant != STOCK]
        return torch.compile(model, backend=backend if name == "gemmsmith" else name, **settings)


_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}

# The widths of Llama 3 8B, Llama 3.2 1B, Qwen3-30B-A3B and BERT base. All but BERT have fewer layers.
FULL_SIZE = Setup(
    device="cuda",
    compilers=("inductor", "gemmsmith"),
    llama=_LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 4},
    small_llama=_LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "tie_word_embeddings": True},
    experts={
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "num_hidden_layers": 2,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    encoder={"model_type": "bert"},
    layer_width=512,
    context=128,
    long_prompt=2048,
    prompts=50,
    decoding_batch=32,
    training_batch=4,
    encoder_batch=64,
)


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[str], Call]  # takes a variant or STOCK. The call returns a tensor, or a tuple of them.
    clock: Clock
    repeats: int  # calls in a turn
    variants: Sequence[str] = (DENSE,)
    rounds: int = ROUNDS
    context: Callable[[], AbstractContextManager[Any]] = torch.no_grad
    most_error: float = MOST_ERROR
    measures_memory: bool = False


def build(config: Mapping[str, Any], device: str, head: str = "AutoModelForCausalLM") -> Any:
    import transformers

    # CuDNN plans for each new length, which would dominate both times.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    with torch.device(device):
        model = getattr(transformers, head).from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        )
    return model.eval()


def converted(model: Any, variant: str) -> Any:
    from gemmsmith.torch import convert

    return model if variant == STOCK else convert(model, bits=4 if variant == QUANTIZED else None)


def _variants_of(make: Callable[[], Any]) -> Callable[[str], Any]:
    """Build the model once, and convert a copy of it for each variant."""

    @cache
    def variant(name: str) -> Any:
        with torch.no_grad():
            return make() if name == STOCK else converted(copy.deepcopy(variant(STOCK)), name)

    return variant


def tokens(config: Mapping[str, Any], device: str, *shape: int) -> Any:
    """Return random tokens, which are the same for the same shape."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(min(500, config.get("vocab_size", 500)), shape, generator=generator).to(device)


def host(setup: Setup) -> Iterator[Workload]:
    """Yield workloads that measure the host's time.

    The layer is so small that the host never waits for the GPU.
    """
    width, relu, silu = setup.layer_width, torch.relu, torch.nn.functional.silu
    linear = torch.nn.functional.linear

    def new_layer() -> Any:
        torch.manual_seed(0)
        layer = torch.nn.Linear(width, width, bias=False, device=setup.device, dtype=torch.bfloat16)
        return torch.nn.Sequential(layer)

    def normal(rows: int, seed: int = 0) -> Any:
        values = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
        return values.to(setup.device, torch.bfloat16).requires_grad_()

    layers = _variants_of(new_layer)

    def forward(variant: str) -> Call:
        return partial(layers(variant)[0], normal(8))

    def backward(variant: str) -> Call:
        layer, x = layers(variant)[0], normal(8)

        def step() -> Any:
            y = x
            for _ in range(10):
                y = layer(y)
            return torch.autograd.grad(y, (x, layer.weight), x)

        return step

    def new_m(variant: str) -> Call:
        layer, rows = layers(variant)[0], normal(8 * width)
        inputs = iter([rows[:m] for m in random.Random(1).sample(range(9, len(rows)), 128)])
        return lambda: layer(next(inputs))

    def matmul(variant: str) -> Call:
        return partial(torch.matmul if variant == STOCK else gs.matmul, normal(8), normal(width, 1).T)

    def planned(variant: str) -> Call:
        x, w, out = normal(8).detach(), normal(width, 1).detach().T, normal(8).detach()
        return partial(torch.matmul if variant == STOCK else gs.plan(x, w, out=out), x, w, out=out)

    def bias_and_relu(variant: str) -> Call:
        x, w, bias = normal(8), normal(width, 1), normal(1, 2)[0]
        if variant == STOCK:
            return lambda: relu(linear(x, w, bias))
        return lambda: gs.linear(x, w, bias, epilogue=gs.relu)

    def swiglu(variant: str) -> Call:
        x, gate, up = normal(8), normal(width, 1), normal(width, 2)
        if variant == STOCK:
            return lambda: silu(linear(x, gate)) * linear(x, up)
        return lambda: gs.linear(x, (gate, up), epilogue=lambda g, u: gs.silu(g) * u)

    @contextmanager
    def autocast() -> Iterator[None]:
        with torch.no_grad(), torch.autocast(setup.device, torch.bfloat16):
            yield

    on_host = partial(Workload, clock=HOST, repeats=100, rounds=SHORT_TURNS)
    yield on_host("a layer", forward, variants=(DENSE, QUANTIZED))
    yield on_host("a layer under autocast", forward, context=autocast)
    yield on_host("a layer that records gradients", forward, context=torch.enable_grad)
    yield on_host(
        "10 layers, forward and backward", backward, clock=WALL, repeats=3, context=torch.enable_grad
    )
    yield on_host("gs.matmul", matmul)
    yield on_host("gs.plan with out", planned)
    yield on_host("bias and ReLU", bias_and_relu)
    yield on_host("SwiGLU", swiglu)
    yield Workload("a layer with a new M", new_m, HOST, repeats=1, rounds=101)


class _Decoder:
    """The calls of a language model. Every variant reads a KV cache that the stock model filled."""

    def __init__(self, setup: Setup, config: Mapping[str, Any], *, compiles: bool = False) -> None:
        self.setup, self.compiles = setup, compiles
        self.models = _variants_of(partial(build, config, setup.device))
        self.tokens = partial(tokens, config, setup.device)

    def prefill(self, variant: str) -> Call:
        model, prompt = self.models(variant), self.tokens(1, self.setup.long_prompt)
        return lambda: model(prompt, logits_to_keep=1).logits

    def with_growing_cache(self, batch: int, variant: str) -> Call:
        model, token = self.models(variant), self.tokens(batch, 1)
        kv_cache = self.models(STOCK)(
            self.tokens(batch, self.setup.context), logits_to_keep=1
        ).past_key_values
        before = [(layer, layer.keys, layer.values) for layer in kv_cache.layers]

        def step() -> Any:
            for layer, keys, values in before:
                layer.keys, layer.values = keys, values
            return model(token, past_key_values=kv_cache).logits

        return step

    def with_static_cache(self, batch: int, variant: str) -> Call:
        """Return a decoding step that reads no value on the host, so that a graph can capture it."""
        import transformers

        stock, model, context = self.models(STOCK), self.models(variant), self.setup.context
        if self.compiles:
            model = self.setup.compiled(model, variant, fullgraph=True, dynamic=False)
        kv_cache = transformers.StaticCache(config=stock.config, max_cache_len=2 * context)
        stock(self.tokens(batch, context), past_key_values=kv_cache, logits_to_keep=1)
        token = self.tokens(batch, 1)
        position = torch.full_like(token, context)
        mask = token.new_zeros((batch, 1, 1, 2 * context), dtype=torch.bfloat16)
        mask[..., context + 1 :] = torch.finfo(mask.dtype).min

        def step() -> Any:
            for layer in kv_cache.layers:
                layer.cumulative_length.fill_(context)
            return model(token, past_key_values=kv_cache, position_ids=position, attention_mask=mask).logits

        return step


def _inference(setup: Setup, config: Mapping[str, Any], most_error: float, *more: str) -> Iterator[Workload]:
    decoder, batches = _Decoder(setup, config), (1, setup.decoding_batch)
    workload = partial(Workload, variants=(DENSE, QUANTIZED, *more), most_error=most_error)
    yield workload(f"prefill of {setup.long_prompt:,} tokens", decoder.prefill, WALL, 5)
    for batch in batches:
        step = partial(decoder.with_growing_cache, batch)
        yield workload(f"decoding at batch {batch}", step, WALL, 3, rounds=SHORT_TURNS)
    for batch in batches:  # these come last, since a capture that fails can spoil PyTorch's allocator
        step = partial(decoder.with_static_cache, batch)
        yield workload(f"decoding at batch {batch}, CUDA graph", step, GRAPH, 10)


def inference(setup: Setup) -> Iterator[Workload]:
    return _inference(setup, setup.llama, MOST_ERROR, ENABLED)


def experts(setup: Setup) -> Iterator[Workload]:
    return _inference(setup, setup.experts, MOST_ERROR_WITH_EXPERTS)


def compiled(setup: Setup) -> Iterator[Workload]:
    step = cache(partial(_Decoder(setup, setup.llama, compiles=True).with_static_cache, 1))
    yield Workload("decoding at batch 1", step, WALL, 5, (DENSE, QUANTIZED), SHORT_TURNS)
    yield Workload("decoding at batch 1, CUDA graph", step, GRAPH, 10, (DENSE, QUANTIZED))


def training(setup: Setup) -> Iterator[Workload]:
    models = _variants_of(lambda: build(setup.small_llama, setup.device).train())

    def gradients(model: Any) -> Call:
        batch = tokens(setup.small_llama, setup.device, setup.training_batch, setup.long_prompt)
        parameters = list(model.parameters())
        return lambda: torch.autograd.grad(model(batch, labels=batch, use_cache=False).loss, parameters)

    def eager(variant: str) -> Call:
        return _with_liger(models(STOCK), gradients) if variant == LIGER else gradients(models(variant))

    name = f"a step on {setup.training_batch * setup.long_prompt:,} tokens"
    workload = partial(Workload, clock=WALL, repeats=2, context=torch.enable_grad, measures_memory=True)
    has_liger = setup.device == "cuda" and importlib.util.find_spec("liger_kernel")
    yield workload(name, eager, variants=(DENSE, ENABLED, *[LIGER] * bool(has_liger)))
    yield workload(f"{name}, compiled", lambda variant: gradients(setup.compiled(models(variant), variant)))


def _with_liger(stock: Any, call_of: Callable[[Any], Call]) -> Call:
    """Return the call for a copy of a Llama with all of Liger's default kernels."""
    llama, model = importlib.import_module(type(stock).__module__), copy.deepcopy(stock)
    with mock.patch.dict(vars(llama)):  # Liger also patches the module that every Llama uses
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
        rotate = llama.apply_rotary_pos_emb
    return mock.patch.object(llama, "apply_rotary_pos_emb", rotate)(call_of(model))


def encoder(setup: Setup) -> Iterator[Workload]:
    models = _variants_of(partial(build, setup.encoder, setup.device, "AutoModel"))

    def encode(batch: int, variant: str) -> Call:
        model, sequences = models(variant), tokens(setup.encoder, setup.device, batch, setup.context)
        return lambda: model(sequences).last_hidden_state

    for batch in (1, setup.encoder_batch):
        yield Workload(f"batch {batch}", partial(encode, batch), WALL, 2, (DENSE, ENABLED), SHORT_TURNS)


# The section `prompts` has its own file, since each of its measurements needs a new process.
BY_SECTION = {x.__name__: x for x in (host, inference, experts, compiled, training, encoder)}
