"""The states of a connection and of a call, to be read against docs/reference/wire.md.

Each table maps a state and a kind of message to the next state. A message that has no entry is
out of place, and its sender is dropped.
"""

from typing import Final, Literal

from .messages import (
    ABANDON,
    ACK,
    BULK,
    CALL,
    CANCEL,
    CHUNK,
    CREDIT,
    DRAIN,
    END,
    ERROR,
    GOODBYE,
    HELD,
    HELLO,
    ITEM,
    ITEMS,
    JOIN,
    JOINED,
    LEAVE,
    OPENED,
    PING,
    PONG,
    QUEUED,
    RESULT,
    WATCH,
    WELCOME,
    Mode,
)

ConnectionState = Literal[
    "awaiting hello", "serving", "awaiting welcome", "calling", "draining", "closed"
]
_FROM_EITHER = (ITEM, ITEMS, END, CANCEL, CREDIT, ACK, BULK, CHUNK, ABANDON)
_FROM_CLIENT = (*_FROM_EITHER, CALL, PING, WATCH, LEAVE, JOIN)
_FROM_SERVER = (*_FROM_EITHER, RESULT, ERROR, QUEUED, PONG, HELD, OPENED, JOINED)

# By the message that arrives.
CONNECTION: dict[ConnectionState, dict[int, ConnectionState]] = {
    # A server's end.
    "awaiting hello": {HELLO: "serving", GOODBYE: "closed"},
    "serving": {**dict.fromkeys(_FROM_CLIENT, "serving"), GOODBYE: "closed"},
    # A client's end.
    "awaiting welcome": {WELCOME: "calling", GOODBYE: "closed"},
    "calling": {**dict.fromkeys(_FROM_SERVER, "calling"), DRAIN: "draining", GOODBYE: "closed"},
    "draining": {**dict.fromkeys(_FROM_SERVER, "draining"), GOODBYE: "closed"},
    # What is left of the last frame is ignored.
    "closed": {},
}

# A call's first state is its mode.
OPEN: Final = 4
CANCELLED: Final = 5
ENDED: Final = 6

# As its client sees it, by the answer that arrives or the CANCEL that it sends. To the server a
# call is simply live, from its CALL until its one answer.
CALL_STATES: dict[int, dict[int, int]] = {
    Mode.UNARY: {RESULT: ENDED, ERROR: ENDED, CANCEL: CANCELLED},
    Mode.STREAM: {END: ENDED, ERROR: ENDED, CANCEL: CANCELLED},
    Mode.ONE_WAY: {END: ENDED, ERROR: ENDED, CANCEL: CANCELLED},
    Mode.SESSION: {OPENED: OPEN, ERROR: ENDED, CANCEL: CANCELLED},
    OPEN: {END: ENDED, ERROR: ENDED, CANCEL: CANCELLED},
    CANCELLED: {RESULT: ENDED, END: ENDED, ERROR: ENDED},
    ENDED: {},
}
