"""The life of a serving process: load, bind, serve until SIGTERM, drain."""

import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import anyio

import trpc

from .._engine.ranks import TorchrunRanks
from .life import WorkerLife

Worker = TypeVar("Worker", bound=WorkerLife)

DEFAULT_GRACE = 30.0
# Ctrl-C is to take under a second, even when a stalled client does not answer the goodbye.
_CLOSE_TIMEOUT = 0.4


async def serve_until_sigterm(
    server: trpc.Server,
    *,
    grace: float,
    on_ready: Callable[[trpc.Server], object] | None = None,
    on_drain: Callable[[], object] | None = None,
) -> None:
    """Return when the server has closed. SIGTERM gives running calls `grace` seconds to finish.

    `on_ready` is called once SIGTERM is safe to send. `on_drain` should end the streams that would
    never finish by themselves.
    """

    async def drain_on_sigterm() -> None:
        await anext(signals)
        if on_drain is not None:
            on_drain()
        server.shutdown_nowait(grace)
        await anext(signals)  # A second one ends the grace.
        server.shutdown_nowait()

    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        if on_ready is not None:
            on_ready(server)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(drain_on_sigterm)
            await server.wait_closed()
            tasks.cancel_scope.cancel()


async def serve_worker(
    worker: Worker,
    address: str,
    *,
    grace: float = DEFAULT_GRACE,
    beside: Callable[[Worker], AbstractAsyncContextManager[object]] | None = None,
    on_ready: Callable[[trpc.Server], object] | None = None,
    **serve_options: Any,
) -> None:
    """`beside(worker)` is entered after the load and left after the server has closed."""
    serve_options.setdefault("close_timeout", _CLOSE_TIMEOUT)
    await _check_address(address, serve_options)
    worker._owns_process = True
    async with worker:
        await worker._load()
        async with beside(worker) if beside else nullcontext():
            async with trpc.serve(worker._all_endpoints(), address, **serve_options) as server:
                worker._attach(server)
                await serve_until_sigterm(
                    server, grace=grace, on_ready=on_ready, on_drain=worker._drain
                )


async def _check_address(address: str, serve_options: dict[str, Any]) -> None:
    """A load can take minutes, so an address that trpc would refuse is reported before it."""
    trpc.serve({}, address, **serve_options)  # Never entered: this checks the form alone.
    if address.startswith("tcp://"):
        # On a free port: the real one may have clients waiting, or a predecessor that drains.
        async with trpc.serve({}, f"{address.rpartition(':')[0]}:0", **serve_options):
            pass


def run_rank(worker: WorkerLife, address: str, **options: Any) -> None:
    """Block for the life of this rank. Rank 0 runs `serve_worker` with `options`."""
    ranks = worker._ranks
    if isinstance(ranks, TorchrunRanks) and ranks.rank != 0:
        ranks.follow()
    else:
        anyio.run(partial(serve_worker, worker, address, **options))
