"""The classes that a service's annotations admit, on the connections of one block.

A class travels under its `__qualname__`, as if it had been registered. A name is looked up among
the program's registrations first, then here, and last among the classes that the fields of
registered pydantic, msgspec and attrs classes name.
"""

from collections.abc import Callable, Iterable
from typing import Any

from . import registry
from .annotations import Search
from .coders import Refused, validating_coder_for
from .registry import Registration
from .tags import Unbuildable, type_name


class _Classes:
    """Classes by name. Those that cannot be admitted are kept too, to say why."""

    def __init__(self) -> None:
        self.entries: dict[type, Registration] = {}
        self.namesakes: dict[str, list[type]] = {}
        self.refusals: dict[type, str] = {}

    def add(self, cls: type) -> None:
        if cls in self.entries or cls in self.refusals or issubclass(cls, BaseException):
            return
        try:
            if (coder := validating_coder_for(cls)) is None:
                return
            self.entries[cls] = Registration(cls, cls.__qualname__, coder)
        except Refused as reason:
            self.refusals[cls] = f"it is not admitted, since {reason}"
        self.namesakes.setdefault(cls.__qualname__, []).append(cls)

    def named(self, name: str) -> list[type]:
        # A registered class travels under the name that it was given, and leaves this one free.
        return [cls for cls in self.namesakes.get(name, ()) if cls not in registry.by_type]

    def why_not(self, cls: type) -> str | None:
        name = cls.__qualname__
        namesakes = self.namesakes.get(name, ())
        if cls not in namesakes:
            return None
        rivals = [registry.by_name[name].cls] if name in registry.by_name else []
        if len(namesakes) > 1:
            rivals += [other for other in self.named(name) if other is not cls]
        if rivals:
            return (
                f"it is not admitted, since {type_name(rivals[0])} has the same name; "
                "trpc.register it with another name="
            )
        return self.refusals.get(cls)


class _NamedInFields(_Classes):
    """Follows `registry.named_in_fields`."""

    _count = 0

    def up_to_date(self) -> "_NamedInFields":
        for cls in (added := registry.named_in_fields[self._count :]):
            for old in self.named(cls.__qualname__):
                if old is not cls and registry.is_redefinition(old, cls):
                    self.namesakes[cls.__qualname__].remove(old)
            self.add(cls)
        self._count += len(added)
        return self


_named_in_fields = _NamedInFields()


class Admitted:
    """With `only_parameters`, as for a server, a class that only results name is never built."""

    def __init__(self, *, only_parameters: bool = False) -> None:
        self._only_parameters = only_parameters
        self._classes = _Classes()
        self._buildable: set[type] = set()
        self._unresolved: set[str] = set()

    def add(self, functions: Iterable[Callable[..., Any]], owner: type | None = None) -> None:
        """Admit what these endpoints name. `owner` is the class that they are methods of."""
        functions = list(functions)
        search = Search(owner)
        for function in functions:
            search.add_parameters(function)
        in_parameters = list(search.classes)
        for function in functions:
            search.add_result(function)
        for cls in search.classes:
            self._classes.add(cls)
        self._buildable.update(in_parameters if self._only_parameters else search.classes)
        self._unresolved |= search.unresolved

    def find(self, cls: type) -> Registration | None:
        """How to send a class that is not registered."""
        classes = self._classes_with(cls.__qualname__)
        entry = classes.entries.get(cls)
        return None if entry is None or classes.why_not(cls) else entry

    def why_not(self, cls: type) -> str | None:
        """Why `find` gave nothing for a class that the service may have meant."""
        if reason := self._classes_with(cls.__qualname__).why_not(cls):
            return reason
        if cls.__name__ in self._unresolved and registry.needs_no_coder(cls):
            return (
                f"the annotation {cls.__name__!r} cannot be resolved at run time; import or define "
                "it at the top of its module, or admit it with trpc.register on both sides"
            )
        return None

    def find_name(self, name: str) -> Registration | None:
        """How to build what has arrived under a name that is not registered."""
        classes = self._classes
        named = [cls for cls in classes.named(name) if cls in self._buildable]
        if not named:
            classes = _named_in_fields.up_to_date()
            named = classes.named(name)
        if not named:
            return None
        if reason := classes.why_not(named[0]):
            raise Unbuildable(f"it is a {name}, and {reason}")
        return classes.entries[named[0]]

    def _classes_with(self, name: str) -> _Classes:
        return self._classes if name in self._classes.namesakes else _named_in_fields.up_to_date()
