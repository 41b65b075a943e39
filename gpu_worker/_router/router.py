"""A service with a worker's `generate`, in front of many workers of one model."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import anyio

import trpc

from .._kv.hashes import block_hashes
from .._tasks import background
from .._types import Delta
from .._worker.prompts import Prompt
from .attempts import Attempts
from .balancer import Balancer
from .link import Link
from .membership import Membership

# Once one worker is ready, how long a starting router waits for those that have not answered.
_STRAGGLER_SECONDS = 2.0


@contextlib.asynccontextmanager
async def route(
    workers: Iterable[str] = (),
    *,
    cache_weight: int = 1,
    max_migrations: int = 3,
    **connect_options: Any,
) -> AsyncIterator["Router"]:
    """Connect to `workers`, and yield a `Router` that knows what they hold.

    Call its methods directly, or hand it to `trpc.serve`. `connect_options`, such as `key`, go to
    `trpc.connect`. A cached block outweighs `cache_weight` blocks of a worker's other work. A
    request under which more than `max_migrations` workers die is failed, in case it is the cause.
    """
    if isinstance(workers, str):
        raise TypeError(f"workers must be a list of addresses: write [{workers!r}]")
    if not isinstance(cache_weight, int) or cache_weight < 1:
        raise ValueError(f"cache_weight must be a whole number from 1 up, not {cache_weight!r}")
    if max_migrations < 0:
        raise ValueError(f"max_migrations must be 0 or more, not {max_migrations}")
    async with background() as tasks:
        members = Membership(tasks, Balancer(cache_weight), connect_options)
        if links := [members.join(address) for address in workers]:
            await _wait_for_first_workers(members, links)
        yield Router(members, max_migrations)


class Router:
    """Sends each request where it costs least, and moves it on if that worker dies.

    Made by `route`. All that it knows comes from the workers, so several can run at once.
    """

    def __init__(self, members: Membership, max_migrations: int) -> None:
        self._members = members
        self._max_migrations = max_migrations
        self._draining = False

    @trpc.endpoint
    async def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        cache_salt: str | None = None,
        resume_token_ids: Sequence[int] = (),
    ) -> AsyncIterator[Delta]:
        """Stream an answer, as a worker's `generate` does. A worker's death does not show."""
        options = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
            "stop": stop,
            "ignore_eos": ignore_eos,
            "cache_salt": cache_salt,
        }
        token_ids = list(prompt) if _is_token_ids(prompt) else await self.tokenize(prompt)
        output = list(resume_token_ids)
        cached_tokens = None
        attempts = Attempts(self._members, self._max_migrations)
        while True:
            known = token_ids + output
            with attempts.book(self._hashes(known, cache_salt), len(known)) as (client, booking):
                call = client.generate(token_ids, resume_token_ids=list(output), **options)
                async with call.remote_streaming() as deltas:
                    async for delta in deltas:
                        attempts.progressed()
                        booking.advance(len(delta.token_ids))
                        output += delta.token_ids
                        if cached_tokens is None:
                            cached_tokens = delta.cached_tokens
                        elif delta.cached_tokens != cached_tokens:
                            delta = replace(delta, cached_tokens=cached_tokens)
                        if delta.finish_reason is not None:
                            break
                        yield delta
                    else:
                        continue
                # Off the books first: the caller's next request may follow at once.
                break
        yield delta

    @trpc.endpoint
    async def tokenize(self, prompt: Prompt) -> list[int]:
        """Token ids as `generate` would make them, from the least busy worker."""
        attempts = Attempts(self._members, self._max_migrations)
        while True:
            with attempts.borrow() as client:
                token_ids: list[int] = await client.tokenize(prompt)
                return token_ids

    @trpc.endpoint
    async def info(self) -> dict[str, Any]:
        """The workers' `info`, and under `workers` how many are ready."""
        ready = sum(link.state == "ready" for link in self._members.links.values())
        return {**self._members.info, "workers": ready}

    @trpc.endpoint
    async def health(self) -> None:
        """Fail, with the reasons, when no worker is ready."""
        if not any(account.available for account in self._members.connected):
            raise ConnectionError(self._members.why_none_serves())

    @trpc.endpoint
    async def add_worker(self, address: str) -> None:
        """Add a worker, and return once it takes requests. If it cannot, it is not added."""
        if not isinstance(address, str):
            raise TypeError(f"a worker's address is a string, not {address!r}")
        while (old := self._members.links.get(address)) and old.leaving:
            await old.gone.wait()
        link = self._members.join(address)
        try:
            await self._wait_ready(link)
        except BaseException:
            if link is not old:
                link.leave(grace=0)
                with anyio.CancelScope(shield=True):
                    await link.gone.wait()
            raise

    @trpc.endpoint
    async def remove_worker(self, address: str, *, grace: float | None = None) -> None:
        """Send a worker no more requests, and return once it has none of this router's.

        Its streams may run to their end, or for `grace` seconds; then they move to other workers.
        """
        if address not in self._members.links:
            raise ValueError(f"the router has no worker at {address!r}; fetch_workers lists them")
        if grace is not None and not grace >= 0:
            raise ValueError(f"grace must be None, or 0 or more seconds, not {grace!r}")
        link = self._members.links[address]
        link.leave(grace)
        await link.gone.wait()

    @trpc.endpoint
    async def fetch_workers(self) -> list[dict[str, Any]]:
        """Each worker's address, state and load, as this router sees them."""
        return [link.describe() for link in self._members.links.values()]

    @trpc.endpoint
    async def fetch_workers_loop_async(
        self, min_interval: float = 0.25
    ) -> AsyncIterator[list[dict[str, Any]]]:
        """`fetch_workers` now and after each change, at most once in `min_interval` seconds."""
        members, seen = self._members, -1

        def changed() -> bool:
            return members.changes != seen or self._draining

        while True:
            await members.wait_for(changed)
            if self._draining:
                return
            seen = members.changes
            yield await self.fetch_workers()
            await anyio.sleep(min_interval)

    def _drain(self) -> None:
        """End the endless streams, so that they hold up no exit."""
        self._draining = True
        self._members.notify()

    async def _replace_worker(self, old: str, new: str) -> None:
        """For a supervisor that knows `old` is dead. `new` is tried for as long as it takes."""
        if old in self._members.links:
            await self.remove_worker(old, grace=0)
        self._members.join(new)

    async def _wait_ready(self, link: Link) -> None:
        earlier = link.problem
        await self._members.wait_for(
            lambda: link.state == "ready" or link.leaving or link.problem is not earlier
        )
        if link.state != "ready":
            raise link.problem or ConnectionError(f"{link.address} left again while it joined")

    def _hashes(self, token_ids: list[int], cache_salt: str | None) -> list[int]:
        if cache_salt is not None and not isinstance(cache_salt, str):
            raise TypeError(f"cache_salt must be a string or None, not {cache_salt!r}")
        return block_hashes(token_ids, self._members.block_size, cache_salt)


def _is_token_ids(prompt: object) -> TypeGuard[Sequence[int]]:
    return isinstance(prompt, list | tuple) and set(map(type, prompt)) == {int}


async def _wait_for_first_workers(members: Membership, links: list[Link]) -> None:
    """Fail on a mistake, or if no worker answers. One that is only absent may join later."""

    def mistakes() -> list[Exception]:
        kinds = trpc.RPCAuthError, trpc.RPCMethodNotFound, ValueError, TypeError
        return [link.problem for link in links if isinstance(link.problem, kinds)]

    def settled() -> bool:
        return bool(mistakes()) or all(link.state != "joining" for link in links)

    await members.wait_for(lambda: settled() or any(link.state == "ready" for link in links))
    await members.wait_for(settled, _STRAGGLER_SECONDS)
    if found := mistakes():
        raise found[0]
    if all(link.state == "down" for link in links):
        raise ConnectionError(members.why_none_serves())
