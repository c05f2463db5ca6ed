"""gs.save and gs.load with QuantizedWeights."""

from pathlib import Path

import numpy as np
import pytest
import safetensors
from support.quantized import KINDS, quantized
from support.targets import Target, on

import gemmsmith as gs

DATA = Path(__file__).parent / "data"


def of_each_kind(target, shape):
    return {kind: quantized(target, kind, shape, exact=False) for kind in KINDS}


def version_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()["gemmsmith.version"]


@on("numpy", "torch_cpu", "torch_gpu", "cupy_gpu")
@pytest.mark.parametrize("shape", [(5, 131), (2, 3, 48), (0, 32)])
def test_each_format_comes_back_anywhere_and_gives_the_same_file(target, shape, tmp_path):
    weights = {kind: w for kind, (w, _) in of_each_kind(target, shape).items()}
    weights["transposed"] = weights["int4"].mT
    gs.save(tmp_path / "first", weights)
    found = gs.load(tmp_path / "first", like=weights["int4"])
    for name, w in weights.items():
        assert found[name].metadata == w.metadata
        for part, x in w.arrays.items():
            assert target.read(found[name].arrays[part]).tobytes() == target.read(x).tobytes()
    gs.save(tmp_path / "second", gs.load(tmp_path / "first"))
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_file_of_version_2_opens():
    found = gs.load(DATA / "quantized-2.safetensors")
    with safetensors.safe_open(DATA / "quantized-2-values.safetensors", "numpy") as values:
        assert sorted(found) == sorted(values.keys())
        for name, w in found.items():
            assert np.array_equal(w.dequantize("float32"), values.get_tensor(name))


def test_only_a_file_that_needs_version_2_has_it(tmp_path):
    gs.save(path := tmp_path / "file", gs.quantize(np.ones((2, 16), np.float32)))
    assert version_of(path) == "1"
    w, _ = quantized(Target(), "int4", (64, 256))
    gs.save(path, w)
    assert version_of(path) == "2"
    assert path.stat().st_size < w.nbytes + 1024
