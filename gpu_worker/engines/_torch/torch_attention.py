"""Attention with torch's own kernels, which need each layer's blocks gathered first.

A prompt's chunk attends on its own. Sequences that add one token attend in groups of similar
length. On the CPU, a prefix that a group shares is read once for all its members.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .._device import upload
from .attention import PagedAttention
from .batch import Chunk, rows_of
from .kv_memory import KVMemory

# A shorter prefix is cheaper to read again than to treat apart.
_MIN_SHARED_TOKENS = 64
# The most that one group reads: about a CPU's last cache, and on a GPU a bound on memory.
_GROUP_BYTES = {"cpu": 8 << 20}
_DEFAULT_GROUP_BYTES = 128 << 20
# The padding that costs as much as the calls for one more group.
_PADDING_SHARE = 1 / 8


class TorchAttention(PagedAttention):
    name = "torch"

    def __init__(self, memory: KVMemory, batch: list[Chunk]) -> None:
        super().__init__(memory, batch)
        size = memory.block_size
        # The blocks that this step begins and leaves partly empty.
        memory.clear([c.blocks[-1] for c in batch if 0 < c.end % size <= len(c.token_ids)])
        self._parts: list[_Part] = []
        singles: dict[int, Chunk] = {}
        for rows, chunk in zip(rows_of(batch), batch, strict=True):
            if len(rows) == 1:
                singles[rows.start] = chunk
            else:
                self._parts.append(_Prefill(memory, rows, chunk))
        if singles:
            # A GPU's fused kernel is far faster than the float32 that a shared prefix needs.
            families = _by_prefix(singles, size) if memory.device.type == "cpu" else [([], singles)]
            for prefix, members in families:
                self._parts += [
                    _Decode(memory, prefix, group) for group in _by_length(members, prefix, memory)
                ]

    def _attend(self, layer: int, queries: Tensor, scale: float, window: int | None) -> Tensor:
        # Query heads are grouped under the key head that they share.
        grouped = torch.unflatten(queries, 1, (self._memory.shape.heads, -1))
        if len(self._parts) == 1 and isinstance(self._parts[0].rows, slice):
            return self._parts[0].attend(layer, grouped, scale, window).flatten(1, 2)
        output = grouped.new_empty(grouped.shape)
        for part in self._parts:
            output[part.rows] = part.attend(layer, grouped[part.rows], scale, window)
        return output.flatten(1, 2)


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
            queries = upload(self._positions, self._memory.device)[:, None]
            hidden = keys > queries
            if window is not None:
                hidden |= keys <= queries - window
            mask = torch.zeros_like(hidden, dtype=self._memory.shape.dtype)
            self._masks[window] = mask.masked_fill_(hidden, -math.inf)
        return self._masks[window]


class _Prefill(_Part):
    def __init__(self, memory: KVMemory, rows: range, chunk: Chunk) -> None:
        super().__init__(
            memory,
            slice(rows.start, rows.stop),
            list(range(chunk.start, chunk.end)),
            len(chunk.blocks) * memory.block_size,
        )
        self._location = memory.locate(chunk.blocks)

    def attend(self, layer: int, queries: Tensor, scale: float, window: int | None) -> Tensor:
        # The queries of one key head go along the batch. Were keys repeated along the heads, with
        # a stride of 0, CUDA's memory-efficient kernel would give a last tile of one query the
        # mask of the first (pytorch issue 191937).
        keys, values = (
            part.expand(queries.shape[2], -1, -1, -1)
            for part in self._memory.read(layer, self._location)
        )
        return scaled_dot_product_attention(
            queries.permute(2, 1, 0, 3), keys, values, self._mask(window), scale=scale
        ).permute(2, 1, 0, 3)


class _Decode(_Part):
    def __init__(self, memory: KVMemory, prefix: list[int], members: dict[int, Chunk]) -> None:
        width = max(len(chunk.blocks) for chunk in members.values())
        rows = list(members)
        adjacent = rows == list(range(rows[0], rows[0] + len(rows)))
        super().__init__(
            memory,
            slice(rows[0], rows[0] + len(rows)) if adjacent else upload(rows, memory.device),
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
            yield dict(sorted(group.items()))
            group = {}
        if not group:
            width, padding = own, 0
        group[row] = chunk
    yield dict(sorted(group.items()))
