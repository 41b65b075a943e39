"""The first bytes on `unix://` and `tls://`, in which both sides prove the key."""

import hmac
import os

from .._errors import ProtocolError, RPCAuthError
from .address import Address
from .stream_link import StreamLink

_MAGIC = b"trpc-unix\x01"
_PROOF_SIZE = 32


class Greeting:
    """Both sides say whether they have a key, with a nonce. With keys, each then proves its own.

    The proofs cover `channel`, which names one TLS connection. So whoever sits between two
    connections cannot pass a proof from one to the other.
    """

    def __init__(
        self, link: StreamLink, address: Address, key: bytes | None, channel: bytes = b""
    ) -> None:
        self._link = link
        self._address = address
        self._key = key
        self._channel = channel
        self._own = _MAGIC + bytes([key is not None]) + os.urandom(32)

    async def as_client(self) -> None:
        await self._link.send_greeting(self._own)
        theirs = await self._receive_opening()
        if self._compare_keys(theirs):
            await self._link.send_greeting(self._proof(b"client", self._own + theirs))
            await self._receive_proof(self._proof(b"server", self._own + theirs))

    async def as_server(self) -> None:
        theirs = await self._receive_opening()
        await self._link.send_greeting(self._own)
        if self._compare_keys(theirs):
            try:
                await self._receive_proof(self._proof(b"client", theirs + self._own))
            except RPCAuthError:
                await self._link.send_greeting(bytes(_PROOF_SIZE))  # it gives nothing away
                raise
            await self._link.send_greeting(self._proof(b"server", theirs + self._own))

    def _compare_keys(self, theirs: bytes) -> bool:
        has_key = self._key is not None
        if bool(theirs[len(_MAGIC)]) != has_key:
            lacking = "the other side" if has_key else "this side"
            raise RPCAuthError(f"at {self._address}, {lacking} has no key; give both the same one")
        return has_key

    def _proof(self, role: bytes, openings: bytes) -> bytes:
        assert self._key is not None
        return hmac.digest(self._key, role + openings + self._channel, "sha256")

    async def _receive_proof(self, expected: bytes) -> None:
        if not hmac.compare_digest(await self._receive(_PROOF_SIZE), expected):
            raise RPCAuthError(f"the keys differ at {self._address}; give both sides the same one")

    async def _receive_opening(self) -> bytes:
        return await self._receive(len(self._own), _MAGIC)

    async def _receive(self, size: int, prefix: bytes = b"") -> bytes:
        data = b""
        while len(data) < size:
            data += await self._link.receive_greeting(size - len(data))
            if not prefix.startswith(data[: len(prefix)]):
                scheme = self._address.scheme
                hint = " (is it on ipc://?)" if scheme == "unix" else ""
                raise ProtocolError(
                    f"the peer does not speak this version of trpc's {scheme}:// protocol{hint}"
                )
        return data
