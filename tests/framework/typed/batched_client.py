"""Input for the type checkers. Each line marked `wrong` must be reported, and no other."""

from typing import assert_type

import trpc


class Embedder:
    @trpc.batched(max_size=8)
    def embed(self, texts: list[str]) -> list[bytes]:
        return [text.encode() for text in texts]

    @trpc.batched()
    async def repeat(self, texts: list[str], counts: list[int]) -> list[str | Exception]:
        return [text * count for text, count in zip(texts, counts, strict=True)]

    @trpc.endpoint
    @trpc.batched()
    def length(self, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]


@trpc.batched()
def add(a: list[int], b: list[float]) -> list[float]:
    return [x + y for x, y in zip(a, b, strict=True)]


async def calls(address: str) -> None:
    assert_type(await Embedder().embed("a"), bytes)
    assert_type(await add(1, 2.0), float)
    async with trpc.connect(address, Embedder) as embedder:
        assert_type(await embedder.embed("a"), bytes)
        assert_type(await embedder.embed("a").remote_async(timeout=1), bytes)
        assert_type(await embedder.repeat("a", 2), str)
        assert_type(await embedder.length("a"), int)
        await embedder.embed(["a"])  # wrong: a caller sends one item
        await embedder.repeat("a")  # wrong: an argument is missing
