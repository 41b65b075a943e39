"""Runs the model on one batch. Every rank does this, with the same batch."""

from typing import Any

import torch
from torch import Tensor, nn

from .._device import upload, without_cudnn_attention
from .attention import PagedAttention
from .batch import Chunk, rows_of
from .kv_memory import KVMemory
from .torch_attention import TorchAttention


class OwnCode(nn.Module):
    """A model that runs as transformers wrote it, but for its attention."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, token_ids: Tensor, positions: Tensor, wanted: Tensor, attention: PagedAttention
    ) -> Tensor:
        """The logits of the `wanted` rows."""
        output = self.model(
            input_ids=token_ids[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=wanted,
            paged_attention=attention,
        )
        logits: Tensor = output.logits[0]
        return logits


class ModelRunner:
    def __init__(
        self, model: nn.Module, memory: KVMemory, attention: type[PagedAttention] = TorchAttention
    ) -> None:
        self._model = model
        self._memory = memory
        self._attention = attention

    @torch.inference_mode()
    def run(self, batch: list[Chunk]) -> Tensor:
        """Fill the cache, and return the rows of logits that the chunks ask for, in order."""
        device = self._memory.device
        token_ids = [token_id for chunk in batch for token_id in chunk.token_ids]
        positions = [at for chunk in batch for at in range(chunk.start, chunk.end)]
        spans = zip(rows_of(batch), batch, strict=True)
        wanted = [row for rows, chunk in spans for row in rows[len(rows) - chunk.logits :]]
        with without_cudnn_attention(device):
            logits: Tensor = self._model(
                *(upload(numbers, device) for numbers in (token_ids, positions, wanted)),
                self._attention(self._memory, batch),
            )
        return logits
