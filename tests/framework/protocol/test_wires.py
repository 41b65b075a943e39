import ast
from pathlib import Path

import cbor2
import pytest

import trpc
from trpc._errors import ProtocolError
from trpc._limits import KIB, LARGE, MAX_FRAME_SIZE, MIB, Limits
from trpc._protocol import ClientWire, Code, Failure, Kind, Method, Mode, Offer, ServerWire
from trpc._protocol.messages import (
    ACK,
    BULK,
    CALL,
    CANCEL,
    CHUNK,
    CREDIT,
    END,
    ERROR,
    HELLO,
    ITEM,
    ITEMS,
    RESULT,
    VERSION,
    WELCOME,
    pack_frame,
    unpack_frame,
)

from .ends import End, exchange, identify, payload, ready_ends


def call(id, mode=Mode.UNARY, streams=0, time_left=None):
    return [CALL, id, b"body", 0, "method", mode, time_left, streams, 0, 0, -1]


def test_the_handshake_agrees_on_the_lower_of_each_limit():
    client = End(ClientWire, max_nesting=10, max_in_flight=9000)
    server = End(ServerWire, max_nesting=20, max_in_flight=7)
    exchange(client, server)
    server.wire.welcome(Offer())
    exchange(client, server)
    assert client.wire.limits == server.wire.limits == Limits(max_nesting=10, max_in_flight=7)


def test_the_handshake_tells_the_client_how_each_method_is_run():
    offer = Offer({"add": Method(Kind.FUNCTION), "embed": Method(Kind.BATCHED, 8, 0.5, True)}, 3, 7)
    client, server = End(ClientWire), End(ServerWire)
    exchange(client, server)
    server.wire.welcome(offer)
    exchange(client, server)
    assert client.wire.offer == offer


def test_a_ping_is_answered_behind_a_large_call_although_no_slot_is_free():
    client, server = ready_ends(max_in_flight=1)
    client.wire.start_call("method", payload(1, 8 * MIB), Mode.UNARY)
    number = client.wire.ping()
    while client.wire.pongs < number:
        assert not server.wire.calls or not client.wire.outbox.holds(0)
        assert exchange(client, server)
    assert [event[0] for event in server.take_events()] == ["call"]
    assert client.take_events() == [("status",)]


@pytest.mark.parametrize(
    ("wire", "greeting"),
    [
        (ServerWire, [HELLO, "trpc", 1, {}, ["drain", "queue"]]),
        (ServerWire, [HELLO, "trpc", VERSION + 1, "any", "fields"]),
        (ClientWire, [WELCOME, "trpc", 1, {}]),
        (ClientWire, [WELCOME, "trpc", VERSION + 1, {}]),
    ],
)
def test_another_version_gets_an_error_that_names_both_and_says_to_upgrade(wire, greeting):
    older, newer = sorted([greeting[2], VERSION])
    with pytest.raises(ProtocolError, match=f"version {older}.*version {newer}; upgrade"):
        End(wire).hear(greeting)


async def test_a_client_of_another_version_is_told_so(backend, address, monkeypatch):
    greet = ClientWire._greet

    def greet_as_version_zero(wire, kind):
        with monkeypatch.context() as patch:
            patch.setattr("trpc._protocol.messages.VERSION", 0)
            greet(wire, kind)

    monkeypatch.setattr(ClientWire, "_greet", greet_as_version_zero)
    async with trpc.serve({}, address) as server, trpc.connect(server.address) as client:
        with pytest.raises(trpc.RPCConnectionLost, match="version 0, and the other") as caught:
            await client.anything()
    assert not caught.value.may_have_run


def test_nothing_is_called_before_the_handshake():
    with pytest.raises(ProtocolError, match="out of place"):
        End(ServerWire).hear(call(0))


def test_whatever_is_ready_goes_in_one_frame():
    client, _ = ready_ends()
    for number in range(100):
        client.wire.start_call("method", payload(number, 100), Mode.UNARY)
    client.flush()
    assert len(client.sent) == 1


def test_only_a_payload_over_a_mebibyte_is_overtaken():
    client, server = ready_ends()
    for number, size in enumerate([LARGE, 4, LARGE + 1, 4, 5 * MIB, LARGE]):
        client.wire.start_call("method", payload(number, size), Mode.UNARY)
    exchange(client, server)
    assert [identify(event[3])[0] for event in server.take_events()] == [0, 1, 3, 5, 2, 4]


def test_a_large_payload_travels_in_chunks_under_credit():
    client, server = ready_ends()
    client.wire.start_call("method", payload(1, 20 * MIB), Mode.UNARY)
    for _ in range(10):
        client.flush()
    assert sum(len(frame) for frame, _ in client.sent) < 2 * MIB + 300 * KIB
    assert max(len(frame) for frame, _ in client.sent) <= 512 * KIB
    exchange(client, server)
    assert identify(server.take_events()[0][3]) == (1, 20 * MIB)


def test_the_largest_batch_fits_a_frame():
    client, server = ready_ends()
    client.wire.start_call("m" * 256, payload(0, 255 * KIB), Mode.UNARY)
    for number in range(600):
        client.wire.start_call("€" * 256, payload(number, LARGE if number == 250 else 4), 0)
    client.flush()
    assert max(len(frame) for frame, _ in client.sent) <= MAX_FRAME_SIZE
    exchange(client, server)
    assert len(server.take_events()) == 601


