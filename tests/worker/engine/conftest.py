import functools
import os

import pytest

from ..tiny_models import build_model

# Triton reads this as a kernel is defined. Asking torch for a GPU would cost every run its import.
if not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param


def require_triton_on(device):
    triton = pytest.importorskip("triton", reason="Triton is for Linux only")
    if (device == "cpu") != triton.knobs.runtime.interpret:
        pytest.skip("Triton runs on the CPU if TRITON_INTERPRET is 1, and otherwise on a GPU")


@pytest.fixture
def triton_device(device):
    require_triton_on(device)
    return device


@pytest.fixture(params=["torch", "triton"])
def path(request, device):
    """The engine's options for each attention on each device."""
    if request.param == "triton":
        require_triton_on(device)
    return {"attention": request.param, "device": device}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is the folder of a tiny model, built once."""
    return functools.cache(lambda family: build_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def make_engine(tiny):
    """Makes engines on the CPU, by default for the tiny Llama, and closes them afterwards."""
    from gpu_worker.engines._torch import TorchEngine

    engines = []

    def make(model=None, **options):
        options = {"device": "cpu", "kv_blocks": 256} | options
        engines.append(TorchEngine(model or tiny("llama"), **options))
        # A failed trial must not let torch's attention pass a test for Triton's.
        assert options.get("attention") in (None, engines[-1].info()["attention"])
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()
