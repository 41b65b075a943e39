"""Which of a class's attributes are methods that it offers. Both a server and its clients ask."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

MARK = "__trpc_endpoint__"
BATCHED = "__trpc_batched__"
SESSION = "__trpc_session__"


class BatchOptions(NamedTuple):
    max_size: int
    max_wait: float
    idempotent: bool


def batch_options(function: object) -> BatchOptions | None:
    """What `@trpc.batched` was given, also for a function that wraps a batched one."""
    options = getattr(function, BATCHED, None)
    return options if isinstance(options, BatchOptions) else None


def session_kind(function: object) -> str | None:
    """For a `@trpc.session` method, or one that wraps it: "plain" or "async"."""
    while isinstance(function, functools.partial):
        function = function.func
    kind = getattr(function, SESSION, None)
    return kind if type(kind) is str else None


def _function_of(attribute: Any) -> Any:
    """The function behind a class's attribute, or None if that is no method."""
    if isinstance(attribute, staticmethod | classmethod):
        attribute = attribute.__func__
    if isinstance(attribute, functools.partialmethod):
        return attribute.func
    binds = hasattr(type(attribute), "__get__") or inspect.isbuiltin(attribute)
    return attribute if binds and callable(attribute) and not inspect.isclass(attribute) else None


def offered_in(
    namespaces: Iterable[Mapping[str, Any]], *, marked_only: bool = False
) -> dict[str, Any]:
    """The functions by name. A later namespace overrides an earlier one."""
    functions: dict[str, Any] = {}
    marked = set()
    for namespace in namespaces:
        for name, attribute in namespace.items():
            functions[name] = function = _function_of(attribute)
            if getattr(function, MARK, False) is True:
                marked.add(name)  # an override is marked as well
    return {
        name: function
        for name, function in functions.items()
        if function is not None
        and not name.startswith("_")
        and (name in marked or not (marked or marked_only) or session_kind(function))
    }


def offered_by(cls: type, *, marked_only: bool = False) -> dict[str, Any]:
    return offered_in(map(vars, reversed(cls.__mro__)), marked_only=marked_only)
