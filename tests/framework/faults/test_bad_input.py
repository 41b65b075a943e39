"""A peer that sends junk or breaks the protocol is dropped, and the others go on."""

import os
import pickle
import random
import resource
import socket
import tempfile
from contextlib import suppress

import cbor2
import pytest
from cbor2 import CBORTag

import trpc

from ..processes import Processes, resident_bytes
from .raw_peer import (
    ACK,
    BULK,
    CREDIT,
    HELLO,
    ITEM,
    RESULT,
    STREAM,
    WELCOME,
    RawPeer,
    call,
    dial,
    frame,
    listen,
    read_until_hung_up,
)
from .subject import Subject
from .watching import PATIENCE

MIB = 1 << 20
TENSOR, REGISTERED, STREAM_ARGUMENT = 57618, 57619, 57621


class _Bomb:
    def __reduce__(self):
        return os._exit, (99,)


@pytest.fixture(scope="module", params=["unix", "ipc", "tcp"])
def shared_server(request):
    with tempfile.TemporaryDirectory(prefix="trpc-") as folder, Processes() as processes:
        place = "127.0.0.1:0" if request.param == "tcp" else f"{folder}/socket"
        server = processes.server(Subject, f"{request.param}://{place}")
        with trpc.RPCClient(server.address, timeout=PATIENCE) as server.bystander:
            server.bystander.echo(1).remote()
            with open(f"/proc/{server.pid}/statm") as statm:
                cap = int(statm.read().split()[0]) * resource.getpagesize() + 512 * MIB
            resource.prlimit(server.pid, resource.RLIMIT_AS, (cap, cap))
            yield server


@pytest.fixture
def server(shared_server):
    """A server under a cap on memory, which must run no `note`, import nothing and go on."""
    bystander = shared_server.bystander
    modules, memory = bystander.modules().remote(), resident_bytes(shared_server.pid)
    yield shared_server
    assert "ran" not in bystander.journal().remote()
    assert bystander.modules().remote() == modules
    assert resident_bytes(shared_server.pid) - memory < 32 * MIB
    assert trpc.connection(bystander).statistics().connections_made == 1


def _note(value=None, **options):
    return call(0, "note", "ran", value, **options)


_ARGUMENTS = cbor2.dumps([["ran"], {}])
_BAD_FRAMES = {
    "junk": random.Random(0).randbytes(300),
    "a pickle": pickle.dumps(_Bomb()),
    "an HTTP request": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "a truncated frame": frame(_note())[:-3],
    "bytes that nothing claims": frame([ACK, 0, 0, 0], tail=b"more"),
    "a pickle as arguments": frame(_note(body=pickle.dumps(_Bomb()))),
    "truncated CBOR": frame(_note(body=_ARGUMENTS[:-2])),
    "CBOR with bytes after it": frame(_note(body=_ARGUMENTS + b"\0")),
    "a list of 2**60 items": frame(_note(body=b"\x82\x9b" + (2**60).to_bytes(8))),
    "bytes of 2**40": frame(_note(body=b"\x82\x81\x5b" + (2**40).to_bytes(8))),
    "a value 100,000 deep": frame(_note(body=b"\x82" + b"\x81" * 100_000 + b"\0\xa0")),
    "a regular expression": frame(_note(CBORTag(35, "(a+)+"))),
    "a tensor whose shape and buffer disagree": frame(
        _note(CBORTag(TENSOR, ["float32", 4, [1000], 8, False, False]), data_size=8), tail=bytes(8)
    ),
    "a tensor without its buffer": frame(
        _note(CBORTag(TENSOR, ["float32", 4, [2**38], 2**40, False, False]))
    ),
    "a payload past max_message_size": frame([BULK, 2 << 30, 1, False]),
    "a payload with too much CBOR": frame([BULK, 0, 64 * MIB + 1, False]),
    "an attachment that is not there": frame([BULK, 2 * MIB, 1, True]),
    "a second greeting": frame([HELLO, "trpc", 2, {}]),
    "a server's message": frame([RESULT, 0, b"\0", 0]),
    "an acknowledgement of nothing": frame([ACK, 0, 1000, 0]),
    "credit taken back": frame([CREDIT, 0, -1, 0]),
}


