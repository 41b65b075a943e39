"""Input for the type checkers. Each line marked `wrong` must be reported, and no other."""

from typing import assert_type

import trpc


class Counter:
    @trpc.endpoint
    def add(self, a: int, b: int) -> int:
        return a + b


async def calls() -> None:
    async with trpc.pool(Counter, 2, service=Counter, env=lambda i: {"I": str(i)}) as pool:
        assert_type(await pool.add(1, 2), int)
        await pool.ad(1, 2)  # wrong: a misspelt method
        members = trpc.members(pool)
        await members.resize(3)
        assert_type(members[0], trpc.Member)
        assert_type([member.restarts for member in members], list[int])
    async with trpc.pool(["tcp://127.0.0.1:5555"], service=Counter) as remote:
        assert_type(await remote.add(1, 2), int)
    async with trpc.group(Counter, 2, service=Counter) as ranks:
        await ranks.add(trpc.each([1, 2]), 3)
        await ranks.add(trpc.each(["1", "2"]), 3)  # wrong: the type of each rank's value
    async with trpc.group(Counter, 2) as untyped:
        assert_type(untyped, trpc.Client)
    with trpc.pool(Counter, 2) as blocking:
        assert_type(blocking, trpc.RPCClient)
    trpc.group(Counter)  # wrong: no size
