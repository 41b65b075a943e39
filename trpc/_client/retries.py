"""A retry by middleware sends what was first sent, or fails.

Middleware is given the caller's own objects, and each `proceed` encodes them anew. Another task may
have written to them since the first time, and the retry would then quietly be another call.
"""

from collections.abc import Callable
from contextlib import ExitStack

from .._errors import RPCEncodeError
from .request import Encoded, Values


class RetryGuard:
    _first: tuple[Values, Encoded] | None = None
    _locks: ExitStack | None = None

    def __init__(self, method: str, encode: Callable[[Values], Encoded]) -> None:
        self._method = method
        self._encode = encode

    def check(self, values: Values, encoded: Encoded, *, is_stream: bool) -> None:
        """Before each attempt. Middleware may put other objects in the request meanwhile."""
        if self._first is None:
            args, kwargs, metadata = values
            self._first = Values([*args], {**kwargs}, {**(metadata or {})}), encoded
            if is_stream:  # it may last too long for a lock
                encoded.snapshot()
            elif encoded.parcels:
                self._locks = ExitStack()
                self._locks.enter_context(encoded.unchanging())
        elif not self._first[1].is_same_as(self._encode(self._first[0])):
            raise RPCEncodeError(
                f"cannot send the arguments of {self._method!r} again: they have been changed in "
                "place since the first attempt. To send others, put new objects in the request"
            )

    def close(self) -> None:
        if self._locks is not None:
            self._locks.close()
