"""An input is `[target, steps]` in CBOR. Whatever it holds, only two errors may come of it."""

import sys

import cbor2
import numpy as np

from trpc._codec import Decoder, Encoder, Received
from trpc._connection.failures import to_error
from trpc._errors import ProtocolError, RPCEncodeError
from trpc._protocol import Code, Failure

from .records import play_records
from .sessions import LIMITS, ClientEnd, ServerEnd
from .trees import bytes_of

_DECODER = Decoder(LIMITS)
_ENCODER = Encoder(LIMITS)
# Objects that a library may make once, as for a class or a table that it fills on demand.
_FIRST_USE = 20_000


def play_values(steps):
    for step in steps:
        match step:
            case ["value", body, data]:
                data = bytes_of(data)
                body = bytes_of(body)
                blocks = sys.getallocatedblocks()
                value = _DECODER.decode(Received(body, memoryview(data)) if data else body)
                built = sys.getallocatedblocks() - blocks
                assert built < _FIRST_USE + 8 * len(body), "a small input has built a large value"
                if isinstance(value, np.ndarray):
                    assert value.nbytes <= len(data) + len(body), (
                        "an array holds more than was sent"
                    )
                _ENCODER.encode(value, "an echo")  # as a handler may
            case ["cause", body]:
                str(to_error(Failure(Code.RAISED, "it raised", "", bytes_of(body))).cause)


TARGETS = {
    "values": play_values,
    "server": lambda steps: ServerEnd().play(steps),
    "client": lambda steps: ClientEnd().play(steps),
    "records": play_records,
}


def feed(data):
    """Returns the refusal, or None if the input was accepted."""
    if not data:  # libFuzzer's first
        return None
    target, steps = cbor2.loads(data)
    try:
        TARGETS[target](steps)
    except (ProtocolError, RPCEncodeError) as refusal:
        return refusal
    return None
