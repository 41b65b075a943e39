"""The shared secret: where it comes from, and the keys that are derived from it."""

import codecs
import hashlib
import os
from typing import NamedTuple

from .._runtime import Runtime, run_in_thread

_MOST_CACHED = 16
_LONGEST_KEY_FILE = 1 << 16


class DerivedKeys(NamedTuple):
    server_secret: bytes
    client_secret: bytes
    proof_key: bytes


_derived: dict[bytes, DerivedKeys] = {}


class Key:
    """Keeps a secret out of every `repr`."""

    __slots__ = ("secret",)

    def __init__(self, secret: bytes | str) -> None:
        if not isinstance(secret, bytes | bytearray | str):
            raise TypeError(f"a key is bytes or text, not {type(secret).__name__}")
        if not secret:
            raise ValueError("the key is empty; give a secret, or None for no key")
        is_text = isinstance(secret, str)
        self.secret = str(secret).encode("utf-8", "surrogateescape") if is_text else bytes(secret)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return "<key>"

    async def derive(self, runtime: Runtime) -> DerivedKeys:
        """scrypt makes each guess of a stranger's costly, and would stall the loop as long."""
        keys = _derived.get(self.secret)
        if keys is None:
            keys = await run_in_thread(runtime, "key derivation", self._stretch)
            if len(_derived) >= _MOST_CACHED:
                _derived.clear()
            _derived[self.secret] = keys
        return keys

    def _stretch(self) -> DerivedKeys:
        raw = hashlib.scrypt(self.secret, salt=b"trpc key v1", n=2**14, r=8, p=1, dklen=96)
        return DerivedKeys(raw[:32], raw[32:64], raw[64:])


def read_key(path: str | os.PathLike[str] | None = None) -> bytes | None:
    """The key in a file or, without one, in the variable TRPC_KEY. None if there is neither.

    The key is those bytes, less UTF-8's byte-order mark and a final line end.
    """
    if path is None:
        source, key = "TRPC_KEY", os.environb.get(b"TRPC_KEY")
        if key is None:
            return None
    else:
        source = f"the key file {os.fspath(path)}"
        with open(path, "rb") as file:
            key = file.read(_LONGEST_KEY_FILE + 1)
        if len(key) > _LONGEST_KEY_FILE:
            raise ValueError(f"{source} is over {_LONGEST_KEY_FILE} bytes; is it the right file?")
    key = key.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
    if not key:
        raise ValueError(f"{source} is empty; put a secret in it")
    return key
