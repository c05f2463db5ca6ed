"""A pretrained model's embeddings after `convert`. `pytest -s` shows how well they agree."""

import copy
import functools
import os

import pytest

torch = pytest.importorskip("torch")

import gemmsmith.torch as gt  # noqa: E402

MODEL = os.environ.get("GEMMSMITH_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")  # or its folder
PAIRS = [
    ("A man is playing a guitar on stage.", "The musician performs a song for the crowd."),
    ("The cat sleeps on the warm windowsill.", "A kitten is napping in the sun."),
    ("Interest rates rose again this quarter.", "The central bank has made borrowing more expensive."),
    ("How do I reset my password?", "I can't log in to my account."),
    ("Whisk the eggs, then fold in the flour.", "A simple recipe for a sponge cake."),
    ("The train to Berlin leaves at noon.", "Rail departures for Germany are listed on the board."),
    ("Matrix products dominate the cost of a transformer.", "Neural networks spend their time multiplying."),
    ("Heavy rain is expected tomorrow.", "The forecast warns of storms and flooding."),
]
SENTENCES = [sentence for pair in PAIRS for sentence in pair]
LAYERS = 6 * 6 + 1


@functools.cache
def pretrained():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
        model = transformers.AutoModel.from_pretrained(MODEL, local_files_only=True)
    except OSError:
        pytest.skip(f"{MODEL} isn't on this machine. Fetch it with `hf download {MODEL}`.")
    return model.half().eval(), tokenizer(SENTENCES, padding=True, return_tensors="pt")


@torch.inference_mode()
def embeddings(model, tokens):
    """The mean over each sentence's tokens, at unit length, as the model's authors define them."""
    tokens = {key: x.to(model.device) for key, x in tokens.items()}
    states = model(**tokens).last_hidden_state.double() * tokens["attention_mask"][..., None]
    return torch.nn.functional.normalize(states.sum(1)).cpu()


def nearest(vectors):
    return (vectors @ vectors.T).fill_diagonal_(-1).argmax(1).tolist()


@pytest.mark.parametrize(
    ("device", "bits", "least_cosine"),
    [
        pytest.param("cpu", None, 0.99999, marks=pytest.mark.exhaustive),
        pytest.param("cpu", 8, 0.9995, marks=pytest.mark.exhaustive),
        pytest.param("cpu", 4, 0.95, marks=pytest.mark.exhaustive),
        *(
            pytest.param("cuda", *x, marks=[pytest.mark.gpu, pytest.mark.timeout(120)])
            for x in ((None, 0.99999), (8, 0.9995), (4, 0.95))
        ),
    ],
)
def test_minilm_keeps_its_embeddings(device, bits, least_cosine, kernel_calls, record_property):
    original, tokens = pretrained()
    exact = embeddings(copy.deepcopy(original).float(), tokens)
    model = copy.deepcopy(original).to(device)
    theirs = embeddings(model, tokens)
    gt.convert(model, bits, fuse=False)  # so that each layer is one launch
    assert sum(isinstance(x, gt.QuantizedLinear if bits else gt.Linear) for x in model.modules()) == LAYERS
    kernel_calls.clear()
    ours = embeddings(model, tokens)
    assert len(kernel_calls) == (LAYERS if device == "cuda" else 0)

    cosines, difference = (ours * theirs).sum(1), (ours - theirs).abs().max()
    our_error, their_error = ((x - exact).norm() / exact.norm() for x in (ours, theirs))
    agreement = (
        f"MiniLM on {device}, {bits or 16} bits: cosine with PyTorch's fp16 {cosines.mean():.7f} "
        f"(least {cosines.min():.7f}), largest difference {difference:.1e}; "
        f"error against fp32 {our_error:.1e}, where PyTorch's is {their_error:.1e}"
    )
    print(agreement)
    record_property("agreement", agreement)
    assert cosines.min() > least_cosine
    assert nearest(ours) == nearest(theirs)
    if bits is None:
        assert difference < torch.finfo(torch.float16).eps
        assert our_error < 1.25 * their_error
