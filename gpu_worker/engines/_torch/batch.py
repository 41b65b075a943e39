"""What one step computes: all that the model runner, on any rank, needs to know."""

from itertools import accumulate, islice, pairwise
from typing import NamedTuple


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: list[int]
    start: int  # The position of the first of them.
    blocks: list[int]  # The sequence's blocks, up to the one that takes the last of them.
    logits: int  # How many of its tokens, counting from the last, need their logits.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


def rows_of(batch: list[Chunk]) -> list[range]:
    """Where each chunk's tokens are, when all are packed together."""
    ends = accumulate((len(chunk.token_ids) for chunk in batch), initial=0)
    return [range(*span) for span in pairwise(ends)]


def flatten(batch: list[Chunk]) -> list[int]:
    """The batch as plain integers, which a collective can carry."""
    numbers = [len(batch)]
    for token_ids, start, blocks, logits in batch:
        numbers += [start, int(logits), len(token_ids), len(blocks), *token_ids, *blocks]
    return numbers


def unflatten(numbers: list[int]) -> list[Chunk]:
    rest = iter(numbers)
    batch = []
    for _ in range(next(rest)):
        start, logits, num_tokens, num_blocks = islice(rest, 4)
        token_ids, blocks = list(islice(rest, num_tokens)), list(islice(rest, num_blocks))
        batch.append(Chunk(token_ids, start, blocks, logits))
    return batch
