"""Dataclasses and NamedTuples. Their fields' types are not checked, here or in a local call."""

import dataclasses
import inspect
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any

from ..costs import check_hashes
from . import defaults
from .defaults import Default, is_same
from .record import ITEMS, UNSET, Record, Refused

_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, UserDict, list, UserList, deque, set)
_FROZEN_CONTAINERS = (tuple, frozenset)


class NamedTupleRecord(Record):
    def __init__(self, cls: Any) -> None:
        given = getattr(cls, "_field_defaults", {})
        fields = {n: defaults.constant(given[n]) if n in given else None for n in cls._fields}
        super().__init__(cls, fields)

    def read_fields(self, instance: Any) -> dict[str, Any]:
        if tuple.__len__(instance) != len(self.names):
            raise TypeError("it does not have one item for each field")
        return dict(zip(self.names, tuple.__iter__(instance)))  # noqa: B905 (a keyword is slow)

    def columns(self, instances: list[Any]) -> list[list[Any]] | None:
        if self.has_attributes or self.cls.__iter__ is not tuple.__iter__:
            return None
        return [*map(list, zip(*instances, strict=True))]

    def decode_all(self, rows: Sequence[Any]) -> list[Any] | None:
        if len(self.names) < 2 or not self.have_only_fields(rows):
            return None
        return [*map(tuple.__new__, repeat(self.cls), map(itemgetter(*self.names), rows))]

    def build(self, fields: dict[str, Any], values: dict[str, Any]) -> Any:
        return tuple.__new__(self.cls, map(fields.__getitem__, self.names))


class ObjectRecord(Record):
    """A class whose fields are attributes. It may also be a container, as a ModelOutput is."""

    def __init__(self, cls: Any, fields: Mapping[str, Default | None]) -> None:
        super().__init__(cls, fields)
        self._container = _container_base(cls)
        # The fields that are properties, or other descriptors with a setter.
        self._computed = [
            name
            for name in fields
            if self.attributes.is_descriptor(name)
            and inspect.isdatadescriptor(self.attributes.member(name))
        ]
        self.not_attributes -= {*self._computed}  # a descriptor may store a value under its name
        if self._container is not None:
            self.marks = frozenset({ITEMS})
        if self._container in (UserDict, UserList):
            self.not_attributes.add("data")
        self.needs_finishing = bool(self._computed)
        slots = self.attributes.slots
        self._slots = [(name, slots[name].__set__) for name in fields if name in slots]
        self._in_dict = [name for name in fields if name not in (*slots, *self._computed)]
        # Whether the fields are all in the instance's dict, and nothing can be anywhere else.
        self._is_plain = self.attributes.has_dict and not (
            slots or self._computed or self._container
        )

    def encode(self, instance: Any) -> dict[str, Any]:
        if self._is_plain and (values := instance.__dict__.copy()).keys() == self.names:
            return values  # type: ignore[no-any-return]
        values = super().encode(instance)
        if self._container is not None:
            values[ITEMS] = _items_of(instance, self._container, values)
        return values

    def read_fields(self, instance: Any) -> dict[str, Any]:
        try:
            return dict(zip(self.names, self._read_all(instance)))  # noqa: B905 (a keyword is slow)
        except AttributeError:
            unset = sorted(name for name in self.may_be_unset if not hasattr(instance, name))
        values = {name: getattr(instance, name) for name in self.names if name not in unset}
        return values | {UNSET: unset}

    def columns(self, instances: list[Any]) -> list[list[Any]] | None:
        if not self.names or self._container is not None:
            return None
        if not self.has_attributes:
            try:
                return [[*map(attrgetter(name), instances)] for name in self.names]
            except AttributeError:  # a field is unset
                return None
        if not self._is_plain:
            return None
        dicts = [*map(vars, instances)]
        if sum(map(len, dicts)) != len(self.names) * len(dicts):
            return None
        try:
            return [[*map(itemgetter(name), dicts)] for name in self.names]
        except KeyError:  # a field is left to the class, and an attribute makes up the count
            return None

    def build(self, fields: dict[str, Any], values: dict[str, Any]) -> Any:
        if self._is_plain:
            instance = object.__new__(self.cls)
            instance.__dict__.update(fields)
            return instance
        if self._container is None:
            instance = object.__new__(self.cls)
        else:
            instance = _new_container(self.cls, self._container, values)
        self.set_fields(instance, fields)
        return instance

    def set_fields(self, instance: Any, fields: dict[str, Any]) -> None:
        for name, set_slot in self._slots:
            if name in fields:
                set_slot(instance, fields[name])
        for name in self._in_dict:
            if name in fields:
                instance.__dict__[name] = fields[name]

    def finish(self, instance: Any, values: dict[str, Any]) -> None:
        """A descriptor's setter may convert, so it runs only if the attributes were not enough."""
        for name in self._computed:
            if name not in values:
                value = self.fill(name, self.fields[name], values)
                object.__setattr__(instance, name, value)
            elif not _holds(instance, name, values[name]):
                object.__setattr__(instance, name, values[name])
                if not _holds(instance, name, values[name]):
                    raise TypeError(f"setting the field {name!r} would change its value")

    def decode_all(self, rows: Sequence[Any]) -> list[Any] | None:
        if not self._is_plain or self.needs_finishing or inspect.isabstract(self.cls):
            return None
        if not self.have_only_fields(rows):
            return None
        instances = [*map(object.__new__, repeat(self.cls, len(rows)))]
        deque(map(object.__setattr__, instances, repeat("__dict__"), rows), maxlen=0)
        return instances


