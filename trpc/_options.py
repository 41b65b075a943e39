"""The options of `serve` and `connect`, their defaults and their checks."""

import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, Self, TypedDict

from ._codec import Admitted, pin_device
from ._limits import GIB, Limits, check_count, check_seconds
from ._middleware import Middleware
from ._transport import Key, TransportSettings


class _SharedOptions(TypedDict, total=False):
    key: bytes | str | None
    tls: ssl.SSLContext | None
    middleware: Sequence[Middleware]
    tensor_device: Any
    heartbeat_timeout: float
    close_timeout: float
    max_shared_memory: int
    max_message_size: int
    max_nesting: int
    max_in_flight: int
    max_buffered_bytes: int
    max_calls: int
    max_stream_items: int
    max_stream_bytes: int


class ServerOptions(_SharedOptions, total=False):
    max_stream_threads: int
    thread_timeout: float
    allow_remote_shutdown: bool
    insecure: bool
    cancel_again_after: float | None


class ServeOptions(ServerOptions, total=False):
    num_workers: int  # RPCServer takes it by position


class ClientOptions(_SharedOptions, total=False):
    connect_timeout: float


class ConnectOptions(ClientOptions, total=False):
    timeout: float | None  # RPCClient takes it by position


@dataclass(frozen=True, kw_only=True)
class Settings:
    limits: Limits
    key: Key | None = None
    tls: ssl.SSLContext | None = None
    middleware: Sequence[Middleware] = ()
    tensor_device: Any = None
    heartbeat_timeout: float = 10.0
    close_timeout: float = 1.0
    max_shared_memory: int = 4 * GIB
    # No option: the classes that the annotations of this block's service name.
    admitted: Admitted = field(default_factory=Admitted)

    @classmethod
    def names(cls) -> set[str]:
        return {f.name for f in (*fields(cls), *fields(Limits))} - {"limits", "admitted"}

    @classmethod
    def pick(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """This side's share of options that were given for both sides."""
        return {name: options[name] for name in options.keys() & cls.names()}

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        check_names(options, cls.names())
        own = dict(options)
        limits = Limits(**{f.name: own.pop(f.name) for f in fields(Limits) if f.name in own})
        if own.get("key") is not None:
            own["key"] = Key(own["key"])
        own["tensor_device"] = pin_device(own.get("tensor_device"))
        return cls(limits=limits, **own)

    def __post_init__(self) -> None:
        if not isinstance(self.middleware, Sequence) or not all(map(callable, self.middleware)):
            raise TypeError(f"middleware must be a list of async functions: {self.middleware!r}")
        if not isinstance(self.tls, ssl.SSLContext | None):
            raise TypeError(f"tls takes an ssl.SSLContext, not {type(self.tls).__name__}")
        check_seconds("close_timeout", self.close_timeout)
        check_seconds("heartbeat_timeout", self.heartbeat_timeout)
        if not self.heartbeat_timeout:
            raise ValueError("heartbeat_timeout must be above 0")
        if self.max_shared_memory != 0:
            check_count("max_shared_memory", self.max_shared_memory)

    @property
    def transport(self) -> TransportSettings:
        return TransportSettings(self.key, self.heartbeat_timeout, self.max_shared_memory, self.tls)


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    num_workers: int = 4
    max_stream_threads: int = 1024
    thread_timeout: float = 5.0
    allow_remote_shutdown: bool = False
    insecure: bool = False
    cancel_again_after: float | None = None
    admitted: Admitted = field(default_factory=lambda: Admitted(only_parameters=True))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("num_workers", self.num_workers)
        check_count("max_stream_threads", self.max_stream_threads)
        check_seconds("thread_timeout", self.thread_timeout)
        if self.cancel_again_after is not None:
            check_seconds("cancel_again_after", self.cancel_again_after)


@dataclass(frozen=True, kw_only=True)
class ClientSettings(Settings):
    connect_timeout: float = 30.0
    timeout: float | None = None

    @classmethod
    def for_service(cls, service: object, options: Mapping[str, Any]) -> Self:
        """`service` is its class or its factory. Anything else admits nothing."""
        settings = cls.parse(options)
        settings.admitted.add_service(service)
        return settings

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seconds("connect_timeout", self.connect_timeout)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout)


def check_names(options: Mapping[str, Any], known: set[str]) -> None:
    for name in options.keys() - known:
        nearest = get_close_matches(name, known, 1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise TypeError(f"there is no option {name!r}{hint}")
