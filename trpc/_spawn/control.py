"""The socket between a parent and its child, for the plan, orders to stop, and reports."""

import socket
import struct
from contextlib import suppress
from typing import Any

from .._codec import Admitted, Decoder, Encoder, Parcel, Received
from .._limits import Limits
from .._runtime import Runtime

_LIMITS = Limits()
_SIZES = struct.Struct(">QQ")  # of a message's body, and of its data


def _named_by(factory: Any) -> Admitted:
    """A factory's parameters admit their classes, as an endpoint's do."""
    admitted = Admitted(only_parameters=True)
    admitted.add([factory] if callable(factory) else [])
    return admitted


def pack(value: Any, subject: str, factory: object = None) -> list[bytes]:
    """[body, data]. Apart from the rest of a message, it can be decoded after the imports."""
    payload = Encoder(_LIMITS, _named_by(factory)).encode(value, subject)
    return [payload.body, payload.data()] if isinstance(payload, Parcel) else [payload, b""]


def unpack(parts: list[bytes], factory: object = None) -> Any:
    return Decoder(_LIMITS, None, _named_by(factory)).decode(
        Received(parts[0], memoryview(parts[1]))
    )


def frame(value: Any) -> bytes:
    body, data = pack(value, "a message between a parent and its child")
    return _SIZES.pack(len(body), len(data)) + body + data


async def send(runtime: Runtime, sock: socket.socket, message: bytes) -> None:
    rest = memoryview(message)
    while rest:
        try:
            rest = rest[sock.send(rest) :]
        except BlockingIOError:
            await runtime.wait_ready(sock.fileno(), write=True)


async def receive(runtime: Runtime, sock: socket.socket) -> Any:
    """Raises ConnectionError at the end of the stream."""
    data = bytearray()
    while missing := _missing_bytes(data):
        await runtime.wait_ready(sock.fileno())
        with suppress(BlockingIOError):
            data += _receive_some(sock, missing)
    return _unframe(data)


def receive_blocking(sock: socket.socket) -> Any:
    data = bytearray()
    while missing := _missing_bytes(data):
        data += _receive_some(sock, missing)
    return _unframe(data)


def _missing_bytes(data: bytearray) -> int:
    size = _SIZES.size + (sum(_SIZES.unpack_from(data)) if len(data) >= _SIZES.size else 0)
    return size - len(data)


def _receive_some(sock: socket.socket, most: int) -> bytes:
    if part := sock.recv(min(most, 1 << 20)):
        return part
    raise ConnectionResetError("the other process has gone")


def _unframe(data: bytearray) -> Any:
    end_of_body = _SIZES.size + _SIZES.unpack_from(data)[0]
    return unpack([bytes(data[_SIZES.size : end_of_body]), bytes(data[end_of_body:])])
