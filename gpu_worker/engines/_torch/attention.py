"""Attention over the paged cache, for a batch whose chunks are packed into one row.

Here is what its two implementations share, and the hook through which transformers' layers call it.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AttentionInterface

from .._device import upload
from .batch import Chunk
from .kv_memory import KVMemory

IMPLEMENTATION = "gpu_worker_paged"


class PagedAttention:
    """One step's attention, planned once and then run in every layer."""

    name: ClassVar[str]

    def __init__(self, memory: KVMemory, batch: list[Chunk]) -> None:
        self._memory = memory
        size = memory.block_size
        slots = [
            chunk.blocks[position // size] * size + position % size
            for chunk in batch
            for position in range(chunk.start, chunk.end)
        ]
        self._slots = upload(slots, memory.device)

    def attend(
        self, layer: int, queries: Tensor, keys_and_values: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Store the step's keys and values, and attend to them and to those that came before.

        Each tensor is `[tokens, heads, head_size]`. The key heads come before the value heads.
        """
        self._memory.write(layer, self._slots, keys_and_values)
        return self._attend(layer, queries, scale, window)

    def _attend(self, layer: int, queries: Tensor, scale: float, window: int | None) -> Tensor:
        raise NotImplementedError

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float | None = None,
        sliding_window: int | None = None,
        **_: object,
    ) -> Tensor:
        """In transformers' terms: `[1, heads, tokens, size]` in, `[1, tokens, heads, size]` out."""
        queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
        scale = query.shape[3] ** -0.5 if scaling is None else scaling
        window = sliding_window or None
        return self.attend(layer, queries, torch.cat((keys, values), 1), scale, window)[None]


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_attention: Any = None,
    **options: object,
) -> tuple[Tensor, None]:
    # transformers hands every layer the keywords that the model was called with.
    if paged_attention is None:
        raise ValueError("its layers do not pass the model's keywords on to attention")
    return paged_attention(
        module.layer_idx, query, key, value, mask=attention_mask, **options
    ), None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
