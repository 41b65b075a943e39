"""The dict that a record travels as, and how an instance is rebuilt from it.

The dict has the fields by name, so that either side can gain a field first, and the instance's
other attributes with a dot before their names. No constructor or hook runs on arrival: the sender's
have run already, and one that converts a field would convert it a second time.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any

from ..attributes import attributes_of
from ..tags import expect, step
from .checks import Check
from .defaults import OPAQUE, Default, is_same

# What the dict may hold beside fields and attributes.
ITEMS = "__items__"
UNSET = "__unset__"
ATTRIBUTE = "."
# Between the names of the fields that are at their defaults.
SEPARATOR = "\0"


class Refused(TypeError):
    """A record's class whose instances must not be built, or cannot be. It says why."""


class Record:
    """One class. Each kind of record says how to read its fields, and how to build from them."""

    # Whether building one runs the program's code, which may make a list of a long range.
    runs_code = False
    needs_finishing = False
    # The keys that this kind reads, beside its fields.
    marks: frozenset[str] = frozenset()
    # The fields that an instance may lack.
    may_be_unset: frozenset[str] = frozenset()

    def __init__(self, cls: Any, fields: Mapping[str, Default | None]) -> None:
        self.cls = cls
        self.fields = dict(fields)
        self.names = self.fields.keys()
        self.attributes = attributes_of(cls)
        # What an instance may hold that does not travel as an attribute.
        self.not_attributes = {*fields}
        self.has_attributes = self.attributes.has_dict or bool(
            self.attributes.slots.keys() - self.names
        )
        # attrgetter gives a tuple only for two names or more, so two follow that every object has.
        self._read_all = attrgetter(*fields, "__class__", "__class__")
        self._defaults = {name: default for name, default in fields.items() if default}
        self.has_defaults = bool(self._defaults)
        self._default_values = [default.value for default in self._defaults.values()]
        self._known_defaults = [*zip(self._defaults, self._default_values, strict=True)]

    def encode(self, instance: Any) -> dict[str, Any]:
        values = self.read_fields(instance)
        if self.has_attributes:
            for name, value in self.attributes.read(instance).items():
                if name not in self.not_attributes:
                    values[ATTRIBUTE + name] = value
        return values

    def columns(self, instances: list[Any]) -> list[list[Any]] | None:
        """A short cut for a long list: the values of each field, if those are all there is."""
        return None

    def at_default(self, values: dict[str, Any]) -> str:
        """The names of the fields that are at their defaults."""
        return SEPARATOR.join(
            [
                name
                for name, default in self._known_defaults
                if (value := values.get(name, default)) is default
                or (
                    (type(value) is type(default) or default is OPAQUE)
                    and self.is_default(name, value, values)
                )
            ]
        )

    def at_default_in_rows(self, rows: list[dict[str, Any]]) -> str:
        """The names of the fields that are at their defaults in every row."""
        return SEPARATOR.join(
            name
            for name, default in self._known_defaults
            if self._are_default(name, [row.get(name, default) for row in rows], rows)
        )

    def at_default_in_columns(self, columns: list[list[Any]]) -> str:
        by_name = dict(zip(self.names, columns, strict=True))
        return SEPARATOR.join(
            [name for name in self._defaults if self._are_default(name, by_name[name], repeat({}))]
        )

    def _are_default(self, name: str, column: list[Any], rows: Iterable[dict[str, Any]]) -> bool:
        default = self._defaults[name].value
        if all(map(is_, column, repeat(default))):
            return True
        if type(default) in (list, dict) and not default:
            return {*map(type, column)} == {type(default)} and not any(column)
        return all(map(self.is_default, repeat(name), column, rows))

    def is_default(self, name: str, value: Any, values: dict[str, Any]) -> bool:
        default = self._defaults[name]
        if default.value is not OPAQUE:
            return is_same(value, default.value)
        # As in `options: Options = field(default_factory=Options)`.
        kind: Any = type(value)
        record = _record_of(kind) if kind == default.factory else None
        return record is not None and record.is_all_default(value)

    def is_all_default(self, instance: Any) -> bool:
        defaults = self._default_values
        is_whole = len(defaults) == len(self.names) and not (self.has_attributes or self.marks)
        if is_whole and all(map(is_, self._read_all(instance), defaults)):
            return True
        values = self.encode(instance)
        return self.at_default(values) == SEPARATOR.join(self.names) and not values.get(ITEMS)

    def decode(self, values: Any, at_default: str | None = None) -> Any:
        """`at_default` names the unknown fields to ignore. With None, all of them are ignored."""
        if type(values) is not dict:
            raise TypeError("its fields are not a dict")
        if values.keys() == self.names:
            instance = self.build(values, values)
        elif values.keys() == self._names_and_marks:
            instance = self.build({name: values[name] for name in self.names}, values)
        else:
            instance = self._build_with_others(values, at_default)
        if self.needs_finishing:
            self.finish(instance, values)
        return instance

    @functools.cached_property
    def _names_and_marks(self) -> set[str]:
        return {*self.names, *self.marks}

    def decode_all(self, rows: Sequence[Any]) -> list[Any] | None:
        """A short cut for a long list. None if the rows need to be taken one by one."""
        return None

    def have_only_fields(self, rows: Sequence[Any]) -> bool:
        if [*map(type, rows)].count(dict) != len(rows):
            return False
        names = [*self.names]
        return [*chain.from_iterable(rows)] == names * len(rows) and {*map(len, rows)} == {
            len(names)
        }

    def read_fields(self, instance: Any) -> dict[str, Any]:
        return dict(zip(self.names, self._read_all(instance)))  # noqa: B905 (a keyword is slow)

    def build(self, fields: dict[str, Any], values: dict[str, Any]) -> Any:
        """An instance that has `fields`, which are all of the class's. `values` is what arrived."""
        raise NotImplementedError

    def finish(self, instance: Any, values: dict[str, Any]) -> None:
        """With `needs_finishing`, the step after its other attributes have been set."""

    def admit_attribute(self, name: str) -> bool:
        if name in self.not_attributes:
            return False
        return name in self.names or not self.attributes.would_hide(name)

    def take_unknown(self, instance: Any, unknown: dict[Any, Any]) -> bool:
        """Keep the fields that the class does not declare, if it is a class that does so."""
        return False

    def _build_with_others(self, values: dict[Any, Any], at_default: str | None) -> Any:
        fields: dict[str, Any] = {}
        for name, default in self.fields.items():
            if name in values:
                fields[name] = values[name]
            elif name not in self.may_be_unset or name not in expect(list, values.get(UNSET, [])):
                fields[name] = self.fill(name, default, fields)
        instance = self.build(fields, values)
        unknown, lost = {}, []
        for key, value in values.items():
            if key in self._names_and_marks or key == UNSET:
                continue
            if type(key) is not str:
                raise TypeError("the name of a field is not text")
            if not key.startswith(ATTRIBUTE):
                unknown[key] = value
            elif not self.admit_attribute(name := key[1:]):
                raise TypeError(
                    f"its attribute {step(name)[1:-1]} would hide the class's own; make it a field"
                )
            elif self.attributes.can_hold(name):
                self.attributes.write(instance, name, value)
            else:
                lost.append(name)
        if not self.take_unknown(instance, unknown):
            lost += unknown
        if lost and at_default is not None:
            _refuse_unless_at_default(lost, at_default)
        return instance

    def fill(self, name: str, default: Default | None, earlier: dict[str, Any]) -> Any:
        if default is None:
            raise TypeError(f"the field {name!r} is missing")
        return default.make(earlier)

    def find_problem(
        self, checks: Iterable[tuple[str, Check]], fields: dict[str, Any]
    ) -> tuple[str, str] | None:
        """The first field that fails its check, and why. A default need not pass."""
        for name, (types, test) in checks:
            value = fields[name]
            if type(value) not in types and (problem := test(value, {})) is not None:
                # Compared with this side's default, since a peer may call any value unset.
                default = self.fields[name]
                if default is None or not is_same(value, default.make(fields)):
                    return name, problem
        return None


def _refuse_unless_at_default(names: list[str], at_default: str) -> None:
    ignorable = _split(at_default)
    for name in names:
        if name not in ignorable:
            raise TypeError(
                f"the server's class has no field {step(name)[1:-1]}, whose value would be lost; "
                "upgrade the server, or leave the field at its default"
            )


@functools.lru_cache(maxsize=1)  # all the rows of a list share one text
def _split(names: str) -> frozenset[str]:
    return frozenset(names.split(SEPARATOR) if names else ())


@functools.lru_cache(maxsize=256)
def _record_of(cls: Any) -> Record | None:
    from . import record_for  # which imports this module

    try:
        return record_for(cls)
    except Refused:
        return None
