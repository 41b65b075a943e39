"""Prometheus metrics for calls and streams. It needs the extra `prometheus`."""

import functools
import threading
from collections.abc import Awaitable, Callable
from typing import Any

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "trpc.prometheus needs prometheus-client; install trpc with its extra `prometheus`",
        name=error.name,
    ) from error

from ._codec.tags import type_name
from ._middleware import Request

__all__ = ["Metrics"]

# From a small call on one host to a long generation. The library's own buckets start at 5 ms.
_BUCKETS = (0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 25, 100)
_LABELS = ("side", "method")


class _Collectors:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.calls = Counter("trpc_calls", "Calls that have started.", _LABELS, registry=registry)
        self.errors = Counter(
            "trpc_errors", "Calls that have failed.", (*_LABELS, "error"), registry=registry
        )
        self.cancellations = Counter(
            "trpc_cancellations", "Calls that were cancelled.", _LABELS, registry=registry
        )
        self.in_flight = Gauge(
            "trpc_calls_in_flight",
            "Calls that have started and not ended.",
            _LABELS,
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.seconds = Histogram(
            "trpc_call_seconds",
            "How long calls took.",
            _LABELS,
            registry=registry,
            buckets=_BUCKETS,
        )


# A registry takes each name once, so all the middleware of one registry shares its collectors.
_collectors_of = functools.cache(_Collectors)
_lock = threading.Lock()


class Metrics:
    """Middleware for either side: calls, errors, latency and calls in flight, by method.

    A stream counts as one call, from its start to its end. The registry defaults to
    prometheus-client's global one.
    """

    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        with _lock:
            self._collectors = _collectors_of(REGISTRY if registry is None else registry)

    async def __call__(self, request: Request, proceed: Callable[[], Awaitable[Any]]) -> Any:
        collectors, labels = self._collectors, (request.side, request.method)
        collectors.calls.labels(*labels).inc()
        with (
            collectors.in_flight.labels(*labels).track_inprogress(),
            collectors.seconds.labels(*labels).time(),
        ):
            try:
                return await proceed()
            except Exception as error:
                collectors.errors.labels(*labels, type_name(type(error))).inc()
                raise
            except BaseException:
                # No error: to leave a stream early is an ordinary way to end it.
                collectors.cancellations.labels(*labels).inc()
                raise
