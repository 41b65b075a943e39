"""What `client.method` is."""

import inspect
from functools import partial
from types import MethodType
from typing import Any, Self

from .._methods import offered_by


class RemoteMethod(partial[Any]):
    """A partial of a call's type, its caller and its name, so that calling it runs no code of ours.

    The rest is for `help` and `inspect`, and is worked out only when they ask.
    """

    __slots__ = ("service",)

    #: The class that the method belongs to, if it is known.
    service: type | None

    def __repr__(self) -> str:
        return f"<trpc remote method {self.__name__!r}>"

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """`help` shows a signature only for a function, or for an object that has this."""
        return self

    @property
    def __name__(self) -> str:
        return str(self.args[1])

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        original = self._original()
        return None if original is None else inspect.getdoc(original)

    @property
    def __signature__(self) -> inspect.Signature:
        try:
            return inspect.signature(self._original() or _unknown)
        except ValueError:  # a built-in method may not tell
            return inspect.signature(_unknown)

    def _original(self) -> Any:
        """The service's own method, without its `self`."""
        service, name = self.service, self.__name__
        if service is None or name not in offered_by(service):
            return None
        function = getattr(service, name)
        takes_self = not isinstance(
            inspect.getattr_static(service, name), staticmethod | classmethod
        )
        return MethodType(function, service) if takes_self else function


def _unknown(*args, **kwargs):  # type: ignore[no-untyped-def]
    """Has the signature of a method whose class is not known."""
