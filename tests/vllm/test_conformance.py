from typing import ClassVar

import pytest

import gpu_worker.testing

from ..worker.scoring import load_model, perturbed

# This loads vLLM into pytest's own process, and its warnings are not ours to fix.
pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore")]


class TestVllmEngine(gpu_worker.testing.EngineTests):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    options: ClassVar = {
        "engine": "vllm",
        "dtype": "float32",
        "enforce_eager": True,
        "context_length": 512,
    }
    timeout = 600  # vLLM compiles some kernels when they are first used.

    def weights(self):
        return load_model(self.model).state_dict(), perturbed(load_model(self.model), 0)
