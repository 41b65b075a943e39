"""What one step computes: all that the model runner, on any rank, needs to know."""

from itertools import islice
from typing import NamedTuple


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: list[int]
    start: int  # The position of the first of them.
    blocks: list[int]  # The sequence's blocks, up to the one that takes the last of them.
    wants_logits: bool

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


def flatten(batch: list[Chunk]) -> list[int]:
    """The batch as plain integers, which a collective can carry."""
    numbers = [len(batch)]
    for token_ids, start, blocks, wants_logits in batch:
        numbers += [start, int(wants_logits), len(token_ids), len(blocks), *token_ids, *blocks]
    return numbers


def unflatten(numbers: list[int]) -> list[Chunk]:
    rest = iter(numbers)
    batch = []
    for _ in range(next(rest)):
        start, wants_logits, num_tokens, num_blocks = islice(rest, 4)
        token_ids, blocks = list(islice(rest, num_tokens)), list(islice(rest, num_blocks))
        batch.append(Chunk(token_ids, start, blocks, bool(wants_logits)))
    return batch
