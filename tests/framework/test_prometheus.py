"""`trpc.prometheus.Metrics`, read back through prometheus-client."""

import anyio
import prometheus_client

import trpc
from trpc.prometheus import Metrics
from trpc.testing import joined

from .faults.watching import error_of


class Service:
    def divide(self, a, b):
        return a / b

    async def first_of_many(self):
        yield 1
        await anyio.sleep_forever()


async def test_both_sides_count_calls_errors_latency_and_calls_in_flight(backend):
    registry = prometheus_client.CollectorRegistry()

    def both(name, method, **labels):
        return [
            registry.get_sample_value(name, {"side": side, "method": method, **labels})
            for side in ("client", "server")
        ]

    async with joined(Service(), middleware=[Metrics(registry)]) as client:
        assert await client.divide(1, 2) == 0.5
        await error_of(client.divide(1, 0))
        async with client.first_of_many() as stream:
            await anext(stream)
            assert both("trpc_calls_in_flight", "first_of_many") == [1, 1]
    assert both("trpc_calls_total", "divide") == both("trpc_call_seconds_count", "divide") == [2, 2]
    assert both("trpc_errors_total", "divide", error="trpc.RPCRemoteError") == [1, None]
    assert both("trpc_errors_total", "divide", error="ZeroDivisionError") == [None, 1]
    assert both("trpc_calls_in_flight", "first_of_many") == [0, 0]
    assert both("trpc_cancellations_total", "first_of_many") == [1, 1]


async def test_several_share_the_global_registry_and_a_caller_cannot_add_labels_to_a_server():
    async with trpc.serve(Service(), "inproc://counted", middleware=[Metrics()]):
        async with trpc.connect("inproc://counted", middleware=[Metrics()]) as client:
            await client.divide(1, 1)
            await error_of(client.made_up(), trpc.RPCMethodNotFound)
    page = prometheus_client.generate_latest().decode()
    assert 'trpc_calls_total{method="divide",side="server"} 1.0' in page
    assert 'method="made_up",side="server"' not in page
