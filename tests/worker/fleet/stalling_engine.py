"""The torch engine, made to stop in the middle of every answer, so that a kill finds it there."""

import os

import trpc
from gpu_worker.engines._torch import TorchEngine


class StallingEngine(TorchEngine):
    """Request number `n` stalls after `first + n` deltas."""

    def __init__(self, folder, first):
        super().__init__(folder)
        self._deltas_left = {}
        self._first = first

    @trpc.endpoint
    def pid(self):
        return os.getpid()

    def add_request(self, request):
        super().add_request(request)
        self._deltas_left[request.id] = self._first + len(self._deltas_left)

    def step(self):
        news = super().step()
        for id in news:
            self._deltas_left[id] -= 1
            if not self._deltas_left[id]:
                self.abort_request(id)
        return news