@pytest.mark.parametrize("kind", _BAD_FRAMES)
def test_junk_drops_its_peer_and_nothing_is_run_or_imported(server, kind):
    with RawPeer(server.address) as peer:
        peer.greet()
        peer.send_frame(_BAD_FRAMES[kind])
        assert "dropped" in peer.last_words()
        with suppress(ConnectionError):  # only libzmq keeps the socket open
            peer.send(_note())


@pytest.mark.parametrize("kind", ["junk", "a pickle", "an HTTP request"])
def test_junk_in_place_of_the_transports_opening_is_hung_up_on(server, kind):
    with dial(server.address) as sock:
        sock.settimeout(PATIENCE / 4)  # well within the heartbeat
        sock.sendall(_BAD_FRAMES[kind])
        assert b"trpc\x01" not in read_until_hung_up(sock)


def test_a_frame_that_claims_gigabytes_is_hung_up_on(server):
    with RawPeer(server.address) as peer:
        peer.greet()
        peer.send_frame(b"the start", claimed_size=2**32 - 1)
        assert peer.last_words() == ""


def test_a_call_before_the_greeting_is_not_run(server):
    with RawPeer(server.address) as peer:
        peer.send(_note())
        assert "out of place" in peer.last_words()


def test_a_type_that_a_peer_names_is_not_imported(server):
    with RawPeer(server.address) as peer:
        peer.greet()
        peer.send(call(0, "echo", CBORTag(REGISTERED, ["wave.Error", ["x"]])))
        assert peer.receive()[:2] == [RESULT, 0]


_STRANGERS = pytest.mark.parametrize(
    ("protocol", "version", "problem"),
    [
        ("grpc", 2, "does not speak trpc"),
        ("trpc", 1, "version 1, and the other version 2; upgrade"),
        ("trpc", 3, "version 2, and the other version 3; upgrade"),
    ],
)


@_STRANGERS
def test_a_client_of_another_protocol_or_version_is_told_so(server, protocol, version, problem):
    with RawPeer(server.address) as peer:
        peer.send([HELLO, protocol, version, {}], _note())
        assert problem in peer.last_words()


@pytest.mark.parametrize("limit", [0, -1, 1.5, "many", None])
def test_a_greeting_with_a_senseless_limit_is_refused(server, limit):
    with RawPeer(server.address) as peer:
        peer.send([HELLO, "trpc", 2, {"max_in_flight": limit}], _note())
        assert "max_in_flight" in peer.last_words()


_WAIT = call(0, "wait_for", "never")
_BREACHES = {
    "reuses a live id": ({}, [_WAIT, _note()]),
    "max_in_flight": ({"max_in_flight": 1}, [_WAIT, call(1, "note", "ran")]),
    "max_buffered_bytes": ({"max_buffered_bytes": 4}, [_WAIT, call(1, "note", "ran")]),
    "outside the limits": ({"max_message_size": 100}, [_note("x" * 100)]),
    "overstepped its credit": (
        {},
        [call(0, "wait_for", CBORTag(STREAM_ARGUMENT, 0), streams=1), [ITEM, 1, b"\0", 0]],
    ),
}


@pytest.mark.parametrize("breach", _BREACHES)
def test_a_client_that_oversteps_what_was_agreed_is_dropped(server, breach):
    limits, messages = _BREACHES[breach]
    with RawPeer(server.address) as peer:
        assert peer.greet(**limits).items() >= limits.items()
        peer.send(*messages)
        assert breach in peer.last_words()


