"""gs.save and gs.load."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support.memory import memory_limit
from support.numbers import BF16
from support.targets import cases, on

import gemmsmith as gs

DATA = Path(__file__).parent / "data"


def coded(dtype=BF16):
    codes = (np.arange(3 * 18).reshape(3, 18) * 37 % 256).astype(np.uint8)
    scales = np.arange(1, 10).reshape(3, 3).astype(dtype)
    return gs.Codebook(codes, np.arange(-8, 8).astype(dtype), scales, shape=(3, 35), bits=4, group=16)


def sparse_values(dtype=np.float16):
    dense = (np.arange(40 * 20).reshape(40, 20) % 7 - 3).astype(dtype)
    dense[:32, :16] = dense[16:, 16:] = 0
    return dense


def sparse(dtype=np.float16):
    return gs.BlockSparse.from_dense(sparse_values(dtype), 16)


def test_files_of_version_1_open():
    q = gs.load(DATA / "codebook-1.safetensors")
    assert (q.shape, q.bits, q.group, q.dtype) == ((3, 35), 4, 16, BF16)
    i, j = np.indices(q.shape)
    codes = (i * 18 + j // 2) * 37 % 256 >> j % 2 * 4 & 15
    assert np.array_equal(q.dequantize(), (codes - 8) * (1 + 3 * i + j // 16))
    s = gs.load(DATA / "block-sparse-1.safetensors")
    assert (s.block, s.dtype, s.indices.tolist()) == ((16, 16), np.float16, [1, 0])
    assert np.array_equal(s.to_dense(), sparse_values())


def test_a_dictionary_that_0_3_0_saved_opens():
    found = gs.load(DATA / "dictionary-0.3.0.safetensors")
    assert list(found) == ["eight bits", "two bits.T", "sparse.T", "no blocks"]
    assert [x.dtype for x in found.values()] == [np.float32, np.float16, BF16, np.float32]
    i, j = np.indices((3, 40))
    assert np.array_equal(found["eight bits"].dequantize(), ((i * 40 + j) * 37 % 256 - 2) * (1 + i))
    codes = (i * 10 + j // 4) * 37 % 256 >> j % 4 * 2 & 3
    assert np.array_equal(found["two bits.T"].dequantize().T, (codes - 2) * (1 + 2 * i + j // 32))
    assert np.array_equal(found["sparse.T"].to_dense().T, sparse_values())
    assert np.array_equal(found["no blocks"].to_dense(), np.zeros((20, 20)))


@on("numpy", "torch_cpu", "torch_gpu", "cupy_gpu")
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_a_dictionary_comes_back_anywhere_and_gives_the_same_file(target, tmp_path, dtype):
    q, s, like = coded(dtype), sparse(dtype), target.input(np.ones(1, np.float32))
    none = gs.BlockSparse.from_dense(np.zeros((20, 20), dtype), 16)
    saved = {
        "q": q,
        "q.T": q.T,
        "": s,
        "é\n": s.T,
        "none": none,
        "empty": gs.quantize(np.ones((0, 5), dtype)),
    }
    gs.save(tmp_path / "a", saved)
    found = gs.load(tmp_path / "a", like=like)
    assert list(found) == list(saved)
    for name in ("q", "q.T"):
        target.check(found[name].dequantize(), saved[name].dequantize(), dtype)
    for name in ("", "é\n", "none"):
        target.check(found[name].to_dense(), saved[name].to_dense(), dtype)
    gs.save(tmp_path / "b", found)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_spare_bits_stay_out_of_the_file(tmp_path):
    q = coded()
    gs.save(tmp_path / "a", q)
    q.codes[:, -1] ^= 0xF0
    gs.save(tmp_path / "b", q)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_the_library_reads_it(tmp_path):
    gs.save(tmp_path / "a", {"w": coded(np.float32)})
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "a")["w.table"], np.arange(-8, 8))


@pytest.mark.exhaustive
def test_bfloat16_needs_no_pytorch():
    code = f"import sys, gemmsmith as gs; gs.load({str(DATA / 'codebook-1.safetensors')!r}); "
    environment = os.environ | {"PYTHONPATH": str(Path(gs.__file__).parents[1])}
    subprocess.run(
        [sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True, env=environment
    )


@pytest.mark.exhaustive
def test_every_cut_and_every_altered_byte_is_refused(tmp_path):
    path, whole = tmp_path / "a", (DATA / "codebook-1.safetensors").read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"damaged|didn't write"):
                gs.load(path)


def rewrite(path, version="1", fields=(), **changed):
    """With a right checksum, as docs/storage.md defines it."""
    with safetensors.safe_open(path, "np") as file:
        entries = json.loads(file.metadata()["gemmsmith.matrices"])
    tensors = {k: x for k, x in (safetensors.numpy.load_file(path) | changed).items() if x is not None}
    listed = json.dumps([entry | dict(fields) for entry in entries])
    digest = hashlib.sha256(listed.encode())
    for key, x in sorted(safetensors.deserialize(safetensors.numpy.save(tensors))):
        digest.update(f"\n{key} {x['dtype']} {x['shape']}\n".encode() + x["data"])
    metadata = {"version": version, "matrices": listed, "sha256": digest.hexdigest()}
    safetensors.numpy.save_file(tensors, path, {f"gemmsmith.{key}": x for key, x in metadata.items()})


@cases(
    ("make", "changes", "reason"),
    {
        "newer": (coded, {"version": "3"}, "version 3, which is newer"),
        "no version": (coded, {"version": "one"}, "no format version"),
        "kind": (coded, {"fields": {"kind": "other"}}, "no kind"),
        "name": (coded, {"fields": {"name": "other"}}, "lacks 'other.codes'"),
        "shape": (coded, {"fields": {"shape": [3, 99]}}, "codes for the shape"),
        "bits": (coded, {"fields": {"bits": 3}}, "bits must be"),
        "lost": (coded, {"table": None}, "lacks 'table'"),
        "spare": (coded, {"more": np.ones(1, np.float32)}, "no matrix has"),
        "short table": (coded, {"table": np.ones(3, np.float32)}, "only 3 entries"),
        "few scales": (coded, {"scales": np.ones((3, 1), np.float32)}, "scales have shape"),
        "far index": (sparse, {"indices": np.array([1, 2], np.int32)}, "don't agree"),
        "negative index": (sparse, {"indices": np.array([-1, 0], np.int32)}, "don't agree"),
        "falling starts": (sparse, {"indptr": np.array([0, 2, 1, 2], np.int32)}, "don't agree"),
        "far start": (sparse, {"indptr": np.array([0, 1, 1, 9], np.int32)}, "don't agree"),
    },
)
def test_a_file_that_makes_no_sense_is_refused(tmp_path, make, changes, reason):
    gs.save(path := tmp_path / "a", make(np.float32))
    rewrite(path)
    assert gs.load(path).shape == make().shape
    rewrite(path, **changes)
    with pytest.raises(ValueError, match=reason):
        gs.load(path)


def test_loading_costs_what_the_file_holds_and_not_what_it_declares(tmp_path):
    path, wide = tmp_path / "a", 2 * 10**9
    gs.save(path, {name: sparse(np.float32) for name in "abcdefgh"})
    rewrite(path, fields={"shape": [40, wide]})
    with memory_limit(2**22):
        found = gs.load(path)["h"]
    assert (found.T.shape, found.indices.tolist()) == ((wide, 40), sparse().indices.tolist())
    for shape, groups in (((0, wide), wide // 16), ((wide, 0), 0)):
        gs.save(path, coded(np.float32))
        codes, scales = (
            np.empty((shape[0], shape[1] // 2), np.uint8),
            np.empty((shape[0], groups), np.float32),
        )
        rewrite(path, fields={"shape": shape}, codes=codes, scales=scales, table=np.ones(3, np.float32))
        with memory_limit(2**22):
            assert gs.load(path).shape == shape


def test_a_checkpoint_is_not_replaced(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(3)}, path := tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError, match="checkpoint"):
        gs.save(path, coded())
    assert list(safetensors.numpy.load_file(path)) == ["w"]


def test_a_cut_or_altered_file_is_refused(tmp_path):
    whole = (DATA / "block-sparse-1.safetensors").read_bytes()
    for damaged, reason in ((whole[:-1], "truncated"), (whole[:-1] + b"\1", "checksum")):
        (tmp_path / "a").write_bytes(damaged)
        with pytest.raises(ValueError, match=reason):
            gs.load(tmp_path / "a")


def test_a_foreign_file_is_refused(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(3)}, tmp_path / "a")
    with pytest.raises(ValueError, match=r"gs\.save didn't write"):
        gs.load(tmp_path / "a")
    np.save(tmp_path / "b.npy", np.ones(3))
    with pytest.raises(ValueError, match="not a safetensors file"):
        gs.load(tmp_path / "b.npy")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    gs.save(path := tmp_path / "a", coded())
    before = path.read_bytes()
    with pytest.raises(TypeError, match="not ndarray"):
        gs.save(path, {"s": sparse(), "dense": np.ones((2, 2))})

    def full(_):
        raise OSError("no space")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        gs.save(path, sparse())
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
