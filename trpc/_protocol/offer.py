"""What a server says in the handshake: how it runs each method, and on how many threads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Final, NamedTuple, Self

from .._errors import ProtocolError

# With the longest names, this many still fit into a frame. Further methods go unlisted.
_MOST_METHODS = 1500


class Kind:
    FUNCTION: Final = "function"
    COROUTINE: Final = "coroutine"
    GENERATOR: Final = "generator"
    ASYNC_GENERATOR: Final = "async generator"
    BATCHED: Final = "batched"
    SESSION: Final = "session"


class Method(NamedTuple):
    kind: str
    # These three are the options of a batched method.
    batch_size: int = 1
    batch_wait: float = 0.0
    is_idempotent: bool = False


_UNLISTED = Method(Kind.COROUTINE)


@dataclass(frozen=True, slots=True)
class Offer:
    methods: Mapping[str, Method] = field(default_factory=dict)
    threads: int = 1
    stream_threads: int = 1

    def method(self, name: str) -> Method:
        """One that is not listed may have been registered since, so the server must be asked."""
        return self.methods.get(name, _UNLISTED)

    def may_be_session(self, name: str) -> bool:
        return name not in self.methods or self.methods[name].kind == Kind.SESSION

    def to_fields(self) -> list[Any]:
        return [
            dict(islice(self.methods.items(), _MOST_METHODS)),
            self.threads,
            self.stream_threads,
        ]

    @classmethod
    def from_fields(cls, listed: dict[Any, Any], threads: int, stream_threads: int) -> Self:
        methods = {}
        for name, parts in listed.items():
            if type(parts) is not list or [*map(type, parts)] != [str, int, float, bool]:
                raise ProtocolError("in the handshake, a method has the wrong fields")
            method = methods[name] = Method(*parts)
            if method.batch_size < 1 or math.isnan(method.batch_wait):
                raise ProtocolError("in the handshake, a method has impossible batches")
        if threads < 1 or stream_threads < 1:
            raise ProtocolError("in the handshake, the server has no threads")
        return cls(methods, threads, stream_threads)
