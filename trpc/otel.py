"""OpenTelemetry spans for calls and streams. It needs the extra `otel`."""

from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

try:
    from opentelemetry import context, propagate, trace
    from opentelemetry.propagators.textmap import TextMapPropagator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "trpc.otel needs opentelemetry-api; install trpc with its extra `otel`", name=error.name
    ) from error

from ._codec.tags import type_name
from ._middleware import Request
from ._transport import Address

__all__ = ["Tracing"]


class Tracing:
    """Middleware for either side: a span for each call, which covers the whole of a stream.

    The context travels in the call's metadata, so the server's span is a child of the client's.
    The provider and the propagator default to OpenTelemetry's global ones.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        propagator: TextMapPropagator | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("trpc", tracer_provider=tracer_provider)
        self._propagator = propagator

    async def __call__(self, request: Request, proceed: Callable[[], Awaitable[Any]]) -> Any:
        propagator = self._propagator or propagate.get_global_textmap()
        if request.side == "client":
            with self._start_span(request, trace.SpanKind.CLIENT) as span:
                propagator.inject(request.metadata)
                return await _observe(span, request, proceed)
        carrier = {name: text for name, text in request.metadata.items() if isinstance(text, str)}
        # From an empty context: a span that was open when the server started is no call's parent.
        token = context.attach(propagator.extract(carrier, context.Context()))
        try:
            with self._start_span(request, trace.SpanKind.SERVER) as span:
                return await _observe(span, request, proceed)
        finally:
            context.detach(token)

    def _start_span(self, request: Request, kind: trace.SpanKind) -> Any:
        attributes: dict[str, str | int] = {"rpc.system.name": "trpc", "rpc.method": request.method}
        attributes |= _server_attributes(request._address)
        return self._tracer.start_as_current_span(request.method, kind=kind, attributes=attributes)


@lru_cache(maxsize=256)
def _server_attributes(address: str) -> dict[str, str | int]:
    try:
        parsed = Address.parse(address)
    except ValueError:  # a pool or a group: the conventions let any text name a set of servers
        return {"server.address": address}
    attributes: dict[str, str | int] = {"server.address": parsed.place}
    if parsed.has_port:
        attributes |= {"server.port": parsed.port, "network.transport": "tcp"}
    elif parsed.scheme in ("unix", "ipc"):
        attributes["network.transport"] = "unix"
    return attributes


async def _observe(
    span: trace.Span, request: Request, proceed: Callable[[], Awaitable[Any]]
) -> Any:
    items = 0

    def count(item: Any) -> Any:
        nonlocal items
        items += 1
        return item

    if request.streaming:
        request.map_items(count)
    try:
        return await proceed()
    except Exception as error:
        span.set_attribute("error.type", type_name(type(error)))
        raise
    except BaseException:
        # No error: to leave a stream early is an ordinary way to end it.
        span.set_attribute("trpc.cancelled", True)
        raise
    finally:
        if request.streaming:
            span.set_attribute("trpc.items", items)
