"""The perplexity of each format, on a tiny random model."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

from support.checkpoints import tiny  # noqa: E402

import gemmsmith.torch as gt  # noqa: E402
from gemmsmith.bench import perplexity  # noqa: E402

TEXT = " ".join(str(i * i % 31) for i in range(40))


@pytest.fixture
def model(tmp_path, monkeypatch):
    def tokenizer(text, verbose):
        return {"input_ids": [int(x) for x in text.split()]}

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: tokenizer)
    monkeypatch.setattr(perplexity, "WINDOW_TOKENS", 32)
    monkeypatch.setattr(perplexity, "_OURS", [{"format": "int4", "group": 64}, {"format": "int8"}])
    torch.manual_seed(0)
    (model := tiny("mixtral")).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(TEXT)
    return model


@torch.no_grad()
def test_the_figures_are_those_of_the_converted_model(model, command, tmp_path):
    arguments = "--model", str(tmp_path / "model"), "--text", str(tmp_path / "text")
    rows = {x["method"]: x for x in command("bench", "--suite", "quality", *arguments, "--json").json["rows"]}
    ids = torch.tensor([[int(x) for x in TEXT.split()[:32]]])
    assert rows["dense float32"]["perplexity"] == pytest.approx(
        float(model(ids, labels=ids).loss.exp()), rel=1e-4
    )
    gt.convert(model, format="int4", group=64, only=lambda name, layer: name != "lm_head")
    int4, int8 = rows["format='int4', group=64"], rows["format='int8'"]
    assert int4["perplexity"] == pytest.approx(float(model(ids, labels=ids).loss.exp()), rel=1e-4)
    assert int4["bits"] == 4 + (32 + 4) / 64
    assert 0 < int8["divergence"] < int4["divergence"] / 10


def test_refusals(model, command, tmp_path):
    (tmp_path / "text").write_text("1 2 3")
    arguments = "bench", "--suite", "quality", "--model", str(tmp_path / "model")
    assert "a window needs 32" in command(*arguments, "--text", str(tmp_path / "text")).error
    assert "goes only with" in command(*arguments, "--stored-kn").error
    assert "are for --suite quality" in command("bench", "--model", "any").error
