"""Why a value cannot be sent, and what to do about it."""

from collections.abc import Generator
from typing import Any, cast

from .._limits import MAX_CBOR_SIZE, Limits
from . import registry
from .libraries import library_of
from .records import ATTRIBUTE, has_fields
from .tags import Unsendable, type_name

# By the name of a library's class, what to send in place of a value that derives from it.
_PLAIN_FORMS = {
    "DataFrame": "pandas.DataFrame() of it",
    "Series": "pandas.Series() of it",
    "Array": "a pyarrow.table() that holds it",
    "Image": ".copy() of it",
    "BatchEncoding": "dict() of it",
    "BatchFeature": "dict() of it",
}
_LEAVE_OUT = "make it a functools.cached_property, which does not"


def cure_for(value: Any) -> str:
    if hasattr(value, "__await__"):
        return "await it, and send its result"
    if type(value).__module__.startswith(("trpc._client", "trpc._blocking")):
        return "a client or a session belongs to its connection; send an address, or data"
    if isinstance(value, Generator) or hasattr(value, "__aiter__"):
        return "make a list of it; a method streams by using `yield` itself"
    for base in type(value).__mro__[1:]:
        if base in registry.by_type:
            return (
                f"trpc.register it too, or register its base {type_name(base)} with "
                "subclasses=True, encode= and decode="
            )
        if base.__name__ in _PLAIN_FORMS and library_of(cast(Any, base)):
            return f"send {_PLAIN_FORMS[base.__name__]}, or admit it with trpc.register"
    if callable(value):
        return "send data instead: code never crosses the wire"
    if type(value).__module__.startswith("pandas") and type(value).__name__.endswith("Dtype"):
        return "send str() of it"
    if isinstance(value, memoryview):
        return "send bytes() of it"
    if isinstance(value, tuple) and type(value).__module__.startswith("pandas."):
        return "send tuple() of it, or use itertuples(name=None)"
    if registry.needs_no_coder(type(value)):
        return (
            "name it in an endpoint's annotations and give `connect` the service's class "
            "(for `spawn`, a pool or a group: `service=`, or a return annotation on the factory), "
            "or admit it with trpc.register on both sides"
        )
    for base in (int, float, str, bytes, list, tuple, dict, set):
        if isinstance(value, base):
            return f"convert it with {base.__name__}(), or admit it with trpc.register"
    return "admit it with trpc.register on both sides"


def blame_attribute(error: Unsendable, owner: Any) -> None:
    """If the error's path has just left an attribute of a record that is no field, say so."""
    start = f"['{ATTRIBUTE}"
    is_first = _LEAVE_OUT not in error.cure
    if is_first and error.path and error.path[-1].startswith(start) and has_fields(type(owner)):
        name = error.path[-1].removeprefix(start).removesuffix("']")
        error.cure = (
            f"the attribute {name!r} of {type_name(type(owner))} travels with its fields: "
            f"{_LEAVE_OUT}. To send it, {error.cure}"
        )


def too_deep(limits: Limits) -> Unsendable:
    problem = f"a value past the nesting limit (max_nesting={limits.max_nesting})"
    return Unsendable(problem, "flatten it, and check that it does not contain itself")


def too_large(cbor_size: int, data_size: int, limits: Limits) -> Unsendable:
    if (size := cbor_size + data_size) > limits.max_message_size:
        problem = f"{size} bytes or more, past max_message_size={limits.max_message_size}"
        return Unsendable(problem, "stream it in parts, or raise the limit", located=False)
    problem = f"more than the {MAX_CBOR_SIZE >> 20} MiB of max_message_size that may be CBOR"
    return Unsendable(problem, "stream it in parts, or use arrays or bytes", located=False)


def check_size(cbor_size: int, data_size: int, limits: Limits) -> None:
    if cbor_size > MAX_CBOR_SIZE or cbor_size + data_size > limits.max_message_size:
        raise too_large(cbor_size, data_size, limits)
