"""How likely the model itself finds a token, before temperature and penalties."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Score(NamedTuple):
    logprob: float
    top: dict[int, float]  # The likeliest tokens, from the likeliest down.


class Scorer:
    """A step's scores. They stay on the device until they are fetched with the step's tokens."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._orders: list[tuple[Sequence[int], list[Score]]] = []

    def order(
        self, logits: Tensor, token_ids: Tensor, top_counts: Sequence[int], into: list[Score]
    ) -> None:
        """For each row of logits, its token's logprob, and those of its `top_count` likeliest."""
        logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
        top = logprobs.topk(min(max(top_counts), logprobs.shape[-1]))
        self.tensors += [logprobs.gather(1, token_ids[:, None]), top.indices, top.values]
        self._orders.append((top_counts, into))

    def deliver(self, fetched: Sequence[list[Any]]) -> None:
        """Append the scores to the lists that were given for them. Takes `tensors` as lists."""
        for number, (top_counts, into) in enumerate(self._orders):
            rows = zip(*fetched[3 * number : 3 * number + 3], top_counts, strict=True)
            into += [
                Score(logprob, dict(zip(ids[:count], values, strict=False)))
                for [logprob], ids, values, count in rows
            ]
