"""An engine in pure Python whose tokens show which weights made them."""

import os

import numpy as np

import trpc
from gpu_worker import Delta


def weights(a=None, b=None):
    return {name: np.full(2, n) for name, n in [("a", a), ("b", b)] if n is not None}


class WeightedEngine:
    """Each token is `10 * a + b`. With `hold_after`, requests stop there until `release`."""

    supported_features = frozenset(
        ["max_tokens", "resume_token_ids", "update_weights", "reset_prefix_cache"]
    )

    def __init__(self, hold_after=None):
        self._weights = weights(0, 0)
        self._hold_after = hold_after
        self._running = {}
        self._resets = 0

    @trpc.endpoint
    def release(self):
        self._hold_after = None

    @trpc.endpoint
    def pid(self):
        return os.getpid()

    def add_request(self, request):
        self._running[request.id] = [len(request.resume_token_ids), request.sampling_params]

    def abort_request(self, id):
        self._running.pop(id, None)

    def has_work(self):
        return any(length != self._hold_after for length, _ in self._running.values())

    def step(self):
        news, token = {}, int(10 * self._weights["a"][0] + self._weights["b"][0])
        for id, entry in list(self._running.items()):
            if entry[0] != self._hold_after:
                entry[0] += 1
                done = entry[0] >= entry[1].max_tokens
                news[id] = Delta("", [token], "length" if done else None)
                if done:
                    del self._running[id]
        return news

    def stats(self):
        return {
            "numActiveRequests": len(self._running),
            "numQueuedRequests": 0,
            "resets": self._resets,
        }

    def weight_shapes(self):
        return {name: weight.shape for name, weight in self._weights.items()}

    def prepare_weights(self, weights):
        if any(weight[0] == 13 for weight in weights.values()):
            raise ValueError("unlucky weights")
        return weights

    def update_weights(self, weights):
        assert not self._running
        for name, weight in weights.items():
            if weight[0] < 0:
                raise MemoryError("out of memory")
            self._weights[name] = weight.copy()

    def reset_prefix_cache(self):
        self._resets += 1
