"""How likely the model itself finds a token, before temperature and penalties."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Score(NamedTuple):
    logprob: float
    top: dict[int, float]  # The likeliest tokens, from the likeliest down.


def score(logits: Tensor, token_ids: Sequence[int], top_counts: Sequence[int]) -> list[Score]:
    """For each row of logits, its token's logprob, and those of its `top_count` likeliest."""
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
    chosen = logprobs.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])
    top = logprobs.topk(min(max(top_counts), logprobs.shape[-1]))
    rows = zip(chosen.tolist(), top.indices.tolist(), top.values.tolist(), top_counts, strict=True)
    return [
        Score(logprob, dict(zip(ids[:count], values, strict=False)))
        for [logprob], ids, values, count in rows
    ]