class DataclassRecord(ObjectRecord):
    def __init__(self, cls: Any) -> None:
        fields = dataclasses.fields(cls)
        super().__init__(cls, {field.name: defaults.of_dataclass_field(field) for field in fields})
        self.may_be_unset = set_later(self, fields)


def set_later(record: Record, fields: Iterable[Any]) -> frozenset[str]:
    """The fields that the constructor neither takes nor gives a default."""
    return frozenset(f.name for f in fields if not f.init and record.fields[f.name] is None)


def _holds(instance: Any, name: str, value: Any) -> bool:
    try:
        return is_same(getattr(instance, name), value)
    except (AttributeError, KeyError):  # the descriptor has nothing stored yet
        return False


def _container_base(cls: type) -> Any:
    for base in cls.__mro__:
        is_built_in = inspect.isbuiltin(vars(base).get("__new__")) or base is defaultdict
        if is_built_in and base not in (object, *_CONTAINERS, *_FROZEN_CONTAINERS):
            raise Refused(f"its base {base.__name__} holds a value that is no field")
    return next((b for b in (*_CONTAINERS, *_FROZEN_CONTAINERS) if issubclass(cls, b)), None)


def _items_of(instance: Any, base: Any, fields: dict[str, Any]) -> list[Any]:
    if base is deque and instance.maxlen is not None:
        raise TypeError("its maxlen would be lost")
    if not issubclass(base, Mapping):
        return [*(instance.data if base is UserList else base.__iter__(instance))]
    pairs = instance.data.items() if base is UserDict else base.items(instance)
    # An item that is also a field, as all of a ModelOutput's are, is sent once.
    return [
        [key] if type(key) is str and key in fields and fields[key] is item else [key, item]
        for key, item in pairs
    ]


def _new_container(cls: Any, base: Any, values: dict[str, Any]) -> Any:
    items = values.get(ITEMS, [])
    if type(items) is not list:
        raise TypeError("its items are not a list")
    if base in (set, frozenset):
        check_hashes(items)
    if base in _FROZEN_CONTAINERS:
        return base.__new__(cls, items)
    instance = base.__new__(cls)
    if not issubclass(base, Mapping):
        base.__init__(instance, items)
        return instance
    if any(type(item) is not list for item in items):
        raise TypeError("its items are not pairs")
    check_hashes([item[0] for item in items])
    base.__init__(instance)
    for item in items:
        # Not through the class's own __setitem__, which may refuse, or set a field.
        base.__setitem__(instance, item[0], item[1] if len(item) > 1 else values[item[0]])
    return instance
