"""An input is `[target, steps]` in CBOR. Whatever it holds, only two errors may come of it."""

import tracemalloc
from contextlib import suppress

import cbor2
import numpy as np

from trpc._codec import Admitted, Decoder, Encoder, Received
from trpc._connection.failures import to_error
from trpc._errors import ProtocolError, RPCEncodeError
from trpc._protocol import Code, Failure

from .records import play_records
from .trees import bytes_of
from .wires import LIMITS, ClientEnd, ServerEnd

_DECODER = Decoder(LIMITS)
_SERVERS_DECODER = Decoder(LIMITS, None, Admitted(only_parameters=True))
_ENCODER = Encoder(LIMITS)
# In bytes, for any input, and for each byte of its body.
_MEMORY_FOR_ANY = 4 << 20
_MEMORY_PER_BYTE = 1024


def _peak_memory(payload):
    """Of decoding it, whether it is accepted or refused."""
    tracemalloc.start()
    try:
        with suppress(ProtocolError, RPCEncodeError):
            _SERVERS_DECODER.decode(payload)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _check_memory(payload, body, data):
    allowed = _MEMORY_FOR_ANY + _MEMORY_PER_BYTE * len(body) + 2 * len(data)
    # Twice, since a library may fill a table or import a module on first use.
    assert any(_peak_memory(payload) < allowed for _ in range(2)), "a small input allocated much"


def play_values(steps):
    for step in steps:
        match step:
            case ["value", body, data]:
                data = bytes_of(data)
                body = bytes_of(body)
                payload = Received(body, memoryview(data)) if data else body
                _check_memory(payload, body, data)
                value = _DECODER.decode(payload)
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
