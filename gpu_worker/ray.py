"""Workers on a Ray cluster: trpc's pool places and replaces them, and a router follows the pool.

Needs the extra `ray`.
"""

import contextlib
import logging
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import Any

import trpc
import trpc.ray

from ._engine.source import DEFAULT_MODEL, Model, checked_model
from ._router.router import Router, route
from ._tasks import background
from ._worker.service import RpcWorker

__all__ = ["launch"]

_logger = logging.getLogger("gpu_worker")

_POOL = "the workers"
# The pool gives each life of a worker an actor of its own, which ends with the block.
_IGNORED_ACTOR_OPTIONS = ("name", "lifetime", "max_concurrency")


@contextlib.asynccontextmanager
async def launch(
    model: Model = DEFAULT_MODEL,
    *,
    workers: int,
    gpus_per_worker: float | None = None,
    key: bytes | None = None,
    cache_weight: int | None = None,
    actor_options: Mapping[str, Any] | None = None,
    placement_timeout: float = 300.0,
    **options: Any,
) -> AsyncIterator[Router]:
    """Place `workers` of `RpcWorker(model, **options)`, and yield their router once all are loaded.

    Each gets `gpus_per_worker` (by default one per rank), and `key` (by default a random one).
    `actor_options` go to Ray, and `cache_weight` to the router. Leaving the block removes them all.
    """
    if not isinstance(workers, int) or workers < 1:
        raise ValueError(f"workers must be a whole number from 1 up, not {workers!r}")
    key = secrets.token_bytes(32) if key is None else key
    ranks = options.get("ranks", 1)
    actor = {"num_cpus": ranks, "num_gpus": ranks if gpus_per_worker is None else gpus_per_worker}
    actor |= actor_options or {}
    restart = actor.pop("max_restarts", -1) != 0
    for name in _IGNORED_ACTOR_OPTIONS:
        if actor.pop(name, None) is not None:
            _logger.warning("The actor option %r has no effect: the block owns its actors", name)
    pool = trpc.pool(
        _loaded_worker,
        workers,
        args=(checked_model(model), options),
        name=_POOL,
        key=key,
        restart=restart,
        place=trpc.ray.Cluster(placement_timeout=placement_timeout, **actor),
    )
    updates = options.get("allow_updates") is True
    async with contextlib.AsyncExitStack() as stack:
        members = trpc.members(await _start(stack, pool, workers))
        router = await stack.enter_async_context(
            route(cache_weight=cache_weight, allow_updates=updates, key=key)
        )
        followers = await stack.enter_async_context(background())
        for member in members:
            restarts, address = member.restarts, str(member.address)
            await member.client.setup_engine()
            await router.add_worker(address)
            followers.start_soon(_follow_replacements, members, member, restarts, address, router)
        yield router


@contextlib.asynccontextmanager
async def _loaded_worker(model: Model, options: Mapping[str, Any]) -> AsyncIterator[RpcWorker]:
    """A member's service. The load is part of its start, so the pool retries one that fails."""
    async with RpcWorker(model, **options) as worker:
        worker._owns_process = True
        await worker.setup_engine()
        yield worker


async def _start(stack: contextlib.AsyncExitStack, pool: Any, size: int) -> Any:
    """Enter the pool, and raise its errors in terms of workers."""
    try:
        return await stack.enter_async_context(pool)
    except trpc.RPCRemoteError as error:
        if error.cause is None:
            raise
        raise error.cause from error  # That has the traceback from the worker.
    except TimeoutError as error:
        problem = re.sub(
            rf"member (\d+) of {_POOL}", lambda at: f"worker {int(at[1]) + 1} of {size}", str(error)
        )
        raise TimeoutError(
            f"{problem}. Lower workers or gpus_per_worker (0 on a cluster without GPUs)"
        ) from None


async def _follow_replacements(
    members: trpc.Members, member: trpc.Member, restarts: int, address: str, router: Router
) -> None:
    def is_replaced() -> bool:
        return member.state == "ready" and member.restarts != restarts

    while True:
        await members.wait_until(is_replaced)
        restarts, new, client = member.restarts, str(member.address), member.client
        try:
            # Through its server, this offers the engine's endpoints and lets a fault end it.
            await client.setup_engine()
        except trpc.RPCError as error:
            _logger.error("The replacement for %s failed at once: %s", address, error)
            with contextlib.suppress(trpc.RPCError):  # If it is dead, it is replaced anyway.
                await client.shutdown()
        else:
            await router._replace_worker(address, new)
            address = new
