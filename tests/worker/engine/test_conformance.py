"""The tests that users run on their engines, on ours. Those of vLLM are in tests/vllm."""

import tempfile
from typing import ClassVar

import pytest

import gpu_worker.testing

from ..scoring import load_model, perturbed
from ..tiny_models import build_model

pytestmark = pytest.mark.worker


class TestTorchEngine(gpu_worker.testing.EngineTests):
    options: ClassVar = {"device": "cpu", "kv_blocks": 64}

    @classmethod
    def setUpClass(cls):
        cls.model = build_model(cls.enterClassContext(tempfile.TemporaryDirectory()))
        super().setUpClass()

    def weights(self):
        return load_model(self.model).state_dict(), perturbed(load_model(self.model), 0)


class TestTransformersEngine(TestTorchEngine):
    options: ClassVar = {"device": "cpu", "engine": "transformers"}
