"""Input for the type checkers. Each line marked `wrong` must be reported, and no other."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, assert_type

import trpc


@trpc.register
@dataclass
class Point:
    x: int


class Counter:
    @trpc.endpoint
    async def add(self, a: int, b: int = 1, *, timeout: str = "") -> int:
        return a + b

    @trpc.endpoint
    def name(self, point: Point) -> str:
        return str(point.x)

    @trpc.endpoint
    def evens(self) -> list[int]:
        return [0, 2]

    @trpc.endpoint
    async def up_to(self, n: int) -> AsyncIterator[int]:
        for i in range(n):
            yield i

    @trpc.endpoint
    def words(self) -> Iterator[str]:
        yield "a"

    @trpc.endpoint
    async def total(self, numbers: AsyncIterable[int]) -> int:
        return sum([number async for number in numbers])


class Uploads:
    @trpc.endpoint
    async def as_stream(self, numbers: trpc.Stream[int], scale: int = 1) -> int:
        numbers.close()
        return scale

    @trpc.endpoint
    async def as_iterator(self, name: str, numbers: AsyncIterator[int]) -> AsyncIterator[str]:
        yield name * await anext(numbers)

    @trpc.endpoint
    def in_a_thread(self, name: str, scale: int, numbers: Iterator[int]) -> int:
        return scale * sum(numbers)


async def upload(address: str, counter: type[Counter], numbers: AsyncIterator[int]) -> None:
    async with trpc.connect(address, Uploads) as uploads:
        for source in (numbers, counter.up_to(3), counter.up_to(3).remote_streaming()):
            assert_type(await uploads.as_stream(source, scale=2), int)
            assert_type(uploads.as_iterator("a", source), trpc.StreamCall[str])
            assert_type(await uploads.in_a_thread("a", 2, source), int)
        assert_type(uploads.as_iterator(name="a", numbers=numbers), trpc.StreamCall[str])
        await uploads.as_stream(counter.words())  # wrong: the items of a stream
        await uploads.as_stream(numbers, scale="2")  # wrong: an argument after a stream
        await uploads.in_a_thread(1, 2, numbers)  # wrong: an argument before a stream
        await uploads.as_stream([1, 2])  # wrong: a list is no stream
    assert_type(Uploads().in_a_thread("a", 2, numbers=iter([1])), int)


async def log(request: trpc.Request, proceed: Callable[[], Awaitable[Any]]) -> Any:
    return await proceed()


async def right(address: str) -> None:
    async with trpc.connect(address, Counter, middleware=[log], max_in_flight=8) as counter:
        assert_type(await counter.add(1, b=2, timeout="a parameter"), int)
        assert_type(await counter.add(1).remote_async(timeout=1.0), int)
        assert_type(await counter.add(1).remote_async(need_response=False), int | None)
        assert_type(await counter.name(Point(1)), str)
        assert_type(await counter.evens(), list[int])
        assert_type(await counter.total(counter.up_to(3)), int)
        async for number in counter.up_to(3):
            assert_type(number, int)
        async with counter.words() as words:
            assert_type(await anext(words), str)
        assert_type(counter.words().remote_streaming(timeout=1), trpc.Stream[str])
        await trpc.connection(counter).wait_ready()
    async with trpc.connect(address) as untyped:
        await untyped.anything(1, at="all")
    async with trpc.spawn(Counter, service=Counter) as child:
        assert_type(await child.add(1), int)
        await child.ad(1)  # wrong: a misspelt method of a child


async def local(counter: Counter) -> None:
    assert_type(await counter.add(1), int)
    assert_type(counter.name(Point(1)), str)
    assert_type(next(counter.words()), str)
    assert_type(await anext(counter.up_to(1)), int)


async def mistaken(address: str) -> None:
    async with trpc.connect(address, Counter) as counter:
        await counter.add("1")  # wrong: an argument's type
        await counter.add()  # wrong: an argument is missing
        await counter.add(1, c=2)  # wrong: no such keyword
        await counter.name(Point("1"))  # wrong: a registered class keeps its own checks
        await counter.total(counter.words())  # wrong: the items of a stream as an argument
        await counter.ad(1)  # wrong: a misspelt method
        len(await counter.add(1))  # wrong: the result's type
        abs(await counter.name(Point(1)))  # wrong: a plain method's result
        len(await counter.add(1).remote_async())  # wrong: the result, through a verb
        await counter.add(1).remote_async(timeot=1)  # wrong: a verb's option
        await counter.up_to(3)  # wrong: a stream is not awaited
        aiter(counter.add(1))  # wrong: a call is not iterated
        async for number in counter.up_to(3):
            len(number)  # wrong: an item's type
        async for word in counter.words().remote_streaming():
            abs(word)  # wrong: an item's type, through a verb
    trpc.serve(Counter(), address, num_worker=1)  # wrong: a misspelt option
    trpc.serve(Counter(), address, num_workers="1")  # wrong: an option's type
