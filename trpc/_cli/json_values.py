"""Values to JSON and back, with a form for each kind that JSON lacks."""

import base64
import datetime as dt
import json
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from .._codec import Unregistered
from .._codec.records import ITEMS, UNSET
from .._connection.failures import summarize

_BYTES = "$bytes"


def from_json(document: str | bytes) -> Any:
    return json.loads(document, object_hook=_revive)


def _revive(members: dict[str, Any]) -> Any:
    if members.keys() != {_BYTES}:
        return members
    try:
        return base64.b64decode(members[_BYTES], validate=True)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_BYTES} takes text in base64: {error}") from error


def to_json(value: Any) -> Any:
    """What strict JSON can hold."""
    if convert := _BY_LIBRARY.get(type(value).__module__.partition(".")[0]):
        value = convert(value)
    match value:
        case None | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case list() | tuple() | deque():
            return [to_json(item) for item in value]
        case dict():
            return _mapping(value)
        case set() | frozenset():
            return _in_order([to_json(item) for item in value])
        case bytes() | bytearray():
            return {_BYTES: base64.b64encode(value).decode()}
        case complex():
            return {"real": to_json(value.real), "imag": to_json(value.imag)}
        case dt.date() | dt.time():
            return value.isoformat()
        case dt.timedelta():
            return value.total_seconds()
        case Unregistered(value=dict() as fields):
            return _mapping(
                {key: item for key, item in fields.items() if key not in (ITEMS, UNSET)}
            )
        case Unregistered():
            return to_json(value.value)
        case type():  # numpy's, as a dtype
            return value.__name__
        case BaseException():
            return summarize(value)
    return _array(value) if hasattr(value, "tolist") else str(value)


def _mapping(mapping: dict[Any, Any]) -> Any:
    pairs = [[to_json(key), to_json(value)] for key, value in mapping.items()]
    members = {key if isinstance(key, str) else json.dumps(key): value for key, value in pairs}
    return members if len(members) == len(pairs) else pairs  # 1 and "1" would be one name


def _in_order(items: list[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=json.dumps)


def _array(array: Any) -> Any:
    """A numpy array or scalar, or a tensor."""
    if getattr(array.dtype, "kind", None) == "M":  # or nanoseconds would come as bare integers
        array = array.astype(str)
    plain = array.tolist()
    return str(plain) if hasattr(plain, "tolist") else to_json(plain)  # a long double stays itself


def _of_pandas(value: Any) -> Any:
    match type(value).__name__:
        case "NAType" | "NaTType":
            return None
        case "DataFrame":
            rows = [*value.itertuples(index=False, name=None)]
            return {"columns": value.columns, "index": value.index, "data": rows}
        case "Series":
            return {"name": value.name, "index": value.index, "data": [*value]}
    return [*value] if hasattr(value, "tolist") else value


def _of_pillow(value: Any) -> Any:
    if not hasattr(value, "tobytes"):
        return value
    plain = {"mode": value.mode, "size": value.size, "pixels": value.tobytes()}
    return plain | {"palette": value.getpalette()} if value.mode in ("P", "PA") else plain


_BY_LIBRARY: dict[str, Callable[[Any], Any]] = {
    "pandas": _of_pandas,
    "pyarrow": lambda table: table.to_pylist(),
    "PIL": _of_pillow,
    "transformers": dict,
}
