"""The standard library's value types, each as a tag and a pair of functions."""

import datetime as dt
import decimal
import pathlib
import uuid
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from . import tags

# Dividing takes time in the square of a number's length, and a range or a Fraction is made by it.
MOST_BITS = 1 << 14
_FACTORIES: dict[str | None, Any] = {c.__name__: c for c in (list, dict, set, int, float, str)}
_FACTORIES[None] = None
_PATHS = {
    cls.__name__: cls
    for cls in (
        pathlib.PurePosixPath,
        pathlib.PureWindowsPath,
        pathlib.PosixPath,
        pathlib.WindowsPath,
    )
}


def _date_parts(day: dt.date) -> list[Any]:
    return [day.year, day.month, day.day]


def _time_parts(time: dt.time | dt.datetime) -> list[Any]:
    return [time.hour, time.minute, time.second, time.microsecond, time.tzinfo, time.fold]


def _zone_parts(zone: zoneinfo.ZoneInfo) -> list[Any]:
    if zone.key is None:
        raise tags.Unsendable("a ZoneInfo that was read from a file", "make it from its key")
    return [zone.key]


def _zone(key: str) -> zoneinfo.ZoneInfo:
    try:
        return zoneinfo.ZoneInfo(key)
    except (zoneinfo.ZoneInfoNotFoundError, OSError) as error:
        raise tags.Unbuildable(f"this host does not know the time zone {key!r}") from error


def _time(*parts: Any) -> dt.time:
    hour, minute, second, microsecond, zone, fold = parts
    return dt.time(hour, minute, second, microsecond, zone, fold=fold)


def _datetime(year: int, month: int, day: int, *time: Any) -> dt.datetime:
    return dt.datetime.combine(dt.date(year, month, day), _time(*time))


def _complex(real: Any, imaginary: Any) -> complex:
    return complex(tags.expect(float, real), tags.expect(float, imaginary))


def _decimal(text: str) -> decimal.Decimal:
    return decimal.Decimal(str.__str__(text))


def _ordered_dict_parts(mapping: OrderedDict[Any, Any]) -> list[Any]:
    items = dict(mapping.items())
    # torch keeps its modules' versions there, and `load_state_dict` reads them.
    if "_metadata" in vars(mapping):
        return [items, {"_metadata": vars(mapping)["_metadata"]}]
    return [items]


def _ordered_dict(items: Any, attributes: Any = None) -> OrderedDict[Any, Any]:
    mapping = OrderedDict(tags.expect(dict, items))
    if attributes is not None:
        vars(mapping)["_metadata"] = tags.expect(dict, attributes)["_metadata"]
    return mapping


def _deque(items: Any, maxlen: int | None) -> deque[Any]:
    return deque(tags.expect(list, items), maxlen)


def _default_dict_parts(mapping: defaultdict[Any, Any]) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if mapping.default_factory is factory:
            return [name, dict(mapping)]
    raise tags.Unsendable(
        "a defaultdict whose factory is not list, dict, set, int, float or str",
        "convert it with dict(): code never crosses the wire",
    )


def _default_dict(factory: str | None, items: Any) -> defaultdict[Any, Any]:
    return defaultdict(_FACTORIES[factory], tags.expect(dict, items))


def _short_ints(*numbers: int) -> list[int]:
    if any(type(number) is not int or number.bit_length() > MOST_BITS for number in numbers):
        problem = f"a range or Fraction that is not made of ints of at most {MOST_BITS} bits"
        raise tags.Unsendable(problem, "send its parts")
    return list(numbers)


def _range_parts(span: range) -> list[int]:
    return _short_ints(span.start, span.stop, span.step)


def _path_parts(path: pathlib.PurePath) -> list[str]:
    return [type(path).__name__, str(path)]


def _path(name: str, text: Any) -> pathlib.PurePath:
    try:
        return _PATHS[name](tags.expect(str, text))
    except NotImplementedError as error:
        raise tags.Unbuildable(f"this system has no {name}; send a Pure{name}") from error


# For each type: (its tag, its parts, the value from its parts)
_Table = dict[type, tuple[int, Callable[[Any], list[Any]], Callable[..., Any]]]

# A program's registration of one of these has no effect.
FIXED: _Table = {
    complex: (tags.COMPLEX, lambda z: [z.real, z.imag], _complex),
    decimal.Decimal: (tags.DECIMAL, lambda number: [str(number)], _decimal),
    uuid.UUID: (tags.UUID, lambda id: [id.bytes], lambda raw: uuid.UUID(bytes=raw)),
    dt.date: (tags.DATE, _date_parts, dt.date),
    dt.time: (tags.TIME, _time_parts, _time),
    dt.datetime: (tags.DATETIME, lambda when: _date_parts(when) + _time_parts(when), _datetime),
    dt.timedelta: (tags.TIMEDELTA, lambda d: [d.days, d.seconds, d.microseconds], dt.timedelta),
    dt.timezone: (tags.TIMEZONE, lambda zone: list(zone.__getinitargs__()), dt.timezone),
    zoneinfo.ZoneInfo: (tags.ZONEINFO, _zone_parts, _zone),
}

# A program's registration of one of these wins.
DEFAULT: _Table = {
    OrderedDict: (tags.ORDERED_DICT, _ordered_dict_parts, _ordered_dict),
    Counter: (tags.COUNTER, lambda c: [dict(c)], lambda items: Counter(tags.expect(dict, items))),
    deque: (tags.DEQUE, lambda queue: [list(queue), queue.maxlen], _deque),
    defaultdict: (tags.DEFAULT_DICT, _default_dict_parts, _default_dict),
    range: (tags.RANGE, _range_parts, lambda *parts: range(*_short_ints(*parts))),
    slice: (
        tags.SLICE,
        lambda span: [[span.start, span.stop, span.step]],
        lambda parts: slice(*tags.expect(list, parts)),
    ),
    Fraction: (
        tags.FRACTION,
        lambda ratio: _short_ints(int(ratio.numerator), int(ratio.denominator)),
        lambda *parts: Fraction(*_short_ints(*parts)),
    ),
    **dict.fromkeys(_PATHS.values(), (tags.PATH, _path_parts, _path)),
}
