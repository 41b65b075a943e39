"""Input for the type checkers. Each line marked `wrong` must be reported, and no other."""

from collections.abc import AsyncIterator
from typing import assert_type

import trpc


class Parser:
    @trpc.endpoint
    def parse(self, line: str) -> int:
        return int(line)


async def halve(number: int) -> float:
    return number / 2


def plain(number: int) -> float:
    return number / 2


async def pipeline(lines: AsyncIterator[str]) -> None:
    async with trpc.pool(Parser, 2, service=Parser) as parser:
        async with trpc.map(parser.parse, lines) as numbers, trpc.map(halve, numbers) as halves:
            assert_type(numbers, trpc.MapResults[int])
            assert_type(await anext(halves), float)
        async with trpc.map(parser.parse, ["1"], return_exceptions=True) as outcomes:
            assert_type(await anext(outcomes), int | Exception)


def script(lines: list[str]) -> None:
    with trpc.map(halve, range(3), limit=2, ordered=False) as halves:
        assert_type(list(halves), list[float])
    trpc.map(halve, lines)  # wrong: the type of the items
    trpc.map(plain, [1])  # wrong: not async
    list(trpc.map(halve, [1]))  # wrong: the block is not entered
