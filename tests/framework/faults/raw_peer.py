"""A peer on a plain socket that sends whatever a test tells it to, on any transport."""

import os
import socket
import ssl
import struct
from collections import deque

import cbor2

from ..certificates import server_context
from .watching import PATIENCE

HELLO, WELCOME, GOODBYE, CALL, RESULT, ITEM, END, ERROR, CANCEL, CREDIT, ACK, BULK = range(12)
UNARY, STREAM = 0, 1

_UNIX_OPENING = b"trpc-unix\x01\x00" + bytes(32)
_ZMTP_OPENING = (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\0")
_ZMTP_LONG, _ZMTP_COMMAND = 2, 4


def _locate(address):
    scheme, place = address.split("://")
    if scheme not in ("tcp", "tls"):
        return socket.AF_UNIX, place
    host, port = place.split(":")
    return socket.AF_INET, (host, int(port))


def dial(address):
    family, place = _locate(address)
    sock = socket.socket(family)
    sock.settimeout(PATIENCE)
    sock.connect(place)
    return sock


def listen(address):
    """A listening socket and its real address."""
    family, place = _locate(address)
    sock = socket.create_server(place, family=family)
    sock.settimeout(PATIENCE)
    if family == socket.AF_INET:
        address = f"{address[:3]}://127.0.0.1:{sock.getsockname()[1]}"
    return sock, address


def read_until_hung_up(sock):
    data = b""
    try:
        while part := sock.recv(1 << 16):
            data += part
    except ConnectionResetError:
        return data
    return data


def frame(*messages, tail=b""):
    head = cbor2.dumps(messages)
    return len(head).to_bytes(4) + head + tail


def call(id, method, *args, mode=UNARY, streams=0, body=None, data_size=0):
    return [
        CALL,
        id,
        body or cbor2.dumps([args, {}]),
        data_size,
        method,
        mode,
        None,
        streams,
        0,
        0,
        -1,
    ]


def _inside_tls(sock, is_server):
    """See `default_certificate`."""
    if is_server:
        return server_context(os.environ["TEST_CERTIFICATE"]).wrap_socket(sock, server_side=True)
    return ssl.create_default_context().wrap_socket(sock, server_hostname="127.0.0.1")


class RawPeer:
    def __init__(self, address, accepted=None):
        self.socket = accepted or dial(address)
        self.socket.settimeout(PATIENCE)
        if address.startswith("tls"):
            self.socket = _inside_tls(self.socket, accepted is not None)
        self._is_stream = address.startswith(("unix", "tls"))
        self._input = self.socket.makefile("rb")
        self._messages = deque()
        self._unread_opening = len(_UNIX_OPENING if self._is_stream else _ZMTP_OPENING)
        if self._is_stream:
            self.socket.sendall(_UNIX_OPENING)
        else:
            ready = b"\x05READY\x0bSocket-Type\0\0\0\x06" + (b"ROUTER" if accepted else b"DEALER")
            self.socket.sendall(_ZMTP_OPENING + bytes([_ZMTP_COMMAND, len(ready)]) + ready)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def close(self):
        # A reset, so that thousands of these leave no port waiting.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._input.close()
        self.socket.close()

    def finish_opening(self):
        if self._unread_opening:
            self._read(self._unread_opening)
            self._unread_opening = 0
            if not self._is_stream:
                self._read(self._read(2)[1])

    def greet(self, **limits):
        """Returns the limits that were agreed."""
        self.send([HELLO, "trpc", 2, limits])
        kind, _, _, agreed = self.receive()[:4]
        assert kind == WELCOME
        return agreed

    def send(self, *messages, tail=b""):
        self.send_frame(frame(*messages, tail=tail))

    def send_frame(self, data, claimed_size=None):
        self.finish_opening()
        size = claimed_size or len(data)
        header = (
            struct.pack(">II", 0, size) if self._is_stream else struct.pack(">BQ", _ZMTP_LONG, size)
        )
        self.socket.sendall(header + data)

    def send_record(self, kind, number, fd=None):
        """One of unix://'s own records."""
        socket.send_fds(self.socket, [struct.pack(">II", kind, number)], [] if fd is None else [fd])
        if fd is not None:
            os.close(fd)

    def receive(self):
        """The next message. Raises ConnectionError once the other side has hung up."""
        self.finish_opening()
        while not self._messages:
            data = self._next_frame()
            if not data:
                raise ConnectionResetError
            if len(data) > 1:  # not a probe
                self._messages.extend(cbor2.loads(data[4 : 4 + int.from_bytes(data[:4])]))
        return self._messages.popleft()

    def last_words(self):
        """Waits to be hung up on. Returns the reason, if one was given."""
        reason = ""
        try:
            while True:
                if (message := self.receive())[0] == GOODBYE:
                    reason = message[2]
        except ConnectionError:
            return reason

    def _next_frame(self):
        if self._is_stream:
            return self._read(int.from_bytes(self._read(8)[4:]))
        while True:
            flags = self._read(1)[0]
            data = self._read(int.from_bytes(self._read(8 if flags & _ZMTP_LONG else 1)))
            if not flags & _ZMTP_COMMAND:
                return data

    def _read(self, size):
        data = self._input.read(size)
        if len(data) < size:
            raise ConnectionResetError
        return data
