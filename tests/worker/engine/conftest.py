import functools

import pytest

from ..tiny_models import build_model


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
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()
