"""Input for the type checkers. Each line marked `wrong` must be reported, and no other."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack
from typing import assert_type

import trpc


class Episode:
    @trpc.endpoint
    def step(self, action: int) -> float:
        return action

    @trpc.session
    async def branch(self) -> AsyncIterator["Episode"]:
        yield self


class Envs:
    @trpc.session
    def open(self, name: str) -> Iterator[Episode]:
        yield Episode()

    @trpc.endpoint
    @trpc.session
    async def marked(self, seed: int = 0) -> AsyncIterator[Episode]:
        yield Episode()


async def remotely(address: str, stack: AsyncExitStack) -> None:
    async with trpc.connect(address, Envs) as envs:
        async with envs.open("a") as episode, episode.branch() as branch:
            assert_type(await episode.step(1), float)
            assert_type(await branch.step(1), float)
            await episode.step("1")  # wrong: an argument's type
            await episode.stop()  # wrong: a misspelt method
        async with envs.marked(seed=1) as episode:
            assert_type(await episode.step(1), float)
        assert_type(await stack.enter_async_context(envs.open("a")), type[Episode])
        await envs.open("a")  # wrong: a session is entered
        await envs.marked()  # wrong: a session is entered
        envs.open(1)  # wrong: an argument's type


def blocking(address: str, stack: ExitStack) -> None:
    with trpc.connect(address, Envs) as envs, envs.marked() as episode:
        assert_type(episode.step(1).remote(), float)
        assert_type(stack.enter_context(envs.open("a")), type[Episode])


async def locally(envs: Envs) -> None:
    with envs.open("a") as episode:
        assert_type(episode.step(1), float)
    async with envs.marked() as episode:
        assert_type(episode, Episode)
