"""Spans, as OpenTelemetry's own SDK records them in two processes."""

import contextlib
import json
import sys
import tempfile

import anyio
import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import set_tracer_provider

import trpc
from trpc.otel import Tracing

from .processes import Processes


class Recorder:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def spans(self):
        return [json.loads(span.to_json()) for span in self._exporter.get_finished_spans()]


class Service:
    def __init__(self):
        self._recorder = Recorder()
        self._closed = anyio.Event()
        set_tracer_provider(self._recorder.provider)

    async def in_task(self, name):
        with self._recorder.span(name):
            await anyio.lowlevel.checkpoint()

    def in_thread(self, name):
        with self._recorder.span(name):
            pass

    async def stream_in_task(self, name):
        yield 1
        await self.in_task(name)
        yield 2

    def stream_in_thread(self, name):
        yield 1
        self.in_thread(name)
        yield 2

    async def fail(self):
        raise KeyError("gone")

    async def hang(self):
        self._closed = closed = anyio.Event()
        try:
            yield
            await anyio.sleep_forever()
        finally:
            closed.set()

    async def wait_closed(self):
        await self._closed.wait()

    async def tenant(self):
        return baggage.get_baggage("tenant")

    async def spans(self):
        return self._recorder.spans()


@pytest.fixture(scope="module")
def served():
    with tempfile.TemporaryDirectory(prefix="trpc-") as folder, Processes() as processes:
        server = processes.start(
            *(sys.executable, "-m", "trpc", "serve", f"{__name__}:Service"),
            *("--bind", f"unix://{folder}/s", "--middleware", "trpc.otel:Tracing"),
        )
        yield server.stdout.readline().strip()


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def traced(served, recorder):
    return trpc.connect(served, middleware=[Tracing(recorder.provider)])


def line_of(root, spans):
    """The only child of the span named `root`, that one's only child, and so on."""
    (parent,) = [span for span in spans if span["name"] == root]
    line = []
    while children := [s for s in spans if s["parent_id"] == parent["context"]["span_id"]]:
        (child,) = children
        assert child["context"]["trace_id"] == parent["context"]["trace_id"]
        line.append(parent := child)
    return line


def outline(line):
    return [(span["name"], span["kind"].removeprefix("SpanKind.")) for span in line]


async def test_spans_of_concurrent_calls_and_streams_nest_across_processes(
    backend, served, traced, recorder
):
    methods = ["in_task", "in_thread", "stream_in_task", "stream_in_thread"]

    async def use(method):
        with recorder.span(f"around {method}"):
            call = client[method](f"inside {method}")
            if method.startswith("stream"):
                assert [item async for item in call] == [1, 2]
            else:
                await call

    async with traced as client:
        async with anyio.create_task_group() as tasks:
            for method in methods:
                tasks.start_soon(use, method)
        spans = recorder.spans() + await client.spans()
    for method in methods:
        line = line_of(f"around {method}", spans)
        inside = (f"inside {method}", "INTERNAL")
        assert outline(line) == [(method, "CLIENT"), (method, "SERVER"), inside]
        items = {"trpc.items": 2} if method.startswith("stream") else {}
        server = {"server.address": served.removeprefix("unix://"), "network.transport": "unix"}
        for span in line[:2]:
            call = {"rpc.system.name": "trpc", "rpc.method": method}
            assert span["attributes"] == call | server | items
            assert span["end_time"] >= line[2]["end_time"]


async def test_spans_name_the_host_and_port_of_a_server_or_else_its_pool(recorder):
    middleware, service = [Tracing(recorder.provider)], {"ping": anyio.lowlevel.checkpoint}
    async with trpc.serve(service, "tcp://127.0.0.1:0", middleware=middleware) as server:
        for block in (
            trpc.connect(server.address, middleware=middleware),
            trpc.pool([server.address], name="pingers", middleware=middleware),
        ):
            async with block as client:
                await client.ping()
    names = "server.address", "server.port", "network.transport"
    found = [tuple(map(span["attributes"].get, names)) for span in recorder.spans()]
    host = "127.0.0.1", int(server.address.rpartition(":")[2]), "tcp"
    assert found == [host, host, host, ("the pool of pingers", None, None)]


def test_spans_nest_from_the_blocking_verbs(served, recorder):
    with trpc.RPCClient(served, middleware=[Tracing(recorder.provider)]) as client:
        with recorder.span("remote"):
            client.in_task("inside").remote()
        with recorder.span("remote_future"):
            client.in_task("inside").remote_future().result()
        with recorder.span("remote_streaming"):
            list(client.stream_in_task("inside").remote_streaming())
        spans = recorder.spans() + client.spans().remote()
    for verb in ("remote", "remote_future", "remote_streaming"):
        kinds = [kind for _, kind in outline(line_of(verb, spans))]
        assert kinds == ["CLIENT", "SERVER", "INTERNAL"]


async def test_spans_nest_into_a_spawned_child(recorder):
    async with trpc.spawn(
        Service, middleware=[Tracing(recorder.provider)], child_options={"middleware": [Tracing]}
    ) as child:
        with recorder.span("root"):
            await child.in_thread("inside")
        line = line_of("root", recorder.spans() + await child.spans())
    assert [kind for _, kind in outline(line)] == ["CLIENT", "SERVER", "INTERNAL"]


async def test_an_error_marks_both_spans(traced, recorder):
    async with traced as client:
        with recorder.span("root"), contextlib.suppress(trpc.RPCRemoteError):
            await client.fail()
        line = line_of("root", recorder.spans() + await client.spans())
    assert [span["status"]["status_code"] for span in line] == ["ERROR", "ERROR"]
    types = [span["attributes"]["error.type"] for span in line]
    assert types == ["trpc.RPCRemoteError", "KeyError"]


async def test_a_stream_that_is_left_ends_both_spans_without_an_error(backend, traced, recorder):
    async with traced as client:
        with recorder.span("root"):
            async with client.hang() as items:
                await anext(items)
        await client.wait_closed()
        line = line_of("root", await client.spans() + recorder.spans())
    assert [span["status"]["status_code"] for span in line] == ["UNSET", "UNSET"]
    assert [span["attributes"]["trpc.cancelled"] for span in line] == [True, True]


async def test_baggage_reaches_the_handler_of_its_own_call_only(traced):
    async with traced as client:
        token = context.attach(baggage.set_baggage("tenant", "blue"))
        assert await client.tenant() == "blue"
        context.detach(token)
        assert await client.tenant() is None


@pytest.mark.parametrize("metadata", [None, {"traceparent": "junk"}, {"traceparent": 5}])
async def test_a_call_without_a_usable_context_starts_its_own_trace(recorder, metadata):
    network = trpc.testing.Network()
    service = {"ping": anyio.lowlevel.checkpoint}
    with recorder.span("start-up"):
        async with trpc.serve(service, network.address, middleware=[Tracing(recorder.provider)]):
            async with trpc.connect(network.address) as client:
                await client.ping().remote_async(metadata=metadata)
    assert [(span["name"], span["parent_id"]) for span in recorder.spans()] == [
        ("ping", None),
        ("start-up", None),
    ]