def test_a_reply_to_an_unknown_finished_or_cancelled_call_is_dropped_and_counted():
    client, _ = ready_ends()
    finished, cancelled = (client.wire.start_call("m", b"", Mode.UNARY) for _ in range(2))
    client.hear([RESULT, finished, b"first", 0])
    client.wire.cancel(cancelled)
    client.hear(
        [RESULT, finished, b"again", 0],
        [RESULT, cancelled, b"late", 0],
        [ITEM, 70, b"", 0],
        [END, 71],
        [ERROR, 72, Code.RAISED, "", None, None],
    )
    assert client.take_events() == [("result", finished, b"first"), ("confirmed", cancelled, False)]
    assert (client.wire.dropped_replies, client.wire.calls) == (5, {})


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([call(0), call(0)], "reuses a live id"),
        ([call(0, streams=2), call(2)], "reuses a live id"),
        ([call(2), call(0, streams=2)], "reuses a live id"),
        ([call(0), call(1), call(2)], "max_in_flight=2"),
        ([call(0, streams=1), [ITEM, 1, b"", 0]], "overstepped its credit"),
        ([call(0, Mode.STREAM), [CREDIT, 0, -1, 0]], "taken back"),
        ([call(0, mode=4)], "malformed"),
        ([call(0, time_left=float("nan"))], "malformed"),
        ([call(0, Mode.ONE_WAY, streams=1)], "malformed"),
        ([[ACK, 0, 1, 0]], "never sent"),
        ([[CHUNK, 0]], "no payload"),
        ([[BULK, 2 * MIB, 1, False], [CHUNK, -8], [CANCEL, 0]], "stands between"),
        ([[BULK, 1 << 40, 1, False]], "outside the limits"),
        ([[BULK, 2 * MIB, 1, True]], "is not"),
        (
            [[BULK, 2 * MIB, 1, False], [CALL, 0, None, 0, "m", 0, None, 0, 0, 0, -1]],
            "before its payload",
        ),
        ([[CALL, 0, b"", 9, "m", 0, None, 0, 0, 0, -1]], "more bytes"),
        ([[RESULT, 0, b"", 0]], "out of place"),
        ([[HELLO, "trpc", VERSION, {}]], "out of place"),
        ([[CANCEL, "0"]], "wrong fields"),
        ([[CANCEL]], "wrong fields"),
        ([[99]], "kind 99"),
    ],
)
def test_a_client_that_breaks_the_rules_is_dropped(messages, reason):
    _, server = ready_ends(max_in_flight=2)
    with pytest.raises(ProtocolError, match=reason):
        server.hear(*messages)


@pytest.mark.parametrize(
    ("messages", "reason"),
    [([[CHUNK, -8]], "no payload"), ([[BULK, 2 * MIB, 1, False], [CHUNK, -9]], "not the chunk")],
)
def test_a_bare_chunk_must_be_as_announced_and_belong_to_a_payload(messages, reason):
    _, server = ready_ends()
    server.hear(*messages)
    with pytest.raises(ProtocolError, match=reason):
        server.receive(bytes(8))


@pytest.mark.parametrize("limits", [{"max_stream_items": 2}, {"max_stream_bytes": 5}])
def test_a_server_that_oversteps_a_streams_credit_is_dropped(limits):
    client, _ = ready_ends(**limits)
    item = [ITEM, client.wire.start_call("m", b"", Mode.STREAM), b"abc", 0]
    client.hear(item, item)
    with pytest.raises(ProtocolError, match="overstepped its credit"):
        client.hear(item)


@pytest.mark.parametrize(
    "frame",
    [b"", b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1\x01", b"\0\0\0\1\x80unclaimed", cbor2.dumps([[0]])],
)
def test_what_is_no_frame_is_refused(frame):
    with pytest.raises(ProtocolError):
        ready_ends()[1].receive(frame)


def test_the_goodbye_comes_behind_every_reply_that_was_made():
    client, server = ready_ends()
    id = client.wire.start_call("m", b"", Mode.UNARY)
    exchange(client, server)
    server.wire.send_result(id, payload(1, 5 * MIB))
    server.wire.say_goodbye(Failure(Code.CANCELLED, "bye"))
    exchange(client, server)
    assert [event[0] for event in client.take_events()] == ["result", "goodbye"]


def test_the_protocol_imports_no_loop_socket_or_clock():
    imported = set()
    for path in (Path(trpc.__file__).parent / "_protocol").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    assert "cbor2" in imported
    assert not imported & {"trio", "anyio", "asyncio", "zmq", "socket", "time", "threading"}


@pytest.mark.parametrize("id", [0, 24, 2**40])
@pytest.mark.parametrize("size", [0, 23, 70_000])
def test_a_frame_is_ordinary_cbor_however_it_was_packed(id, size):
    for message in (
        [RESULT, id, bytes(size), 0],
        [CALL, id, bytes(size), 0, "é", 1, None, 2, 0, 0, -1],
    ):
        plain = cbor2.dumps([message])
        for _ in range(2):  # the second time, its last fields are remembered
            frame = pack_frame([message], [])
            assert int.from_bytes(frame[:4]) == len(frame) - 4
            assert cbor2.loads(frame[4:]) == unpack_frame(frame)[0] == [message]
            assert unpack_frame(len(plain).to_bytes(4) + plain)[0] == [message]


@pytest.mark.parametrize("bodies", [[], [1], [b"a"] * 3, [b"abcde", b"a"], [bytes(LARGE + 1)]])
def test_a_run_of_items_is_held_to_the_same_rules_as_single_ones(bodies):
    client, _ = ready_ends(max_stream_items=2, max_stream_bytes=5)
    with pytest.raises(ProtocolError):
        client.hear([ITEMS, client.wire.start_call("m", b"", Mode.STREAM), bodies])
    assert client.take_events() == []
