"""Input for the type checkers. Each line marked `wrong` must be reported, and no other."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, assert_type

import trpc


class Counter:
    @trpc.endpoint
    def add(self, a: int, b: int = 1) -> int:
        return a + b

    @trpc.endpoint
    def words(self) -> Iterator[str]:
        yield "a"


class OwnClient(trpc.RPCClient):
    pass


def close(client: trpc.RPCClient) -> None:
    client.close()


def typed(address: str, stack: ExitStack) -> None:
    with trpc.connect(address, Counter) as counter:
        assert_type(counter.add(1).remote(timeout=1), int)
        assert_type(counter.add(1).remote(need_response=False), int | None)
        assert_type(counter.add(1).remote_future(), Future[int])
        assert_type(list(counter.words()), list[str])
        counter.add("1").remote()  # wrong: an argument's type
        counter.words().remote()  # wrong: a stream is iterated
        list(counter.add(1))  # wrong: a call is not iterated
    with trpc.RPCClient(address, service=Counter) as counter:
        assert_type(counter.add(1).remote(), int)
        counter.ad(1).remote()  # wrong: a misspelt method
    close(trpc.RPCClient(address, service=Counter))
    with trpc.spawn(Counter, service=Counter) as child:
        assert_type(child.add(1).remote(), int)
    with trpc.pool(Counter, 2, service=Counter) as pool, trpc.map(pool.add, [1]) as sums:
        assert_type(next(sums), int)
    assert_type(stack.enter_context(trpc.connect(address, Counter)).add(1).remote(), int)


def untyped(address: str, stack: ExitStack) -> None:
    with trpc.connect(address) as first, trpc.RPCClient(address) as second:
        assert_type(first, trpc.RPCClient)
        assert_type(second, trpc.RPCClient)
    with OwnClient(address) as own, trpc.testing.joined(Counter()) as joined:
        assert_type(own, OwnClient)
        assert_type(joined, trpc.RPCClient)
    close(stack.enter_context(trpc.spawn(Counter)))
    close(stack.enter_context(trpc.RPCClient(address)))


def operations(pool: trpc.RPCClient, child: trpc.Spawned[trpc.Client]) -> None:
    trpc.members(pool).resize(size=3).remote(timeout=10)
    assert_type(child.stop().remote(), int)
    assert_type(asyncio.run(child.wait()), int)
    assert_type(trpc.connection(pool).describe().remote(), dict[str, Any])
    trpc.members(pool).resize("3").remote()  # wrong: an argument's type
    trpc.connection(pool).describe()["methods"]  # wrong: the call is not its result
