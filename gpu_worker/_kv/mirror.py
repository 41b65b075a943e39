"""The set of blocks that an engine has cached, rebuilt from its events alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# Keeps a list of a snapshot's events well below the size limit of a message.
_TOKENS_PER_EVENT = 512


class _Block(NamedTuple):
    parent_hash: int | None
    token_ids: tuple[int, ...]
    lora_id: int | None


class CacheMirror:
    """Events in, a snapshot out. Iteration gives the hashes of the cached blocks."""

    def __init__(self) -> None:
        self._created: dict[str, Any] = {"type": "created", "num_blocks_per_cache_level": []}
        self._blocks: dict[int, _Block] = {}

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, block_hash: object) -> bool:
        return block_hash in self._blocks

    def __iter__(self) -> Iterator[int]:
        return iter(self._blocks)

    def apply(self, event: Mapping[str, Any]) -> None:
        data = event["data"]
        match data["type"]:
            case "created":
                self._created = dict(data)
                self._blocks.clear()
            case "stored":
                parent_hash, lora_id = data["parent_hash"], data.get("lora_id")
                for block in data["blocks"]:
                    token_ids = tuple([token["token_id"] for token in block["tokens"]])
                    self._blocks[block["block_hash"]] = _Block(parent_hash, token_ids, lora_id)
                    parent_hash = block["block_hash"]
            case "removed":
                for block_hash in data["block_hashes"]:
                    self._blocks.pop(block_hash, None)

    def snapshot(self) -> list[dict[str, Any]]:
        """Events that take an empty mirror to this one's state, parents before children."""
        records = [self._created]
        last_hash, tokens_in_event = None, 0
        for block_hash, block in self._parents_first():
            tokens_in_event += len(block.token_ids)
            if (
                last_hash is None
                or block.parent_hash != last_hash
                or block.lora_id != records[-1].get("lora_id")
                or tokens_in_event > _TOKENS_PER_EVENT
            ):
                records.append({"type": "stored", "parent_hash": block.parent_hash, "blocks": []})
                if block.lora_id is not None:
                    records[-1]["lora_id"] = block.lora_id
                tokens_in_event = len(block.token_ids)
            tokens = [{"token_id": token_id} for token_id in block.token_ids]
            records[-1]["blocks"].append({"block_hash": block_hash, "tokens": tokens})
            last_hash = block_hash
        return [{"event_id": number, "data": data} for number, data in enumerate(records)]

    def _parents_first(self) -> Iterator[tuple[int, _Block]]:
        # The order of arrival will not do: a parent can be evicted and stored again.
        children: defaultdict[int | None, list[int]] = defaultdict(list)
        for block_hash, block in self._blocks.items():
            parent = block.parent_hash if block.parent_hash in self._blocks else None
            children[parent].append(block_hash)
        pending = children[None][::-1]
        while pending:
            block_hash = pending.pop()
            yield block_hash, self._blocks[block_hash]
            pending.extend(children.get(block_hash, ()))
