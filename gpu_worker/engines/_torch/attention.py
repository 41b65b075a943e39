"""Attention over the paged cache, for a batch whose chunks are packed into one row.

A prompt's chunk attends on its own. Sequences that add one token attend in groups of similar
length, and a prefix that a group shares is read once for all its members.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from .batch import Chunk
from .kv_memory import KVMemory

IMPLEMENTATION = "gpu_worker_paged"

# A shorter prefix is cheaper to read again than to treat apart.
_MIN_SHARED_TOKENS = 64
# The most that one group reads: about a CPU's last cache, and on a GPU a bound on memory.
_GROUP_BYTES = {"cpu": 8 << 20}
_DEFAULT_GROUP_BYTES = 128 << 20
# The padding that costs as much as the calls for one more group.
_PADDING_SHARE = 1 / 8


class PagedAttention:
    """One step's attention, planned once and then run in every layer."""

    def __init__(self, memory: KVMemory, batch: list[Chunk]) -> None:
        size = memory.block_size
        self._memory = memory
        self._slots = memory.indices(
            [
                chunk.blocks[position // size] * size + position % size
                for chunk in batch
                for position in range(chunk.start, chunk.end)
            ]
        )
        memory.clear(
            [block for chunk in batch for block in chunk.blocks[-(-chunk.start // size) :]]
        )
        first_rows = accumulate((len(chunk.token_ids) for chunk in batch), initial=0)
        chunks = dict(zip(first_rows, batch, strict=False))
        singles = {row: chunk for row, chunk in chunks.items() if len(chunk.token_ids) == 1}
        self._parts: list[_Part] = [
            _Prefill(memory, row, chunk) for row, chunk in chunks.items() if row not in singles
        ]
        for prefix, members in _by_prefix(singles, size):
            self._parts += [
                _Decode(memory, prefix, group) for group in _by_length(members, prefix, memory)
            ]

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
        """Take `[1, heads, tokens, head_size]`, and return `[1, tokens, heads, head_size]`."""
        self._memory.write(layer, self._slots, key[0], value[0])
        _batch, heads, tokens, head_size = query.shape
        # Query heads are grouped under the key head that they share.
        queries = query[0].transpose(0, 1).view(tokens, key.shape[1], -1, head_size)
        scale = head_size**-0.5 if scaling is None else scaling
        output = queries.new_empty(queries.shape)
        for part in self._parts:
            output[part.rows] = part.attend(layer, queries[part.rows], scale, sliding_window)
        return output.view(1, tokens, heads, head_size)


class _Part:
    """Some rows of the batch, with the cache's tokens that they can see."""

    def __init__(
        self, memory: KVMemory, rows: slice | Tensor, positions: list[int], num_keys: int
    ) -> None:
        self.rows = rows
        self._memory = memory
        self._positions = positions
        self._num_keys = num_keys
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: int, queries: Tensor, scale: float, window: int | None) -> Tensor:
        """Both queries and the result are `[rows, key heads, queries per key head, head_size]`."""
        raise NotImplementedError

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            keys = torch.arange(self._num_keys, device=self._memory.device)
            queries = self._memory.indices(self._positions)[:, None]
            hidden = keys > queries
            if window is not None:
                hidden |= keys <= queries - window
            mask = torch.zeros_like(hidden, dtype=self._memory.shape.dtype)
            self._masks[window] = mask.masked_fill_(hidden, -math.inf)
        return self._masks[window]


class _Prefill(_Part):
    def __init__(self, memory: KVMemory, first_row: int, chunk: Chunk) -> None:
        super().__init__(
            memory,
            slice(first_row, first_row + len(chunk.token_ids)),
            list(range(chunk.start, chunk.end)),
            len(chunk.blocks) * memory.block_size,
        )
        self._location = memory.locate(chunk.blocks)

    def attend(self, layer: int, queries: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = (
            part[:, None].expand(-1, queries.shape[2], -1, -1)
            for part in self._memory.read(layer, self._location)
        )
        return scaled_dot_product_attention(
            queries.permute(1, 2, 0, 3), keys, values, self._mask(window), scale=scale
        ).permute(2, 0, 1, 3)


class _Decode(_Part):
    def __init__(self, memory: KVMemory, prefix: list[int], members: dict[int, Chunk]) -> None:
        width = max(len(chunk.blocks) for chunk in members.values())
        rows = list(members)
        adjacent = rows == list(range(rows[0], rows[0] + len(rows)))
        super().__init__(
            memory,
            slice(rows[0], rows[0] + len(rows)) if adjacent else memory.indices(rows),
            [chunk.start for chunk in members.values()],
            width * memory.block_size,
        )
        own: list[int] = []
        for chunk in members.values():
            # Padding repeats a block of the sequence's own, so that no other can reach it.
            own += chunk.blocks[len(prefix) :] + chunk.blocks[-1:] * (width - len(chunk.blocks))
        self._locations = [memory.locate(blocks) for blocks in (own, prefix) if blocks]

    def attend(self, layer: int, queries: Tensor, scale: float, window: int | None) -> Tensor:
        queries = queries.transpose(0, 1)
        keys, values, *shared = self._memory.read(layer, *self._locations)
        keys, values = (torch.unflatten(part, 1, (queries.shape[1], -1)) for part in (keys, values))
        mask = self._mask(window)[None, :, None]
        if not shared:
            output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        else:
            # Scores need float32, which the fused kernel above gives them by itself.
            parts = (part.float() for part in (keys, values, *shared))
            output = _attend_after_prefix(queries.float() * scale, mask, *parts).to(queries.dtype)
        return output.transpose(0, 1)


def _attend_after_prefix(
    queries: Tensor,
    mask: Tensor,
    keys: Tensor,
    values: Tensor,
    prefix_keys: Tensor,
    prefix_values: Tensor,
) -> Tensor:
    """One softmax over a prefix that all sequences share, and the tokens that each has after it."""
    length = prefix_keys.shape[1]
    prefix_scores = (queries.flatten(1, 2) @ prefix_keys.mT).view(*queries.shape[:3], length)
    weights = torch.cat((prefix_scores, queries @ keys.mT), dim=-1).add_(mask).softmax(dim=-1)
    output = weights[..., length:] @ values
    return output.add_((weights[..., :length].flatten(1, 2) @ prefix_values).view_as(output))


def _by_prefix(
    chunks: dict[int, Chunk], block_size: int
) -> Iterator[tuple[list[int], dict[int, Chunk]]]:
    """Sort the rows into families, each with the blocks that all its members start with."""
    depth = -(-_MIN_SHARED_TOKENS // block_size)
    families: defaultdict[tuple[int, ...], dict[int, Chunk]] = defaultdict(dict)
    for row, chunk in chunks.items():
        families[tuple(chunk.blocks[:depth])][row] = chunk
    strangers: dict[int, Chunk] = {}
    for family in families.values():
        if len(family) == 1:
            strangers |= family
        else:
            columns = zip(*(chunk.blocks[:-1] for chunk in family.values()), strict=False)
            common = takewhile(lambda column: len(set(column)) == 1, columns)
            yield [column[0] for column in common], family
    if strangers:
        yield [], strangers


def _by_length(
    chunks: dict[int, Chunk], prefix: list[int], memory: KVMemory
) -> Iterator[dict[int, Chunk]]:
    """Cut the rows into groups that are small, and need little padding to their longest."""
    block_bytes = memory.block_size * memory.shape.bytes_per_token // memory.shape.layers
    limit = _GROUP_BYTES.get(memory.device.type, _DEFAULT_GROUP_BYTES) // block_bytes
    group: dict[int, Chunk] = {}
    width = padding = 0
    for row, chunk in sorted(chunks.items(), key=lambda item: -len(item[1].blocks)):
        own = len(chunk.blocks) - len(prefix)
        padding += width - own
        if group and ((len(group) + 1) * width > limit or padding > limit * _PADDING_SHARE):
            yield group
            group = {}
        if not group:
            width, padding = own, 0
        group[row] = chunk
    yield group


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
