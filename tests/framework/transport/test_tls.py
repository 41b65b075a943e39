"""tls://: who gets in, what each side is told, and what strangers cost."""

import datetime
import json
import os
import resource
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

import anyio
import numpy as np
import pytest

import trpc

from ..certificates import LAST_YEAR, Authority, client_context, server_context
from ..faults.raw_peer import RawPeer, dial, listen, read_until_hung_up
from ..faults.subject import Subject
from ..faults.watching import PATIENCE, descriptor_count, error_of
from ..faults.wiretap import Wiretap
from ..probe import client_of
from ..processes import ROOT, holdings, resident_bytes

ADDRESS = "tls://127.0.0.1:0"
MIB = 1 << 20
EXPIRED = {"not_before": LAST_YEAR, "not_after": LAST_YEAR + datetime.timedelta(days=1)}


class Doorman(Subject):
    async def who(self):
        peer = trpc.current_call().peer
        return peer.address, peer.certificate and peer.certificate["subjectAltName"]


@pytest.fixture
def other_authority(tmp_path):
    return Authority(tmp_path)


@asynccontextmanager
async def serving(tls, address=ADDRESS, **options):
    """Checks that no `note` has run."""
    doorman = Doorman()
    async with trpc.serve(doorman, address, tls=tls, **options) as server:
        yield server.address
    assert await doorman.journal() == []


async def refusal(address, tls, kind=trpc.RPCAuthError, **options):
    async with trpc.connect(address, tls=tls, connect_timeout=3600, **options) as client:
        error = await error_of(client.note("ran"), kind)
    assert address in str(error)
    return str(error)


async def logged(caplog, text):
    """A server hears that it was refused after its client has raised."""
    with anyio.fail_after(PATIENCE):
        while text not in caplog.text:
            await anyio.wait_all_tasks_blocked()


@pytest.mark.parametrize("backend", ["trio", "asyncio", "uvloop"])
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=str)
async def test_a_handler_sees_its_callers_certificate_and_address(backend, version, authority):
    tls = client_context(authority.file, authority.issue("trainer.example"))
    tls.maximum_version = version
    context = server_context(authority.issue(), authority.file)
    async with serving(context, key="secret") as address:
        async with trpc.connect(address, tls=tls, key="secret") as client:
            assert await client.who() == ("127.0.0.1", (("DNS", "trainer.example"),))
            for size in (1, 16_000, 16_384, 300_000, MIB, 20 * MIB + 1):
                array = np.frombuffer(os.urandom(size), np.uint8)
                assert np.array_equal(await client.echo(array), array)


async def test_a_peer_has_none_for_what_its_transport_lacks(address):
    async with client_of(Doorman(), address) as client:
        has_address = address.startswith(("tcp", "tls"))
        assert await client.who() == ("127.0.0.1" if has_address else None, None)


async def test_a_server_that_was_bound_by_name_is_reached_by_that_name(authority):
    async with serving(
        server_context(authority.issue("localhost")), "tls://localhost:0"
    ) as address:
        assert address.startswith("tls://localhost:")
        async with trpc.connect(address, tls=client_context(authority.file)) as client:
            assert await client.echo(1) == 1


@pytest.mark.parametrize("fault", ["expired", "another host", "another authority", "default roots"])
async def test_a_client_refuses_a_bad_certificate_and_both_sides_say_why(
    fault, backend, authority, other_authority, caplog
):
    certificate, told, heard = {
        "expired": (authority.issue(**EXPIRED), "has expired", "has expired"),
        "another host": (
            authority.issue("far.example"),
            "not valid for '127.0.0.1'",
            "another host",
        ),
    }.get(fault, (other_authority.issue(), "an authority that", "an authority that"))
    tls = None if fault == "default roots" else client_context(authority.file)
    async with serving(server_context(certificate)) as address:
        assert told in await refusal(address, tls)
        await logged(caplog, heard)


