"""The wire, byte for byte. A change that fails these tests needs a new version of the protocol.

`python -m tests.framework.protocol.test_recorded` records that version.
"""

import dataclasses
import datetime as dt
import decimal
import json
import uuid
import zoneinfo
from pathlib import Path

import numpy as np
import pytest

import trpc
from trpc._codec import Decoder, Encoder, Parcel, Received
from trpc._limits import LARGE, Limits
from trpc._protocol import ClientWire, Failure, Method, Offer, ServerWire
from trpc._transport import Key

from .ends import End, exchange, payload

FILE = Path(__file__).with_name("wire.json")
RECORDING = json.loads(FILE.read_text())


@trpc.register(name="recorded.Point")
@dataclasses.dataclass
class Point:
    x: int
    y: float


def tensor():
    return pytest.importorskip("torch").tensor([[1, 2]]).bfloat16()


VALUES = {
    "plain": lambda: {"a": [None, True, -1, 2**70, -(2**70), 0.5, "é", b"\0"]},
    "collections": lambda: ((1,), {2}, frozenset({3}), {(4,): 5}),
    "buffers": lambda: [bytearray(b"ab"), bytearray(b"c")],
    "long bytes": lambda: bytes(16384),
    "lone surrogate": lambda: "\ud800",
    "numbers": lambda: [1 + 2j, decimal.Decimal("1.50"), uuid.UUID(int=7)],
    "dates": lambda: [dt.date(2026, 1, 2), dt.time(3, 4, 5, 6, fold=1), dt.timedelta(1, 2, 3)],
    "zones": lambda: [
        dt.datetime(2026, 1, 2, 3, tzinfo=dt.timezone(dt.timedelta(hours=1), "one")),
        dt.datetime(2026, 1, 2, 3, tzinfo=zoneinfo.ZoneInfo("UTC")),
    ],
    "numpy": lambda: [np.array([[1, 2]], "<i2"), np.float32(1.5)],
    "small arrays": lambda: {str(n): np.array([n], "<i2") for n in range(16)},
    "torch": tensor,
    "registered": lambda: Point(1, 2.0),
    "exception": lambda: KeyError("k"),
}


def squeeze(data):
    """As hex, with the zeros at the end only counted."""
    kept = bytes(data).rstrip(b"\0")
    return [kept.hex(), len(data) - len(kept)]


def expand(squeezed):
    return bytes.fromhex(squeezed[0]) + bytes(squeezed[1])


def encode(value):
    encoded = Encoder(Limits()).encode(value, "a value")
    parts = (encoded.body, encoded.data()) if isinstance(encoded, Parcel) else (encoded, b"")
    return [squeeze(part) for part in parts]


@pytest.mark.parametrize("name", VALUES)
def test_a_value_is_sent_as_recorded_and_the_recording_arrives_as_that_value(name):
    value = VALUES[name]()
    assert encode(value) == RECORDING["values"][name]
    body, data = map(expand, RECORDING["values"][name])
    assert repr(Decoder(Limits()).decode(Received(body, memoryview(data)))) == repr(value)


class RecordingEnd(End):
    def __init__(self, wire_type, frames):
        super().__init__(wire_type, max_stream_items=4)
        self.frames = frames

    def deliver_one(self, to):
        self.frames.append([type(self.wire).__name__, *squeeze(self.sent[0][0])])
        super().deliver_one(to)


def converse():
    """Every kind of message. Returns the frames, which each end has also had to accept."""
    frames = []
    client, server = RecordingEnd(ClientWire, frames), RecordingEnd(ServerWire, frames)
    calls, answers = client.wire, server.wire
    large = Parcel(b"\xf6", [memoryview(bytes(LARGE))])
    steps = [
        lambda: answers.welcome(Offer({"add": Method("batched", 8, 0.5, True)}, 4, 16)),
        lambda: calls.start_call("add", payload(1, 4), 0),
        lambda: answers.send_result(0, payload(2, 4)),
        lambda: [
            calls.start_call("both", payload(3, 9), 1, 2.5, 1),
            calls.start_call("x", b"1", 2),
        ],
        lambda: [answers.send_end(3), answers.grant(2, 4, 4 * LARGE)],
        lambda: [calls.send_item(2, payload(4, 9)), calls.end_stream(2)],
        lambda: [answers.send_item(1, b"a"), answers.send_item(1, b"b")],
        lambda: answers.send_error(1, Failure("stream", "message", "traceback", b"\xf6")),
        lambda: calls.start_call("large", large, 0),
        lambda: calls.cancel(4),
        lambda: [answers.send_end(4), answers.release_call(len(large))],
        lambda: [
            calls.start_call("abandoned", Parcel(b"\xf6", [memoryview(bytes(3 * LARGE))]), 0),
            client.flush(),
            calls.cancel(5),
        ],
        calls.ping,
        calls.watch_threads,
        lambda: answers.report_held_threads(1),
        lambda: calls.start_call("turn", b"1", 0, window=1, turn=2),
        lambda: answers.report_queued(6, True),
        lambda: calls.start_call("open", b"1", 3),
        lambda: answers.send_opened(7, {"step": Method("function")}),
        lambda: [calls.start_call("step", b"1", 0, within=7), calls.leave(7, True)],
        lambda: calls.join_group("group"),
        lambda: answers.answer_join("yes"),
        lambda: answers.announce_drain(Failure("refused", "draining")),
        lambda: answers.say_goodbye(Failure("cancelled", "bye")),
    ]
    exchange(client, server)
    for step in steps:
        step()
        exchange(client, server)
    assert client.take_events()[-1] == ("goodbye", Failure("cancelled", "bye"))
    return frames


def test_a_conversation_with_every_kind_of_message_has_the_recorded_frames():
    assert converse() == RECORDING["frames"]


def test_a_key_is_stretched_as_recorded():
    assert [part.hex() for part in Key("secret")._stretch()] == RECORDING["key"]


if __name__ == "__main__":
    values = {name: encode(make()) for name, make in VALUES.items()}
    FILE.write_text(json.dumps(RECORDING | {"values": values, "frames": converse()}, indent=1))
