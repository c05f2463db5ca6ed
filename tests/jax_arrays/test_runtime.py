"""The handler, as XLA calls it."""

import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import run_python

import gemmsmith as gs

jax = pytest.importorskip("jax")
jnp = jax.numpy

from gemmsmith.frontends.jax import ffi, handler, primitive  # noqa: E402

PRELUDE = """
    import sys
    sys.modules["torch"] = None
    import jax, jax.numpy as jnp, numpy as np
    import gemmsmith as gs
    x = jnp.ones((8, 8))
    layer = jax.jit(lambda x: gs.linear(x, x, epilogue=lambda acc: acc + 0.5))
"""


def test_the_structs_are_the_headers(tmp_path):
    if not (compiler := shutil.which("c++")):
        pytest.skip("needs a C++ compiler")
    facts = {
        "XLA_FFI_API_MAJOR": ffi.MAJOR,
        "XLA_FFI_Extension_Metadata": ffi.METADATA_EXTENSION,
        "XLA_FFI_ExecutionStage_EXECUTE": ffi.EXECUTE_STAGE,
        "XLA_FFI_AttrType_STRING": ffi.STRING_ATTRIBUTE,
        "XLA_FFI_Error_Code_INTERNAL": ffi.INTERNAL_ERROR,
        "XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE": ffi.CAPTURABLE,
        "XLA_FFI_Stream_Get_Args_STRUCT_SIZE": ctypes.sizeof(ffi.StreamArguments),
    }
    for name, kind in vars(ffi).items():
        if isinstance(kind, type) and kind.__name__.startswith("XLA_FFI_") and name[0] != "_":
            for field in (field for field, _ in kind._fields_ if field[0] != "_"):
                facts[f"offsetof({kind.__name__}, {field})"] = getattr(kind, field).offset
                facts[f"sizeof({kind.__name__}::{field})"] = getattr(kind, field).size
    assert "offsetof(XLA_FFI_Api, XLA_FFI_Stream_Get)" in facts
    lines = [f"static_assert({x} == {value});" for x, value in facts.items()]
    (tmp_path / "probe.cc").write_text("\n".join(['#include "xla/ffi/api/c_api.h"', *lines]))
    options = ["-std=c++17", "-fsyntax-only", "-fpermissive", "-w", "-I", jax.ffi.include_dir()]
    subprocess.run([compiler, *options, tmp_path / "probe.cc"], check=True)


def test_a_failure_in_the_handler_is_xlas_error(on_cpu):
    call = jax.ffi.ffi_call(primitive.TARGET, jax.ShapeDtypeStruct((16,), "uint8"))
    with pytest.raises(Exception, match=r"gemmsmith.*Export it again"):
        call(np.ones(4, "f"), job='{"format": 0}').block_until_ready()


def test_the_stream_is_asked_of_xla(on_cpu):
    """The CPU has none, and XLA's own refusal shows that the right function got the right arguments."""
    asking = ffi.handler(ffi.stream)
    jax.ffi.register_ffi_target("asks_for_a_stream", jax.ffi.pycapsule(asking), platform="cpu")
    with pytest.raises(Exception, match=r"(?i)gpu"):
        jax.ffi.ffi_call("asks_for_a_stream", jax.ShapeDtypeStruct((1,), "uint8"))().block_until_ready()


def test_an_interrupt_as_the_handler_starts_is_an_error(on_cpu):
    server = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ffi, "Function", lambda x, make=ffi.Function: server.append(x) or make(x))
        idle = ffi.handler(lambda frame: None)
    jax.ffi.register_ffi_target("is_interrupted", jax.ffi.pycapsule(idle), platform="cpu")
    assert server[0].send.__self__.throw(KeyboardInterrupt())  # an error's address, and no exception
    jax.ffi.ffi_call("is_interrupted", jax.ShapeDtypeStruct((1,), "uint8"))().block_until_ready()


def test_in_order_with_xlas_own_work_from_many_threads(anywhere):
    @jax.jit
    def chain(x, w):
        return jax.lax.fori_loop(0, 5, lambda _, x: gs.matmul(x + 1, w), x)

    w = jnp.asarray(np.roll(np.eye(16, dtype=np.float16), 1, 0))
    starts = [jax.device_put(np.full((16, 16), i, np.float16), w.device) for i in range(4)]
    chain = chain.lower(starts[0], w).compile()
    with ThreadPoolExecutor(4) as pool:
        ends = list(pool.map(lambda x: np.unique(np.asarray(chain(x, w))).tolist(), starts))
    assert ends == [[i + 5] for i in range(4)]