@pytest.mark.parametrize("fault", ["has expired", "an authority that", "has no certificate"])
async def test_a_server_refuses_a_bad_certificate_and_both_sides_say_why(
    fault, backend, authority, other_authority, caplog
):
    certificates = {
        "has expired": authority.issue(**EXPIRED),
        "an authority that": other_authority.issue(),
    }
    async with serving(server_context(authority.issue(), authority.file)) as address:
        tls = client_context(authority.file, certificates.get(fault))
        assert fault in await refusal(address, tls)
    assert f"refused a client at {address} from 127.0.0.1" in caplog.text
    assert (fault if fault in certificates else "did not return a certificate") in caplog.text


async def test_a_server_that_requires_certificates_but_would_ask_later_lets_nobody_in(authority):
    context = server_context(authority.issue(), authority.file)
    context.post_handshake_auth = True
    with pytest.raises(ValueError, match="post_handshake_auth"):
        async with serving(context):
            pass
    context.post_handshake_auth = False
    async with serving(context) as address:
        context.post_handshake_auth = True
        await refusal(address, client_context(authority.file), trpc.RPCConnectionLost)


@contextmanager
def _relay_that_decrypts(target, authority):
    """It has a good certificate, and passes on the greetings of its first client unchanged."""
    listener, address = listen(ADDRESS)

    def relay():
        with (
            server_context(authority.issue()).wrap_socket(listener.accept()[0], True) as near,
            client_context(authority.file).wrap_socket(dial(target), server_hostname="::1") as far,
        ):
            for _ in ("openings", "proofs"):
                far.sendall(near.recv(100))
                near.sendall(far.recv(100))

    with listener:
        (thread := threading.Thread(target=relay)).start()
        yield address
        thread.join()


async def test_a_keys_proof_is_worthless_on_another_connection(authority):
    async with serving(server_context(authority.issue()), key="secret") as target:
        with _relay_that_decrypts(target, authority) as address:
            tls = client_context(authority.file)
            assert "keys differ" in await refusal(address, tls, key="secret")


async def test_nothing_can_be_read_on_the_wire(make_address):
    async with trpc.serve(Subject(), make_address("tls")) as server:
        with Wiretap(ADDRESS, server.address) as tap:
            async with trpc.connect(tap.address) as client:
                await client.echo("confidential" * 10_000)
    assert len(tap.from_clients) > 100_000
    assert b"confidential" not in tap.from_clients + tap.from_server


