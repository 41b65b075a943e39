"""What needs a network: a partition, and addresses that other hosts can reach."""

import subprocess

import pytest

from ..processes import ROOT
from .namespaces import two_hosts
from .watching import PATIENCE

_SERVER = """
    import anyio, sys, trpc
    from tests.framework.faults.subject import Subject

    async def main():
        subject = Subject()
        address = f"tcp://{sys.argv[1]}:0"
        async with trpc.serve(subject, address, key="secret", heartbeat_timeout=1) as server:
            print(server.address)
            await subject.saw("waiting")
            print("waiting")
            await subject.saw("cancelled")
            print("cancelled")
            await server.wait_closed()

    anyio.run(main, backend="trio")
"""
_CLIENT = """
    import anyio, sys, trpc

    async def main():
        async with trpc.connect(sys.argv[1], key="secret", heartbeat_timeout=1) as client:
            for call in (client.wait_for("never"), client.note("unsent")):
                try:
                    await call
                except trpc.RPCConnectionLost as error:
                    print("lost", error.may_have_run)
            await trpc.connection(client).wait_ready()
            print(await client.journal())

    anyio.run(main)
"""
_BINDER = """
    import anyio, trpc

    async def attempt(address, **options):
        try:
            async with trpc.serve({}, address, **options):
                return "served"
        except ValueError as error:
            return "refused" if "insecure=True" in str(error) else repr(error)

    def bind(address, **options):
        try:
            with trpc.RPCServer({}, **options) as server:
                server.bind(address)
                return "served"
        except ValueError as error:
            return "refused" if "insecure=True" in str(error) else repr(error)

    for host in ("0.0.0.0", "*", "192.0.2.1", "127.0.0.1", "localhost"):
        address = f"tcp://{host}:0"
        for options in ({}, {"key": "secret"}, {"insecure": True}):
            outcome = anyio.run(lambda: attempt(address, **options))
            print(host, *options, outcome, bind(address, **options))
"""


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as made:
        yield made


def test_both_sides_give_up_a_link_that_drops_all_packets_and_the_client_comes_back(
    hosts, processes
):
    near, far = hosts
    server = processes.start(*far.python(_SERVER, far.ip))
    client = processes.start(*near.python(_CLIENT, server.stdout.readline().strip()))
    assert server.stdout.readline() == "waiting\n"
    with near.dropping_all_packets(), far.dropping_all_packets():
        assert server.stdout.readline() == "cancelled\n"
        assert client.stdout.readline() == "lost True\n"
        assert client.stdout.readline() == "lost False\n"
    assert client.stdout.readline() == "['waiting', 'cancelled']\n"
    assert client.wait(PATIENCE) == 0


def test_an_open_bind_without_a_key_is_refused_by_serve_and_by_rpcserver(hosts):
    output = subprocess.check_output(hosts[0].python(_BINDER), text=True, cwd=ROOT)
    expected = []
    for host in ("0.0.0.0", "*", "192.0.2.1", "127.0.0.1", "localhost"):
        keyless = "served" if host in ("127.0.0.1", "localhost") else "refused"
        expected += [f"{host} {keyless} {keyless}"]
        expected += [f"{host} {option} served served" for option in ("key", "insecure")]
    assert [line.strip() for line in output.splitlines()] == expected
