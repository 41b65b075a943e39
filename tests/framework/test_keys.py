"""One shared secret: nobody without it gets in, and it shows up nowhere."""

import codecs
import logging
import os
import socket
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import pytest
import zmq

import trpc
from trpc._transport import Key
from trpc._transport.zmq_socket import curve_pair

from .faults.raw_peer import HELLO, call, dial, frame, listen, read_until_hung_up
from .faults.subject import Subject
from .faults.watching import PATIENCE, error_of, ready
from .faults.wiretap import Wiretap

KEY = "correct horse battery staple"
OTHER_KEY = "Tr0ub4dor&3"


async def test_the_same_key_as_text_or_bytes_lets_calls_and_large_values_through(
    remote_address, backend
):
    async with trpc.serve(Subject(), remote_address, key=KEY) as server:
        async with trpc.connect(server.address, key=KEY.encode()) as client:
            assert await client.echo(bytes(3 << 20)) == bytes(3 << 20)


@pytest.mark.parametrize(("served", "offered"), [(KEY, OTHER_KEY), (KEY, None), (None, KEY)])
async def test_a_wrong_key_or_none_runs_nothing_and_gets_an_auth_error(
    remote_address, served, offered, caplog
):
    caplog.set_level(logging.DEBUG)
    async with trpc.serve(Subject(), remote_address, key=served) as server:
        async with trpc.connect(server.address, key=offered, connect_timeout=3600) as stranger:
            errors = [await error_of(stranger.note("ran"), trpc.RPCAuthError) for _ in range(2)]
            await error_of(trpc.connection(stranger).wait_ready(), trpc.RPCAuthError)
            assert server.address in str(errors[0])
            async with trpc.connect(server.address, key=served) as friend:
                assert await friend.journal() == []
                assert await friend.connections() == 1
                shown = [
                    server,
                    server._settings,
                    stranger,
                    await trpc.connection(friend).describe(),
                ]
                shown.append(await error_of(friend["trpc.setting"]("key")))
    shown += ["".join(traceback.format_exception(error)) for error in errors]
    for secret in (KEY, OTHER_KEY):
        assert secret not in repr(shown) + caplog.text


async def test_a_refused_client_keeps_dialling_and_finds_a_server_with_its_key(remote_address):
    async with trpc.serve(Subject(), remote_address, key=OTHER_KEY) as wrong:
        async with trpc.connect(wrong.address, key=KEY) as client:
            await error_of(client.echo(1), trpc.RPCAuthError)
            await wrong.shutdown()
            async with trpc.serve(Subject(), wrong.address, key=KEY):
                with anyio.fail_after(PATIENCE):
                    # Before a first connection, nothing waits for one that was refused.
                    while trpc.connection(client).state != "ready":
                        await anyio.wait_all_tasks_blocked()
                assert await client.echo(1) == 1


async def test_a_keyed_client_recovers_from_a_restart(remote_address):
    async with trpc.serve(Subject(), remote_address, key=KEY) as old:
        async with trpc.connect(old.address, key=KEY) as client:
            await client.note("old")
            await old.shutdown()
            async with trpc.serve(Subject(), old.address, key=KEY):
                await ready(client)
                assert await client.journal() == []


@pytest.mark.parametrize("scheme", ["unix", "ipc", "tcp"])
def test_recorded_traffic_played_again_runs_nothing(scheme, make_address):
    with trpc.RPCServer(Subject(), KEY) as server:
        server.bind(make_address(scheme))
        server.start()
        with Wiretap(make_address(scheme), server.address) as tap:
            with trpc.RPCClient(tap.address, hmac_key=KEY) as client:
                client.note("pay Mallory").remote()
        assert (b"pay Mallory" in tap.from_clients) == (scheme == "unix")  # which is not encrypted
        assert KEY.encode() not in tap.from_clients + tap.from_server
        with dial(server.address) as replay:
            replay.sendall(tap.from_clients)
            read_until_hung_up(replay)
        with trpc.RPCClient(server.address, KEY) as client:
            assert client.journal().remote() == ["pay Mallory"]


def test_a_server_without_the_key_learns_nothing_by_playing_a_real_one_again(make_address):
    with trpc.RPCServer(Subject(), KEY) as server:
        server.bind(make_address("unix"))
        server.start()
        with Wiretap(make_address("unix"), server.address) as tap:
            with trpc.RPCClient(tap.address, KEY) as client:
                client.echo(1).remote()
    listener, address = listen(make_address("unix"))
    with listener, trpc.RPCClient(address, KEY) as client:
        future = client.note("confidential").remote_future()
        with listener.accept()[0] as impostor:
            impostor.sendall(tap.from_server)
            assert b"confidential" not in read_until_hung_up(impostor)
        assert isinstance(future.exception(PATIENCE), trpc.RPCAuthError)


def test_the_servers_public_key_alone_admits_nobody(make_address, caplog):
    with trpc.RPCServer(Subject(), KEY) as server, zmq.Context() as context:
        server.bind(make_address("tcp"))
        server.start()
        with context.socket(zmq.DEALER) as stranger:
            stranger.linger = 0
            stranger.curve_serverkey = curve_pair(Key(KEY)._stretch().server_secret)[0]
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
                stranger.connect(server.address)
                with suppress(zmq.Again):  # refused already
                    stranger.send(
                        frame([HELLO, "trpc", 2, {}], call(0, "note", "ran")), zmq.DONTWAIT
                    )
                assert refusals.poll(PATIENCE * 1000)
                stranger.disable_monitor()
        with trpc.RPCClient(server.address, KEY) as client:
            assert client.journal().remote() == []
    assert "wrong key" in caplog.text