def test_a_forged_record_drops_its_connection_alone(make_address):
    with trpc.RPCServer(Subject()) as server:
        server.bind(make_address("tls"))
        server.start()
        with RawPeer(server.address) as peer, trpc.RPCClient(server.address) as bystander:
            peer.greet()
            os.write(peer.socket.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
            assert peer.last_words() == ""
            assert bystander.echo(1).remote() == 1


async def test_mixing_up_tcp_and_tls_gives_an_error_that_says_so(authority, caplog):
    async with serving(None, "tcp://127.0.0.1:0") as address:
        mistaken = address.replace("tcp", "tls")
        assert "is it on tcp://" in await refusal(mistaken, None, trpc.RPCConnectionLost)
    async with serving(server_context(authority.issue())) as address:
        assert "is it on tls://" in await refusal(address.replace("tls", "tcp"), None)
    assert "does not speak TLS" in caplog.text


async def test_options_that_cannot_work_are_refused_and_leave_nothing_open(authority):
    own, trusting = server_context(authority.issue()), client_context(authority.file)
    before = holdings()
    for block, problem in [
        (trpc.serve({}, ADDRESS), "needs a certificate"),
        (trpc.serve({}, ADDRESS, tls=trusting), "is a client's"),
        (trpc.serve({}, "tcp://127.0.0.1:0", tls=own), "does not use TLS"),
        (trpc.connect("tls://127.0.0.1:1", tls=own), "is a server's"),
        (trpc.connect("tcp://127.0.0.1:1", tls=trusting), "does not use TLS"),
        (trpc.connect(ADDRESS), "use the server's `address`"),
    ]:
        with pytest.raises(ValueError, match=problem):
            async with block:
                pass
    with pytest.raises(ValueError, match="does not use TLS"):
        trpc.pool(["tcp://127.0.0.1:1"], tls=trusting)
    for options in ({"tls": own}, {"address": ADDRESS}, {"child_options": {"tls": own}}):
        with pytest.raises(ValueError, match="a child cannot serve tls://"):
            trpc.spawn(Subject, **options)
        with pytest.raises(ValueError, match="a child cannot serve tls://"):
            trpc.pool(Subject, 2, **options)
    with pytest.raises(TypeError, match=r"tls takes an ssl\.SSLContext, not bool"):
        trpc.connect("tls://127.0.0.1:1", tls=True)
    assert holdings() == before


def test_read_tls_refuses_a_servers_expired_certificate(authority):
    for ca in (None, authority.file):
        assert trpc.read_tls(authority.issue(), ca=ca, server=True)
        with pytest.raises(ValueError, match="has expired"):
            trpc.read_tls(authority.issue(**EXPIRED), ca=ca, server=True)


def test_read_tls_says_what_to_do_about_a_missing_or_encrypted_key(authority, tmp_path):
    with pytest.raises(ValueError, match="no private key; give --tls-key"):
        trpc.read_tls(authority.file, server=True)
    certificate, key = authority.issue(), tmp_path / "encrypted.key"
    encrypt = ["openssl", "pkey", "-aes256", "-passout", "pass:secret"]
    subprocess.run([*encrypt, "-in", certificate, "-out", key], check=True)
    with pytest.raises(ValueError, match="is encrypted; decrypt it with `openssl pkey"):
        trpc.read_tls(certificate, key, server=True)


async def test_a_client_is_told_whom_it_trusts(other_authority):
    async with serving(server_context(other_authority.issue())) as address:
        assert "system's authorities, unless --tls-ca or tls=" in await refusal(address, None)


async def test_a_certificate_that_is_only_for_servers_names_the_usage_it_lacks(
    authority, tmp_path, caplog
):
    own = tmp_path / "own.pem"
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext extendedKeyUsage=serverAuth"
    )
    await anyio.run_process([*make.split(), "-keyout", own, "-out", own])
    async with serving(server_context(authority.issue(), own)) as address:
        tls = client_context(authority.file, own)
        assert "extendedKeyUsage=clientAuth" in await refusal(address, tls)
        await logged(caplog, "extendedKeyUsage=clientAuth")


def test_read_tls_names_the_file_that_it_cannot_use(authority, other_authority):
    certificate = authority.issue()
    assert trpc.read_tls(server=True) is None
    with pytest.raises(ValueError, match="a server needs its TLS certificate"):
        trpc.read_tls(ca=authority.file, server=True)
    with pytest.raises(FileNotFoundError, match=r"missing\.pem"):
        trpc.read_tls(ca="missing.pem", server=False)
    with pytest.raises(ValueError, match=f"{certificate}.*belong together"):
        trpc.read_tls(certificate, other_authority.issue(), server=True)


async def test_a_pool_of_addresses_takes_a_context(authority):
    context = server_context(authority.issue(), authority.file)
    tls = client_context(authority.file, authority.issue("pool.example"))
    async with serving(context) as first, serving(context) as second:
        async with trpc.pool([first, second], tls=tls) as pool:
            assert await pool.who() == ("127.0.0.1", (("DNS", "pool.example"),))
            with pytest.raises(ValueError, match="does not use TLS"):
                trpc.members(pool).add("tcp://127.0.0.1:1")


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_looking_up_a_name_and_loading_the_roots_happen_off_the_loop(
    backend, make_address, monkeypatch
):
    threads = []

    def noting_the_thread(function):
        return lambda *args, **kwargs: (
            threads.append(threading.current_thread()) or function(*args, **kwargs)
        )

    async with trpc.serve(Subject(), make_address("tls")) as server:
        for module, name in [(socket, "getaddrinfo"), (ssl, "create_default_context")]:
            monkeypatch.setattr(module, name, noting_the_thread(getattr(module, name)))
        monkeypatch.setenv("SSL_CERT_DIR", "/nowhere")  # so that the roots are loaded afresh
        async with trpc.connect(server.address.replace("127.0.0.1", "localhost")) as client:
            assert await client.echo(1) == 1
    assert len(threads) == 2
    assert threading.current_thread() not in threads


