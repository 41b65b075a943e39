"""Which workers hold which blocks."""

from collections.abc import Iterable


class BlockIndex:
    """For each block hash, the set of workers that hold it.

    Workers are numbered, and a set is an int with one bit per worker. Following a prompt then
    costs one look-up and one `&` per block, however many workers share it. Hashes are chained, so
    a flat table does the work of a prefix tree.
    """

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, worker: int, hashes: Iterable[int]) -> None:
        holders, bit = self._holders, 1 << worker
        for block_hash in hashes:
            # Most blocks have one holder, and these all share one int.
            holders[block_hash] = holders[block_hash] | bit if block_hash in holders else bit

    def discard(self, worker: int, hashes: Iterable[int]) -> None:
        holders, others = self._holders, ~(1 << worker)
        for block_hash in hashes:
            if rest := holders.get(block_hash, 0) & others:
                holders[block_hash] = rest
            else:
                holders.pop(block_hash, None)

    def matches(self, hashes: Iterable[int], among: int) -> list[int]:
        """Item `n` is the set of workers that hold the first `n` hashes. None is empty."""
        found, holders_of = [among], self._holders.get
        for block_hash in hashes:
            if not (among := among & holders_of(block_hash, 0)):
                break
            found.append(among)
        return found