def test_a_dropped_clients_calls_are_cancelled(server):
    with RawPeer(server.address) as peer:
        peer.greet()
        peer.send(call(5, "count", mode=STREAM))
        assert peer.receive()[1] == 5
        peer.send_frame(b"junk")
        server.bystander.saw("stream closed").remote()


@pytest.fixture
def impostor(remote_address):
    """A real client, and the raw end of its connection, which has had the client's greeting."""
    listener, address = listen(remote_address)
    with listener, trpc.RPCClient(address, timeout=PATIENCE, max_stream_items=4) as client:
        with RawPeer(address, listener.accept()[0]) as peer:
            assert peer.receive()[0] == HELLO
            yield client, peer


@_STRANGERS
def test_a_server_of_another_protocol_or_version_gives_an_error_that_says_so(
    impostor, protocol, version, problem
):
    client, peer = impostor
    peer.send([WELCOME, protocol, version, {}])
    with pytest.raises(trpc.RPCConnectionLost, match=problem) as caught:
        client.echo(1).remote()
    assert not caught.value.may_have_run


@pytest.mark.parametrize(
    "reply",
    [b"junk", frame([RESULT, 0, pickle.dumps(_Bomb()), 0]), frame([BULK, 2**40, 1, False])],
    ids=["junk", "a pickle", "a terabyte"],
)
def test_a_server_that_replies_with_junk_is_dropped(impostor, reply):
    client, peer = impostor
    peer.send([WELCOME, "trpc", 2, {}, {}, 1, 1])
    future = client.echo(1).remote_future()
    peer.receive()
    peer.send_frame(reply)
    assert isinstance(future.exception(PATIENCE), trpc.RPCConnectionLost)
    peer.last_words()


def test_a_server_that_oversteps_a_streams_credit_is_dropped(impostor):
    client, peer = impostor
    peer.send([WELCOME, "trpc", 2, {}, {}, 1, 1])
    with client.count().remote_streaming() as stream:
        peer.receive()
        peer.send(*[[ITEM, 0, cbor2.dumps(number), 0] for number in range(5)])
        assert [next(stream) for _ in range(4)] == [0, 1, 2, 3]
        with pytest.raises(trpc.RPCConnectionLost, match="overstepped its credit"):
            next(stream)


@pytest.mark.parametrize(("served", "dialled"), [("ipc", "unix"), ("unix", "ipc")])
async def test_mixing_up_unix_and_ipc_gives_an_error_that_says_so(served, dialled, make_address):
    async with trpc.serve(Subject(), make_address(served)) as server:
        async with trpc.connect(server.address.replace(served, dialled, 1)) as client:
            with pytest.raises(trpc.RPCError, match=r"is it on ipc://|of this scheme"):
                await client.echo(1).remote_async(PATIENCE)


def _hang_up_unread(sock):
    sock.recv(1, socket.MSG_PEEK)


def _hang_up_having_read(sock):
    sock.recv(1 << 16)


@pytest.mark.parametrize("hang_up", [socket.socket.close, _hang_up_unread, _hang_up_having_read])
def test_a_listener_that_always_hangs_up_without_a_word_gives_an_error(hang_up, make_address):
    # libzmq does, whenever our opening reaches it before it has sent its own.
    listener, address = listen(make_address("unix"))
    with listener, trpc.RPCClient(address) as client:
        future = client.echo(1).remote_future()
        while not future.done():
            with listener.accept()[0] as accepted:
                hang_up(accepted)
    assert isinstance(future.exception(), trpc.RPCConnectionLost)
    assert "is it on ipc://" in str(future.exception())
    assert not future.exception().may_have_run


def test_a_server_that_hangs_up_once_as_it_goes_is_waited_for(make_address):
    listener, address = listen(make_address("unix"))
    with listener, trpc.RPCClient(address) as client:
        future = client.echo(1).remote_future()
        with listener.accept()[0]:
            listener.close()
        with trpc.RPCServer(Subject()) as server:
            server.bind(address)
            server.start()
            assert future.result(PATIENCE) == 1
