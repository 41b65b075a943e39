"""The classes that a service's annotations admit, on the connections of one block.

A class travels under its `__qualname__`, as if it had been registered. A name is looked up among
the program's registrations first, then here, and last among the classes that the fields of
registered pydantic, msgspec and attrs classes name.
"""

import sys
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

from .._methods import offered_by, session_kind
from . import registry
from .annotations import Search, owner_of
from .coders import coder_for
from .records import Refused
from .registry import Registration
from .tags import Unbuildable, type_name
from .unregistered import Unregistered


class _Classes:
    """Classes by name. Those that cannot be admitted are kept too, to say why."""

    def __init__(self) -> None:
        self.entries: dict[type, Registration] = {}
        self.namesakes: dict[str, list[type]] = {}
        self.refusals: dict[type, str] = {}

    def add(self, cls: type) -> None:
        is_known = cls in self.namesakes.get(cls.__qualname__, ())
        if is_known or issubclass(cls, BaseException | Unregistered):
            return
        try:
            if (coder := coder_for(cls)) is None:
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
        count = len(registry.named_in_fields)
        for cls in registry.named_in_fields[self._count : count]:
            for old in self.named(cls.__qualname__):
                if old is not cls and registry.is_redefinition(old, cls):
                    self.namesakes[cls.__qualname__].remove(old)
            self.add(cls)
        self._count = count  # last, so that another thread never finds a class missing
        return self


_named_in_fields = _NamedInFields()


class Admitted:
    """`only_parameters` is for a server, which reads arguments and writes results.

    A server never builds a class that only results name, and refuses fields that it does not know.

    Annotations are read when a class is first looked for, so a program with none pays nothing.
    """

    def __init__(self, *, only_parameters: bool = False) -> None:
        self.only_parameters = only_parameters
        #: The service's class, where a client knows it.
        self.service: type | None = None
        self._endpoints: list[tuple[Callable[..., Any], type | None]] = []
        self._endpoints_read = 0
        self._classes = _Classes()
        # The classes, and the code of the functions, that have been added. Sessions add them often.
        self._added: set[object] = set()
        self._buildable: set[type] = set()
        self._unresolved: set[str] = set()

    def add(self, functions: Iterable[Callable[..., Any]], owner: type | None = None) -> None:
        """Admit what these endpoints name. `owner` is their class, unless they are bound."""
        self._endpoints += [(function, owner) for function in functions]

    def add_once(self, functions: Iterable[Callable[..., Any]]) -> None:
        """For functions that are made anew for each session, as closures are.

        They are read at once, since to keep one would keep its session's state.
        """
        for function in functions:
            inner = function.func if isinstance(function, partial) else function
            if (code := getattr(inner, "__code__", type(inner))) not in self._added:
                self._added.add(code)
                self._read(function, None)

    def add_service(self, service: object) -> None:
        """Admit what a class's endpoints name. A function stands for the class that it gives."""
        if (cls := _class_given_by(service)) is not None and cls not in self._added:
            self.service = self.service or cls  # later ones are those that sessions yield
            self._added.add(cls)
            self.add(offered_by(cls).values(), cls)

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
        classes = self._up_to_date()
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
        own = self._up_to_date()
        return own if name in own.namesakes else _named_in_fields.up_to_date()

    def _up_to_date(self) -> _Classes:
        """Two threads may both do this work. Neither goes on before all of it has been done."""
        while self._endpoints_read < (count := len(self._endpoints)):
            for function, owner in self._endpoints[self._endpoints_read : count]:
                self._read(function, owner)
            self._endpoints_read = count
        return self._classes

    def _read(self, function: Callable[..., Any], owner: type | None) -> None:
        search = Search(owner or owner_of(function))
        search.add_parameters(function)
        in_parameters = list(search.classes)
        if session_kind(function):  # what it yields is served, and not sent
            self.add_service(function)
        else:
            search.add_result(function)
        for cls in search.classes:
            self._classes.add(cls)
        self._buildable.update(in_parameters if self.only_parameters else search.classes)
        self._unresolved |= search.unresolved


@lru_cache(256)
def class_of_session(service: type, method: str) -> type | None:
    """The class that this method of a service yields, if its annotation says."""
    return _class_given_by(offered_by(service).get(method), service)


def _class_given_by(factory: object, owner: type | None = None) -> type | None:
    while isinstance(factory, partial):
        factory = factory.func
    if isinstance(factory, type):
        return factory
    if not callable(factory):
        return None
    (search := Search(owner)).add_result(factory)
    return next(filter(_is_a_programs_own, search.classes), None)


def _is_a_programs_own(cls: type) -> bool:
    """As opposed to the `AsyncIterator` or the context manager that a factory wraps it in."""
    return cls.__module__.partition(".")[0] not in sys.stdlib_module_names