def _client_hello():
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="localhost").do_handshake()
    return outgoing.read()


# Two records of a first message that claims 128,000 bytes.
_ENDLESS_HELLO = b"".join(
    b"\x16\x03\x01" + (16_000).to_bytes(2) + start.ljust(16_000, b"\0")
    for start in (b"\x01" + (128_000).to_bytes(3) + b"\x03\x03", b"")
)


@pytest.fixture
def many_descriptors():
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(usual[0], 2048), usual[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, usual)


@pytest.mark.parametrize("said", ["nothing", "a hello", "an endless hello"])
def test_a_thousand_strangers_cost_under_50_mib_and_hold_up_no_caller(
    said, make_address, processes, many_descriptors
):
    opening = {"nothing": b"", "a hello": _client_hello(), "an endless hello": _ENDLESS_HELLO}[said]
    server = processes.server(Subject, make_address("tls"), heartbeat_timeout=3600)
    with trpc.RPCClient(server.address, timeout=PATIENCE) as client, ExitStack() as strangers:
        client.echo(1).remote()
        before = resident_bytes(server.pid)
        for _ in range(1000):
            strangers.enter_context(dial(server.address)).sendall(opening)
        with trpc.RPCClient(server.address, timeout=PATIENCE) as newcomer:
            assert newcomer.echo(2).remote() == 2
        assert client.echo(1).remote() == 1
        assert resident_bytes(server.pid) - before < 50 * MIB


async def test_a_crowd_of_clients_that_come_at_once_all_get_in(backend, make_address):
    async def visit(number):
        async with trpc.connect(server.address) as client:
            assert await client.echo(number) == number

    async with trpc.serve(Subject(), make_address("tls"), heartbeat_timeout=3600) as server:
        async with anyio.create_task_group() as visitors:
            for number in range(120):
                visitors.start_soon(visit, number)


def test_strangers_that_take_every_descriptor_make_room_for_a_caller(make_address, processes):
    server = processes.server(Subject, make_address("tls"), heartbeat_timeout=3600)
    _, hard = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (descriptor_count(server.pid) + 20, hard))
    with ExitStack() as strangers:
        for _ in range(30):
            strangers.enter_context(dial(server.address))
        with trpc.RPCClient(server.address, timeout=PATIENCE) as client:
            assert client.echo(1).remote() == 1


def test_a_stranger_that_is_too_slow_or_says_too_much_is_hung_up_on(make_address, caplog):
    with trpc.RPCServer(Subject(), heartbeat_timeout=0.5) as server:
        server.bind(make_address("tls"))
        server.start()
        with dial(server.address) as slow, dial(server.address) as wordy:
            wordy.sendall(_ENDLESS_HELLO + _ENDLESS_HELLO[-16_005:])
            assert read_until_hung_up(wordy) == read_until_hung_up(slow) == b""
    assert "handshake is too long" in caplog.text


def test_the_commands_serve_and_call_with_certificates(authority, processes):
    command = [sys.executable, "-m", "trpc"]
    trust = ["--tls-ca", authority.file]
    own = authority.issue()
    server = processes.start(
        *[*command, "serve", f"{__name__}:Doorman", "--bind", ADDRESS],
        *["--tls-cert", own, "--tls-key", own, *trust],
    )
    call = [*command, "call", server.stdout.readline().strip(), "who", *trust]
    refused = subprocess.run(call, capture_output=True, text=True, cwd=ROOT)
    assert (refused.returncode, "has no certificate" in refused.stderr) == (1, True)
    output = subprocess.check_output([*call, "--tls-cert", authority.issue("me.example")], cwd=ROOT)
    assert json.loads(output) == ["127.0.0.1", [["DNS", "me.example"]]]
