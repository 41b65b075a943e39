"""A worker's figures as Prometheus text, under vLLM's names, so that its dashboards work."""

import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from typing import Any

import anyio
import anyio.abc
import anyio.to_thread
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, MetricsHandler

from .._tasks import background
from .._worker.requests import Progress
from .listening import host_and_port, listen_tcp
from .load import Load
from .records import Record

logger = logging.getLogger("gpu_worker")

_SECONDS = [
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
]
_SCRAPES_AT_ONCE = 16
_SILENT_SCRAPER_SECONDS = 5


class Metrics:
    """The figures of one model's worker."""

    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self._model_name = model_name
        self._preemptions_counted = 0

        def figure(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            family = kind(
                f"vllm:{name}", meaning, ["model_name"], registry=self.registry, **options
            )
            return family.labels(model_name)

        def seconds(name: str, meaning: str) -> Any:
            return figure(Histogram, f"{name}_seconds", meaning, buckets=_SECONDS)

        self._running = figure(Gauge, "num_requests_running", "Requests in the batch, and calls.")
        self._waiting = figure(Gauge, "num_requests_waiting", "Requests queued or paused.")
        self._usage = figure(Gauge, "kv_cache_usage_perc", "Share of blocks in use, from 0 to 1.")
        self._prompt = figure(Counter, "prompt_tokens", "Prompt tokens of requests that began.")
        self._generated = figure(Counter, "generation_tokens", "Tokens generated.")
        self._queries = figure(Counter, "prefix_cache_queries", "Tokens looked up in the cache.")
        self._hits = figure(Counter, "prefix_cache_hits", "Tokens found in the cache.")
        self._preemptions = figure(
            Counter, "num_preemptions", "Requests paused for lack of blocks."
        )
        self._first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self._between_tokens = seconds("inter_token_latency", "From one token to the next.")
        self._whole_request = seconds("e2e_request_latency", "From arrival to the last token.")
        self._calls = Histogram(
            "gpu_worker:call_duration_seconds",
            "Calls of the engine's own endpoints, from arrival to their end.",
            ["model_name", "method"],
            registry=self.registry,
            buckets=_SECONDS,
        )

    def observe_call(self, method: str, seconds: float) -> None:
        self._calls.labels(self._model_name, method).observe(seconds)

    def observe(self, progress: Progress) -> None:
        self._generated.inc(progress.new_tokens)
        if progress.first and progress.new_tokens:
            self._prompt.inc(progress.prompt_tokens)
            self._queries.inc(progress.prompt_tokens)
            self._hits.inc(progress.cached_tokens)
            self._first_token.observe(progress.since_previous)
        elif progress.new_tokens:
            self._between_tokens.observe(progress.since_previous)
        if progress.finish_reason in ("stop", "length"):
            self._whole_request.observe(progress.since_arrival)

    def update(self, stats: Record) -> None:
        load = Load.from_stats(stats)
        self._running.set(load.request_active_slots)
        self._waiting.set(load.num_requests_waiting)
        self._usage.set(load.gpu_cache_usage_perc)
        if (new := stats.get("numPreemptions", 0) - self._preemptions_counted) > 0:
            self._preemptions.inc(new)
            self._preemptions_counted += new


class _Handler(MetricsHandler):
    def do_GET(self) -> None:
        try:
            super().do_GET()
        except ValueError:  # It would end the worker.
            self.send_error(400, "The request's target or headers cannot be read")


@contextlib.asynccontextmanager
async def serve_metrics(registry: CollectorRegistry, address: str) -> AsyncIterator[str]:
    """Answer scrapes on `HOST:PORT`, and yield that with the real port.

    prometheus-client speaks the HTTP. Its own server is a detached thread that polls, so the
    sockets and threads are ours.
    """
    handler = _Handler.factory(registry)
    slots = anyio.Semaphore(_SCRAPES_AT_ONCE)

    def answer(connection: socket.socket, peer: object) -> None:
        try:
            handler(connection, peer, None)
        except OSError as error:
            logger.debug("The scraper at %s hung up: %s", peer, error)

    async def scrape(connection: socket.socket, peer: object) -> None:
        with connection:
            async with background() as tasks:
                await tasks.start(_hang_up_when_cancelled, connection)
                await anyio.to_thread.run_sync(answer, connection, peer)
        slots.release()

    async def accept(listener: socket.socket) -> None:
        while True:
            await slots.acquire()
            await anyio.wait_readable(listener)
            try:
                connection, peer = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):  # It left before we got to it.
                slots.release()
            else:
                connection.settimeout(_SILENT_SCRAPER_SECONDS)
                tasks.start_soon(scrape, connection, peer)

    with listen_tcp(address, "metrics") as listener:
        listener.setblocking(False)
        async with background() as tasks:
            tasks.start_soon(accept, listener)
            yield host_and_port(listener)


async def _hang_up_when_cancelled(
    connection: socket.socket, *, task_status: anyio.abc.TaskStatus[None]
) -> None:
    """A thread cannot be cancelled, but this wakes one that waits for a silent scraper."""
    task_status.started()
    try:
        await anyio.sleep_forever()
    finally:
        with contextlib.suppress(OSError):  # The scraper hung up first.
            connection.shutdown(socket.SHUT_RDWR)
