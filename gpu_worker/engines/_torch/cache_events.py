"""The log of what entered and left the prefix cache, in the form that the worker publishes."""

from collections.abc import Collection
from typing import Any, NamedTuple


class CachedBlock(NamedTuple):
    hash: int
    parent_hash: int | None
    token_ids: tuple[int, ...]


class CacheEvents:
    """Changes wait here until they are taken. Too many of them give way to a snapshot.

    `cached` is a live view of the cache's content, parents before their children.
    """

    def __init__(self, num_blocks: int, cached: Collection[CachedBlock]) -> None:
        self._num_blocks = num_blocks
        self._cached = cached
        # One step can replace every block, and a reader who keeps up should never see a reset.
        self._limit = 4 * num_blocks
        self._changes: list[tuple[bool, CachedBlock]] = []
        self._snapshot_due = True
        self._next_id = 0

    def stored(self, block: CachedBlock) -> None:
        self._note(True, block)

    def removed(self, block: CachedBlock) -> None:
        self._note(False, block)

    def start_over(self) -> None:
        """Readers are next told to forget all, and then what the cache holds."""
        self._changes.clear()
        self._snapshot_due = True

    def take(self) -> list[dict[str, Any]]:
        changes, self._changes = self._changes, []
        records: list[dict[str, Any]] = []
        if self._snapshot_due:
            self._snapshot_due = False
            records.append({"type": "created", "num_blocks_per_cache_level": [self._num_blocks]})
            changes = [(True, block) for block in self._cached]
        for is_stored, block in changes:
            (_add_stored if is_stored else _add_removed)(records, block)
        first_id = self._next_id
        self._next_id += len(records)
        return [{"event_id": id, "data": data} for id, data in enumerate(records, first_id)]

    def _note(self, is_stored: bool, block: CachedBlock) -> None:
        if len(self._changes) >= self._limit:
            self.start_over()
        if not self._snapshot_due:
            self._changes.append((is_stored, block))


def _add_stored(records: list[dict[str, Any]], block: CachedBlock) -> None:
    continues_chain = (
        records
        and records[-1]["type"] == "stored"
        and records[-1]["blocks"][-1]["block_hash"] == block.parent_hash
    )
    if not continues_chain:
        records.append({"type": "stored", "parent_hash": block.parent_hash, "blocks": []})
    tokens = [{"token_id": token_id} for token_id in block.token_ids]
    records[-1]["blocks"].append({"block_hash": block.hash, "tokens": tokens})


def _add_removed(records: list[dict[str, Any]], block: CachedBlock) -> None:
    if not records or records[-1]["type"] != "removed":
        records.append({"type": "removed", "block_hashes": []})
    records[-1]["block_hashes"].append(block.hash)
