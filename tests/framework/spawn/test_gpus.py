"""The CUDA device that a factory sets, on GPUs that are emulated."""

import threading

import pytest

import trpc

pytestmark = pytest.mark.worker


class Rank:
    def __init__(self, gpu):
        import torch

        from trpc._codec import tensors

        current, bytes_on = threading.local(), tensors._bytes_on
        torch.cuda.is_initialized = lambda: True
        torch.cuda.current_device = lambda: getattr(current, "gpu", 0)
        torch.cuda.set_device = lambda gpu: setattr(current, "gpu", gpu)
        self._targets = []
        tensors._bytes_on = lambda on, data: self._targets.append(on) or bytes_on(None, data)
        self._cuda = torch.cuda
        torch.cuda.set_device(gpu)

    def plain(self, tensor):
        return str(self._targets.pop()), self._cuda.current_device()

    async def on_the_loop(self, tensor):
        return self.plain(tensor)


@pytest.mark.parametrize("one_thread", [True, False])
def test_tensors_and_handlers_get_the_gpu_that_the_constructor_set(one_thread):
    import torch

    options = {"one_thread": one_thread, "child_options": {"tensor_device": "cuda"}}
    with trpc.group(Rank, 1, args=[3], **options) as ranks:
        for method in ("plain", "on_the_loop"):
            assert ranks[method](torch.ones(2)).remote() == [("cuda:3", 3)]
