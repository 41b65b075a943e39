"""Runs the model on one batch. Every rank does this, with the same batch."""

from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from .attention import PagedAttention
from .batch import Chunk
from .kv_memory import KVMemory


class ModelRunner:
    def __init__(self, model: Any, memory: KVMemory) -> None:
        self._model = model
        self._memory = memory

    @torch.inference_mode()
    def run(self, batch: list[Chunk]) -> Tensor:
        """Fill the cache, and return the rows of logits that the chunks ask for, in order."""
        indices = self._memory.indices
        ends = accumulate(len(chunk.token_ids) for chunk in batch)
        spans = (range(end - chunk.logits, end) for end, chunk in zip(ends, batch, strict=True))
        output = self._model(
            input_ids=indices([[token_id for chunk in batch for token_id in chunk.token_ids]]),
            position_ids=indices([[at for chunk in batch for at in range(chunk.start, chunk.end)]]),
            use_cache=False,
            logits_to_keep=indices(list(chain(*spans))),
            paged_attention=PagedAttention(self._memory, batch),
        )
        logits: Tensor = output.logits[0]
        return logits
