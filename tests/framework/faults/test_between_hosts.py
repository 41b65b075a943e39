"""What needs a network: a partition, and addresses that other hosts can reach."""

import select
import subprocess

import pytest

from ..processes import ROOT
from .namespaces import two_hosts
from .watching import PATIENCE, freeze

_SERVER = """
    import anyio, sys, trpc
    from tests.framework.faults.subject import Subject

    async def main():
        subject = Subject()
        address = f"{sys.argv[1]}:0"
        tls = trpc.read_tls(*sys.argv[2:], server=True)
        options = {"key": "secret", "tls": tls, "heartbeat_timeout": 1}
        async with trpc.serve(subject, address, **options) as server:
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
        tls = trpc.read_tls(None, None, *sys.argv[2:], server=False)
        async with trpc.connect(sys.argv[1], key="secret", tls=tls, heartbeat_timeout=1) as client:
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
_TLS_BINDER = """
    import ssl, sys, trpc

    certificate, authority = sys.argv[1:]
    for mode in ssl.VerifyMode:
        for options in ({}, {"key": "secret"}, {"insecure": True}):
            tls = trpc.read_tls(certificate, ca=authority, server=True)
            tls.verify_mode = mode
            try:
                with trpc.RPCServer({}, tls=tls, **options) as server:
                    server.bind("tls://192.0.2.1:0")
            except ValueError as error:
                print(mode.name, *options, "CERT_REQUIRED" in str(error))
"""
_TLS_SERVER = """
    import sys, trpc
    from tests.framework.faults.subject import Subject

    tls = trpc.read_tls(sys.argv[1], ca=sys.argv[2], server=True)
    with trpc.RPCServer(Subject(), tls=tls, heartbeat_timeout=3600) as server:
        server.register_function(lambda: trpc.current_call().peer.address, "origin")
        server.bind("tls://192.0.2.2:0")
        server.start()
        print(server.address)
        input()
"""
_TLS_SENDER = """
    import sys, trpc

    tls = trpc.read_tls(sys.argv[2], ca=sys.argv[3], server=False)
    with trpc.RPCClient(sys.argv[1], tls=tls, heartbeat_timeout=1) as client:
        print(client.origin().remote())
        input()
        calls = [client.echo(bytes(500_000)).remote_future() for _ in range(40)]
        print(calls[0].exception())
"""


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as made:
        yield made


@pytest.mark.parametrize("scheme", ["tcp", "tls"])
def test_both_sides_give_up_a_link_that_drops_all_packets_and_the_client_comes_back(
    scheme, hosts, processes, authority
):
    near, far = hosts
    own, trusted = ([authority.issue()], [authority.file]) if scheme == "tls" else ([], [])
    server = processes.start(*far.python(_SERVER, f"{scheme}://{far.ip}", *own))
    client = processes.start(*near.python(_CLIENT, server.stdout.readline().strip(), *trusted))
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


def test_an_open_tls_bind_needs_clients_certificates_or_a_key(hosts, authority):
    command = hosts[0].python(_TLS_BINDER, authority.issue(), authority.file)
    refused = subprocess.check_output(command, text=True, cwd=ROOT).splitlines()
    assert refused == ["CERT_NONE True", "CERT_OPTIONAL True"]


@pytest.mark.parametrize("is_reading", [True, False])
def test_tls_gives_up_a_silent_network_with_data_in_flight_but_not_a_server_that_reads_nothing(
    is_reading, hosts, processes, authority
):
    near, far = hosts
    files = authority.issue(), authority.file
    server = processes.start(*far.python(_TLS_SERVER, *files))
    client = processes.start(*near.python(_TLS_SENDER, server.stdout.readline().strip(), *files))
    assert client.stdout.readline() == f"{near.ip}\n"
    if not is_reading:
        freeze(server)
        print(file=client.stdin, flush=True)
        assert not select.select([client.stdout], [], [], 3)[0]
    with far.dropping_all_packets():
        print(file=client.stdin, flush=True)
        assert select.select([client.stdout], [], [], PATIENCE)[0]
        assert "has fallen silent" in client.stdout.readline()
