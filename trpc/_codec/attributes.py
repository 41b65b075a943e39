"""What an instance holds in its `__dict__` and its slots, and which of that a peer may set."""

import dis
import enum
import functools
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

# What the libraries keep on an instance for their own use.
_BOOKKEEPING = frozenset(
    {
        "__orig_class__",
        "__msgspec_cached_hash__",
        "__pydantic_extra__",
        "__pydantic_fields_set__",
        "__pydantic_initialized__",
        "__pydantic_private__",
        "_attrs_cached_hash",
    }
)
_MISSING = object()


class Attributes:
    """The attributes of one class's instances, apart from caches, which are computed again."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self._namespaces = [*map(vars, cls.__mro__)]
        members = _members_of(cls)
        self.left_out = _BOOKKEEPING | {*_caches(cls, members)}
        self.has_dict = bool(cls.__dictoffset__)
        self.slots = {
            name: member
            for name, member in members.items()
            if type(member) is MemberDescriptorType
            and "__slots__" in vars(member.__objclass__)
            and name not in self.left_out
        }

    def read(self, instance: Any) -> dict[str, Any]:
        held = vars(instance).copy() if self.has_dict else {}
        for name in self.left_out.intersection(held):
            del held[name]
        for name, slot in self.slots.items():
            with suppress(AttributeError):  # the slot is empty
                held[name] = slot.__get__(instance)
        return held

    def can_hold(self, name: str) -> bool:
        return self.has_dict or name in self.slots

    def write(self, instance: Any, name: str, value: Any) -> None:
        """Runs none of the class's code, neither a property nor `__setattr__`."""
        if name in self.slots:
            self.slots[name].__set__(instance, value)
        else:
            vars(instance)[name] = value

    def member(self, name: str) -> Any:
        """The class's attribute. It is looked up each time, since a class may gain one later."""
        for namespace in self._namespaces:
            if name in namespace:
                return namespace[name]
        return _MISSING

    def is_descriptor(self, name: str) -> bool:
        """Whether reading the attribute runs code, as it does for a method or a property."""
        return name not in self.slots and hasattr(type(self.member(name)), "__get__")

    def would_hide(self, name: str) -> bool:
        """Whether an instance's attribute of this name would take the place of the class's."""
        if name in self.left_out or (name.startswith("__") and name.endswith("__")):
            return True
        if (member := self.member(name)) is _MISSING or name in self.slots:
            return False
        # A placeholder such as `total = 0` is there to be replaced, if the class's methods do so.
        is_code = self.is_descriptor(name) or callable(member)
        return is_code or name not in self.assigned

    @functools.cached_property
    def assigned(self) -> set[str]:
        """The names of the attributes that the class's own methods set."""
        names = set()
        for code in _methods(_members_of(self._cls)):
            names |= {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_ATTR"}
            if {"__setattr__", "setattr", "force_setattr"} & {*code.co_names}:  # a frozen class
                names |= {constant for constant in code.co_consts if type(constant) is str}
        return names


@functools.lru_cache(maxsize=1024)
def attributes_of(cls: Any) -> Attributes:
    return Attributes(cls)


def _members_of(cls: type) -> dict[str, Any]:
    return {name: member for owner in reversed(cls.__mro__) for name, member in vars(owner).items()}


def _caches(cls: type, members: dict[str, Any]) -> Iterator[str]:
    for name, member in members.items():
        # By name, since Django, Werkzeug and others each have a cached_property of their own.
        kinds = (kind.__name__.lower().replace("_", "") for kind in type(member).__mro__)
        if any("cachedproperty" in kind for kind in kinds):
            yield name
    for owner in cls.__mro__:
        # attrs turns a slotted class's cached_property into a slot, which `__getattr__` fills.
        if {"__attrs_attrs__", "__slots__", "__getattr__"} <= vars(owner).keys():
            fields = {field.name for field in vars(owner)["__attrs_attrs__"]}
            yield from {*vars(owner)["__slots__"]} - fields


def _methods(members: dict[str, Any]) -> Iterator[Any]:
    for member in members.values():
        function = member.fset if isinstance(member, property) else member
        if inspect.isfunction(function) and inspect.isfunction(inner := inspect.unwrap(function)):
            yield inner.__code__


def parts_of(value: Any) -> Iterator[Any]:
    """A value and all that it holds, through containers and attributes."""
    pending, seen = [value], {}
    while pending:
        yield (part := pending.pop())
        kind: Any = type(part)
        if kind in (str, int, float) or id(part) in seen or callable(part):
            continue
        seen[id(part)] = part  # kept, so that no other object gets its id
        if isinstance(part, dict):
            pending += [*part, *part.values()]
        elif isinstance(part, list | tuple | set | frozenset | deque):
            pending += part
        if kind.__module__ != "builtins" and not isinstance(part, enum.Enum):
            pending += attributes_of(kind).read(part).values()
