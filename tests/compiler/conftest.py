import pytest
from support.targets import parameters

import gemmsmith as gs


@pytest.fixture(params=parameters("simulator", "gpu"))
def device(request, monkeypatch):
    """On the CPU, a graph runs as Inductor's passes leave it, which spares the C++ compiler's seconds."""
    torch = pytest.importorskip("torch")
    torch._dynamo.reset()
    torch.manual_seed(0)
    if request.param == "gpu":
        yield "cuda"
        return
    from support.inductor import without_code_generation

    monkeypatch.setattr(torch._inductor, "compile", without_code_generation)
    with gs.simulate("sm_90", multiprocessors=4):
        yield "cpu"
