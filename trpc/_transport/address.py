"""Addresses."""

import ipaddress
import os
import secrets
import socket
import sys
import tempfile
from dataclasses import dataclass, field, replace
from typing import Self

_SCHEMES = ("tcp", "tls", "ipc", "inproc", "unix", "memory")
_WITH_PORT = ("tcp", "tls")
_LONGEST_PATH = 107 if sys.platform == "linux" else 103


@dataclass(frozen=True, slots=True)
class Address:
    scheme: str
    place: str  # a host, a path or a name
    port: int = 0
    #: The host's name, if `look_up` has replaced it by a number. Certificates are made out to it.
    name: str = field(default="", compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        if not isinstance(text, str):
            raise TypeError(f"an address is text, such as 'tcp://127.0.0.1:5555', not {text!r}")
        scheme, _, place = text.partition("://")
        if scheme not in _SCHEMES or not place or "\0" in place:
            raise ValueError(
                f"{text!r} is not an address; use tcp://HOST:PORT, tls://HOST:PORT, unix://PATH, "
                "ipc://PATH or inproc://NAME"
            )
        if scheme in _WITH_PORT:
            host, _, port = place.rpartition(":")
            if port == "*":
                port = "0"
            if not host or not (port.isascii() and port.isdigit() and int(port) < 65536):
                raise ValueError(
                    f"{text!r} needs a host and a port, as in {scheme}://127.0.0.1:5555"
                )
            host = "0.0.0.0" if host == "*" else host
            return cls(scheme, host.removeprefix("[").removesuffix("]"), int(port))
        if scheme in ("ipc", "unix"):
            if not place.startswith("@"):
                place = os.path.abspath(place)  # the working directory may change
            elif scheme == "ipc" or sys.platform != "linux":
                raise ValueError(f"{text!r}: only unix:// on Linux takes a name in place of a path")
            if len(os.fsencode(place)) > _LONGEST_PATH:
                raise ValueError(
                    f"the path of {text!r} is over {_LONGEST_PATH} bytes, which is all that a "
                    "socket can have; use a shorter one"
                )
        return cls(scheme, place)

    def __str__(self) -> str:
        if not self.has_port:
            return f"{self.scheme}://{self.place}"
        host = f"[{self.place}]" if ":" in self.place else self.place
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def has_port(self) -> bool:
        return self.scheme in _WITH_PORT

    @property
    def is_abstract(self) -> bool:
        return self.scheme == "unix" and self.place.startswith("@")

    @property
    def has_file(self) -> bool:
        return self.scheme in ("ipc", "unix") and not self.is_abstract

    @property
    def family(self) -> socket.AddressFamily:
        """For a host by number, or a path."""
        if not self.has_port:
            return socket.AF_UNIX
        return socket.AF_INET6 if ":" in self.place else socket.AF_INET

    @property
    def socket_name(self) -> str:
        return "\0" + self.place[1:] if self.is_abstract else self.place

    @property
    def needs_lookup(self) -> bool:
        try:
            ipaddress.ip_address(self.place)
        except ValueError:
            return self.has_port
        return False

    def look_up(self) -> list[Self]:
        """The same address by number, in each way that there is, IPv4 first. This may ask DNS."""
        if not self.needs_lookup:
            return [self]
        try:
            found = socket.getaddrinfo(self.place, self.port, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError) as error:
            raise OSError(f"the host of {self} is not known: {error}") from None
        hosts = sorted((str(entry[4][0]) for entry in found), key=lambda host: ":" in host)
        return [replace(self, place=host, name=self.place) for host in hosts]

    def is_open_to_other_hosts(self) -> bool:
        """For an address by number."""
        return self.has_port and not ipaddress.ip_address(self.place).is_loopback


def _unique_path() -> str:
    name = f"trpc-{secrets.token_hex(8)}.sock"
    path = os.path.join(tempfile.gettempdir(), name)
    return path if len(os.fsencode(path)) <= _LONGEST_PATH else f"/tmp/{name}"


def get_unique_ipc_addr() -> str:
    """An `ipc://` address that nobody else has."""
    return f"ipc://{_unique_path()}"


def unique_unix_address() -> str:
    """On Linux it has no file, so that not even a killed process leaves one behind."""
    if sys.platform == "linux":
        return f"unix://@trpc-{secrets.token_hex(16)}"
    return f"unix://{_unique_path()}"