async def test_servers_in_one_process_each_keep_their_own_key(make_address):
    async with (
        trpc.serve(Subject(), make_address("tcp"), key=KEY) as one,
        trpc.serve(Subject(), make_address("tcp"), key=OTHER_KEY) as two,
    ):
        for server, key in [(one, KEY), (two, OTHER_KEY)]:
            async with trpc.connect(server.address, key=key) as client:
                assert await client.echo(1) == 1


def test_a_stranger_who_says_nothing_is_hung_up_on(make_address):
    with trpc.RPCServer(Subject(), KEY, heartbeat_timeout=0.05) as server:
        server.bind(make_address("unix"))
        server.start()
        with dial(server.address) as silent:
            assert read_until_hung_up(silent) == b""


def test_a_port_forward_with_nothing_behind_it_gets_an_error_that_names_both_causes(make_address):
    listener, address = listen(make_address("tcp"))
    with listener, trpc.RPCClient(address, KEY) as client:
        future = client.echo(1).remote_future()
        while not future.done():
            with listener.accept()[0] as accepted:
                accepted.shutdown(socket.SHUT_RDWR)
    assert isinstance(future.exception(), trpc.RPCAuthError)
    assert "keys differ" in str(future.exception())
    assert "port-forward" in str(future.exception())


_OTHER_USER = """
    import os, socket, sys
    os.setuid(65534)
    for name in sys.argv[1:]:
        with socket.socket(socket.AF_UNIX) as sock:
            try:
                sock.connect(name.replace("@", "\\0"))
                sock.sendall(b"trpc-unix\\x01" + bytes(33))
                print("answered" if sock.recv(1) else "refused")
            except (PermissionError, ConnectionError):
                print("refused")
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_gets_into_no_local_socket(make_address, processes):
    addresses = [make_address("unix"), make_address("ipc"), f"unix://@trpc-test-{os.getpid()}"]
    places = [address.partition("://")[2] for address in addresses]
    Path(places[0]).parent.chmod(0o755)
    for address in addresses:
        server = processes.enter_context(trpc.RPCServer(Subject()))
        server.bind(address)
        server.start()
    assert processes.script(_OTHER_USER, *places).communicate()[0].split() == ["refused"] * 3


def test_a_spawned_childs_key_works_and_is_in_no_command_line_or_environment(make_address):
    child = trpc.spawn(Subject, address=make_address("tcp"), key=KEY)
    with child as client:
        assert client.echo(1).remote() == 1
        for name in ("cmdline", "environ"):
            assert KEY.encode() not in Path(f"/proc/{child.pid}/{name}").read_bytes()
        with trpc.RPCClient(trpc.connection(client).address) as stranger:
            with pytest.raises(trpc.RPCAuthError):
                stranger.echo(1).remote()


async def test_inproc_refuses_a_key(make_address):
    for open_block in (partial(trpc.serve, {}), trpc.connect):
        with pytest.raises(ValueError, match="takes no key"):
            async with open_block(make_address("inproc"), key=KEY):
                pass


@pytest.mark.parametrize(("key", "error"), [("", ValueError), (b"", ValueError), (1234, TypeError)])
def test_an_empty_or_senseless_key_is_never_taken_for_no_key(key, error, make_address):
    address = make_address("unix")
    for make in (
        lambda: trpc.serve({}, address, key=key),
        lambda: trpc.connect(address, key=key),
        lambda: trpc.RPCServer({}, key),
        lambda: trpc.RPCClient(address, key),
        lambda: trpc.spawn(Subject, key=key),
    ):
        with pytest.raises(error, match="key") as caught:
            make()
        assert "1234" not in str(caught.value)


@pytest.mark.parametrize("line_end", ["", "\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_key_loses_a_utf_8_mark_and_a_final_line_end(encoding, line_end, tmp_path):
    (path := tmp_path / "key").write_bytes(f"clé secrète{line_end}".encode(encoding))
    assert trpc.read_key(path) == "clé secrète".encode()


def test_any_other_bytes_of_a_key_file_are_read_as_they_are(tmp_path):
    for key in (b"\xff\xfe\x00\xd8\x01", b" \n\0\x80 ", b"text ", "text".encode("utf-16")):
        (path := tmp_path / "key").write_bytes(key)
        assert trpc.read_key(str(path)) == key


def test_read_key_takes_the_file_then_the_variable_then_none(tmp_path, monkeypatch):
    (path := tmp_path / "key").write_text("from the file")
    monkeypatch.setenv("TRPC_KEY", "from the variable\n")
    assert (trpc.read_key(path), trpc.read_key()) == (b"from the file", b"from the variable")
    monkeypatch.setenv("TRPC_KEY", "")
    with pytest.raises(ValueError, match="TRPC_KEY is empty"):
        trpc.read_key()
    with pytest.raises(FileNotFoundError):
        trpc.read_key(tmp_path / "missing")
    monkeypatch.delenv("TRPC_KEY")
    assert trpc.read_key() is None


@pytest.mark.parametrize("content", [b"", b"\r\n", codecs.BOM_UTF8, bytes(1 << 17)], ids=len)
def test_an_empty_or_vast_key_file_is_refused_by_name(content, tmp_path):
    (path := tmp_path / "key").write_bytes(content)
    with pytest.raises(ValueError, match=str(path)):
        trpc.read_key(path)