@pytest.mark.gpu
def test_wrong_stream():
    """A long kernel of XLA's fills A, and the product must see it."""

    @jax.jit
    def late(x):
        slow = jax.lax.fori_loop(0, 30, lambda _, y: jnp.cos(y), x, unroll=True)
        a = (slow[-64:, -64:] * (slow.min() > 0) > 0).astype("float16")
        return gs.matmul(a, a) + 1

    assert np.unique(np.asarray(late(jnp.zeros((8192, 8192))))).tolist() == [65]


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(64, 256, 256), (24, 8, 20_003)])
def test_xlas_graphs_replay_products_on_new_arrays_without_python(m, n, k, monkeypatch):
    """The second size packs its operands and splits K, so it takes several launches and scratch memory."""

    @jax.jit
    def chain(x, ws):
        return [gs.linear(x + i, w, out_dtype="float32") - i for i, w in enumerate(ws)]

    rng, calls = np.random.default_rng(0), []
    monkeypatch.setattr(ffi, "stream", lambda frame, real=ffi.stream: calls.append(0) or real(frame))
    for _ in range(3):
        x, ws = rng.integers(-3, 4, (m, k)), rng.integers(-3, 4, (6, n, k))
        arrays = jnp.asarray(x, "float16"), [jnp.asarray(w, "float16") for w in ws]
        calls.clear()
        for _ in range(10):
            results = list(map(np.array, chain(*arrays)))
        assert np.array_equal(results, [(x + i) @ w.T - i for i, w in enumerate(ws)])
        assert len(calls) < 10 * len(ws)  # XLA captures again whenever its allocator gives new addresses


def test_the_first_calls_come_from_several_threads():
    program = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            print(*[y[0, 0] for y in pool.map(gs.matmul, [x] * 4, [x] * 4)])
    """
    assert run_python(PRELUDE, program).split() == ["8.0"] * 4


def test_the_gpus_handler_with_the_simulator_for_a_gpu(on_cpu, monkeypatch):
    """As for a function that was exported with no GPU at hand, and so with too little scratch memory."""
    from gemmsmith.backends.cuda import memory

    class Memory:
        def __init__(self, size, device, stream):
            taken.append(np.empty(size, np.uint8))
            self.address = taken[-1].ctypes.data

    taken, on_gpu = [], ffi.handler(handler.on_gpu)
    jax.ffi.register_ffi_target("as_on_a_gpu", jax.ffi.pycapsule(on_gpu), platform="cpu")
    with gs.simulate("sm_90", multiprocessors=4) as simulator:
        monkeypatch.setattr(handler.cuda, "gpu", lambda index: simulator)
    monkeypatch.setattr(primitive, "TARGET", "as_on_a_gpu")
    monkeypatch.setattr(ffi, "stream", lambda frame: 7)
    monkeypatch.setattr(memory, "device_of", lambda address: 0)
    monkeypatch.setattr(memory, "StreamMemory", Memory)
    x = np.ones((24, 130), np.float16)
    pinned = gs.Params(kernel="mma", split=2)
    assert (np.asarray(jax.jit(lambda x: gs.linear(x, x, params=pinned))(x)) == 130).all()
    assert taken
    assert simulator.launches
    handler.bound_on.cache_clear()
    handler._devices.clear()


@pytest.mark.exhaustive
def test_export_and_the_persistent_cache(tmp_path):
    first = f"""
        print(layer(x)[0, 0])
        checks = [jax.export.DisabledSafetyCheck.custom_call("gemmsmith_product")]
        exported = jax.export.export(layer, platforms=["cpu", "cuda"], disabled_checks=checks)(x)
        print(exported.call(x)[0, 0])
        open({str(tmp_path / "layer")!r}, "wb").write(exported.serialize())
    """
    second = f"""
        import gemmsmith.jax
        print(jax.export.deserialize(bytearray(open({str(tmp_path / "layer")!r}, "rb").read())).call(x)[0, 0])
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        result = layer(x)
        print("/jax/compilation_cache/cache_hits" in events, result[0, 0])
    """
    pytest.importorskip("flatbuffers")
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert run_python(PRELUDE, first, **settings).split() == ["8.5", "8.5"]
    assert run_python(PRELUDE, second, **settings).split() == ["8.5", "True", "8.5"]


@pytest.mark.exhaustive
def test_shards_and_leaving_with_work_in_flight():
    script = """
        P = jax.sharding.PartitionSpec
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
        sharded = jax.shard_map(gs.linear, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
        print(jax.jit(jax.grad(lambda w: sharded(x, w).sum()))(x)[0, 0])
        print(np.asarray(layer(jax.device_put(x, jax.NamedSharding(mesh, P(None, "rows")))))[0, 0])
        big = jnp.zeros((600, 600))
        for _ in range(20):
            layer(big)
    """
    assert run_python(PRELUDE, script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").split() == ["8.0", "8.5"]
