"""A peer or a link that is slow is not dead, and costs the other side no memory."""

import resource
import signal
import time
from concurrent.futures import wait

import anyio
import pytest

import trpc

from ..processes import resident_bytes
from .raw_peer import HELLO, WELCOME, RawPeer
from .subject import Subject, hold_the_gil
from .watching import PATIENCE, Outcomes, descriptor_count, freeze, ready
from .wiretap import Wiretap

HEARTBEAT = 0.8
MIB = 1 << 20


def test_a_peer_that_holds_the_gil_past_the_heartbeat_is_not_dead(make_address, processes):
    """That blocks its loop too. All transports wait side by side."""
    options = {"heartbeat_timeout": HEARTBEAT}
    clients = []
    keyless = [(scheme, None) for scheme in ("unix", "ipc", "tcp", "tls")]
    for scheme, key in [*keyless, ("tcp", "secret")]:
        server = processes.server(Subject, make_address(scheme), key=key, **options)
        clients.append(processes.enter_context(trpc.RPCClient(server.address, key, **options)))
    streams = [client.count().remote_streaming() for client in clients]
    assert [next(stream)[0] for stream in streams] == [0] * 5

    calls = [client.hold_the_gil(1.6 * HEARTBEAT).remote_future() for client in clients]
    assert [call.result(PATIENCE) for call in calls] == [None] * 5
    hold_the_gil(1.6 * HEARTBEAT)

    for client, stream in zip(clients, streams, strict=True):
        assert client.journal().remote() == []
        assert next(stream)[0] == 1
        assert trpc.connection(client).statistics().connections_made == 1
        stream.close()


def test_a_busy_server_is_not_taken_for_one_with_another_key(make_address, processes):
    server = processes.server(Subject, make_address("tcp"), key="secret", heartbeat_timeout=0.2)
    with trpc.RPCClient(server.address, "secret") as first:
        first.hold_the_gil(1.3).remote(need_response=False)
        with trpc.RPCClient(server.address, "secret") as second:
            assert second.echo(1).remote() == 1


@pytest.mark.parametrize("scheme", ["unix", "ipc", "tcp", "tls"])
async def test_a_transfer_longer_than_the_heartbeat_completes_with_small_calls_beside_it(
    scheme, make_address, processes
):
    options = {"heartbeat_timeout": HEARTBEAT, "max_shared_memory": 0}
    server = processes.server(Subject, make_address(scheme), **options)
    payload = bytes(range(256)) * (16 * MIB // 256)
    with Wiretap(make_address(scheme), server.address, bytes_per_second=32 * MIB) as link:
        async with trpc.connect(link.address, **options) as client:
            await ready(client)
            began, small_calls = time.monotonic(), 0
            async with anyio.create_task_group() as tasks:
                transfer = Outcomes(tasks)
                transfer.start(client.echo(payload))
                while not transfer:
                    small_calls += await client.echo(1)
            assert time.monotonic() - began > HEARTBEAT
            assert transfer == [payload]
            # Each waits for a window of 2 MiB at most, and there are sixteen of those.
            assert small_calls >= 8


def test_a_flood_of_calls_meets_a_stalled_server(remote_address, processes):
    server = processes.server(Subject, remote_address, heartbeat_timeout=60)
    limits = {"max_in_flight": 500, "max_buffered_bytes": 8 * MIB, "heartbeat_timeout": 60}
    ballast = bytes(100_000)
    with trpc.RPCClient(server.address, **limits) as client:
        client.echo(1).remote()
        freeze(server)
        before = resident_bytes()
        admitted = 0
        for _ in range(2000):  # 200 MB
            try:
                client.note("flood", ballast).remote(need_response=False, block=False)
                admitted += 1
            except trpc.RPCOverloaded:
                continue
        assert admitted == 8 * MIB // len(ballast) + 1
        assert resident_bytes() - before < 64 * MIB
        waiting = client.note("patient", ballast).remote_future()
        assert not wait([waiting], 0.05).done
        server.send_signal(signal.SIGCONT)
        waiting.result(PATIENCE)
        assert client.journal().remote() == ["flood"] * admitted + ["patient"]


def test_a_flood_does_not_abort_a_server_that_answers_heartbeats_and_reads_nothing(
    make_address, processes
):
    """libzmq aborts the process if heartbeats meet a queue at its high-water mark of 1,000."""
    server = processes.server(Subject, make_address("ipc"), heartbeat_timeout=HEARTBEAT)
    with trpc.RPCClient(server.address, heartbeat_timeout=HEARTBEAT) as client:
        client.hold_the_gil(HEARTBEAT).remote(need_response=False)
        for _ in range(3000):  # each in a frame of its own
            client.note("flood").remote(need_response=False)
        assert len(client.journal().remote()) == 3000


def _come_and_go(address, clients):
    for _ in range(clients // 100):
        peers = [RawPeer(address) for _ in range(100)]
        for peer in peers:
            peer.send([HELLO, "trpc", 2, {}])
        for peer in peers:
            assert peer.receive()[0] == WELCOME
            peer.close()


@pytest.mark.parametrize("remote_address", ["unix", "ipc", "tcp"], indirect=True)
def test_ten_thousand_clients_connect_and_leave(remote_address, processes):
    """On ZeroMQ, that is also five times the events that freeze a monitor which nobody reads."""
    server = processes.server(Subject, remote_address)

    def usage_once_alone():
        deadline = time.monotonic() + PATIENCE
        while client.connections().remote() > 1:
            assert time.monotonic() < deadline
        return descriptor_count(server.pid), resident_bytes(server.pid)

    with trpc.RPCClient(server.address) as client:
        _come_and_go(server.address, 2000)
        descriptors, memory = usage_once_alone()
        _come_and_go(server.address, 8000)
        later_descriptors, later_memory = usage_once_alone()
    assert later_descriptors <= descriptors + 2  # libzmq closes on a thread of its own
    assert later_memory - memory < 8 * MIB  # 1 KiB a client


def _allow_no_more_descriptors(pid):
    """Returns the limits as they were."""
    _, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    # Only the standard streams are sure to stay taken: libzmq may be closing any other.
    return resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))


@pytest.mark.parametrize("remote_address", ["unix", "tcp"], indirect=True)
def test_a_server_out_of_descriptors_keeps_its_clients_and_admits_more_later(
    remote_address, processes
):
    server = processes.server(Subject, remote_address)
    with trpc.RPCClient(server.address, timeout=PATIENCE) as first:
        first.echo(bytes(2 * MIB)).remote()
        usual = _allow_no_more_descriptors(server.pid)
        with trpc.RPCClient(server.address) as second:
            admitted = second.echo(2).remote_future()
            assert not wait([admitted], 0.05).done
            assert first.echo(1).remote() == 1
            resource.prlimit(server.pid, resource.RLIMIT_NOFILE, usual)
            assert admitted.result(PATIENCE) == 2
