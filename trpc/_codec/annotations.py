"""Which classes an annotation names: itself, and through unions, generics, aliases and fields.

`typing.get_type_hints` gives up on a whole function over one name that exists only under
`TYPE_CHECKING`. Here such a name hides nothing but itself.
"""

import builtins
import collections.abc
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .records import has_fields, is_pydantic_model

# What these hold is no value.
_OPAQUE = (type, collections.abc.Callable, typing.ClassVar)
_LAZY: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    import annotationlib

    # Annotations are evaluated when they are read, and a missing name would raise.
    _LAZY["annotation_format"] = annotationlib.Format.FORWARDREF


class _Unknown(type):
    """Takes an unresolved name's place, in whatever expression that is."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, arguments: Any) -> Any:
        return tuple[arguments]  # which may name classes that are known

    def __call__(cls, *_: Any, **__: Any) -> Any:
        return cls


class _Scope(dict[str, Any]):
    """The names that an annotation's text can see."""

    def __init__(self, unresolved: set[str], *namespaces: Mapping[str, Any]) -> None:
        self._unresolved = unresolved
        self._namespaces = (*namespaces, vars(builtins))

    def __missing__(self, name: str) -> Any:
        for namespace in self._namespaces:
            if name in namespace:
                return namespace[name]
        self._unresolved.add(name)
        return _Unknown(name, (), {})


class Search:
    """Gathers `classes`, and the `unresolved` names that may have been more."""

    def __init__(self, owner: type | None = None) -> None:
        self.classes: dict[type, None] = {}
        self.unresolved: set[str] = set()
        self._owner = owner
        self._seen: dict[tuple[Any, int], Any] = {}

    def add_parameters(self, function: Callable[..., Any]) -> None:
        if signature := _signature(function):
            annotations = [parameter.annotation for parameter in signature.parameters.values()]
            self._add(annotations, self._scope_of_function(function))

    def add_result(self, function: Callable[..., Any]) -> None:
        if signature := _signature(function):
            self._add([signature.return_annotation], self._scope_of_function(function))

    def add_class(self, cls: type) -> None:
        self._add([cls], _Scope(self.unresolved))

    def _add(self, annotations: Iterable[Any], scope: _Scope) -> None:
        pending = [(annotation, scope) for annotation in annotations]
        while pending:
            annotation, scope = pending.pop()
            # Text means something else in another scope. Recursive types end here.
            is_text = isinstance(annotation, str | typing.ForwardRef)
            key = (_text(annotation), id(scope)) if is_text else (None, id(annotation))
            if key in self._seen:
                continue
            self._seen[key] = annotation, scope  # kept, so that no other object gets its id
            try:
                pending += self._parts(annotation, scope)
            except Exception:
                # An annotation may be any expression, or prose, and its program still has to start.
                self.unresolved.add(_text(annotation))

    def _parts(self, annotation: Any, scope: _Scope) -> Iterator[tuple[Any, _Scope]]:
        parts: Iterable[Any] = ()
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if isinstance(annotation, str | typing.ForwardRef):
            # The program's own source, as `typing` would evaluate it; never a peer's text.
            parts = [eval(_text(annotation), {}, scope)]
        elif origin is typing.Literal:
            parts = map(type, arguments)
        elif origin is typing.Annotated:
            parts = arguments[:1]
        elif origin is not None:
            parts = () if origin in _OPAQUE else (origin, *arguments)
        elif isinstance(annotation, typing.TypeVar):
            bound_to = _arguments_for(annotation, self._owner)
            parts = bound_to or (annotation.__bound__, *annotation.__constraints__)
        elif isinstance(annotation, typing.NewType):
            parts = [annotation.__supertype__]
        elif type(annotation).__name__ == "TypeAliasType":
            parts, scope = [annotation.__value__], self._scope(annotation.__module__)
        elif isinstance(annotation, type) and not isinstance(annotation, _Unknown):
            self.classes[annotation] = None
            yield from self._fields(annotation)
        for part in parts:
            yield part, scope

    def _fields(self, cls: Any) -> Iterator[tuple[Any, _Scope]]:
        if "__pydantic_validator__" in vars(cls):
            # pydantic gives this zone to the times that it reads from text.
            yield sys.modules["pydantic_core"].TzInfo, _Scope(self.unresolved)
        if is_pydantic_model(cls):
            # pydantic has resolved these, local names too. `Page[Item]` is a class of its own.
            scope = self._scope(cls.__module__, {cls.__name__: cls})
            yield cls.__pydantic_generic_metadata__["origin"], scope
            yield from ((field.annotation, scope) for field in cls.model_fields.values())
        elif has_fields(cls) or (issubclass(cls, dict) and hasattr(cls, "__required_keys__")):
            for base in cls.__mro__:
                scope = self._scope(base.__module__, {base.__name__: base}, _classes_in(base))
                yield from ((field, scope) for field in _own_annotations(base).values())
                for generic in vars(base).get("__orig_bases__", ()):
                    yield from ((argument, scope) for argument in typing.get_args(generic))
            for field in getattr(cls, "__attrs_attrs__", ()):
                yield field.type, self._scope(cls.__module__)

    def _scope(self, module: str, *nearer: Mapping[str, Any]) -> _Scope:
        return _Scope(self.unresolved, *nearer, getattr(sys.modules.get(module), "__dict__", {}))

    def _scope_of_function(self, function: Any) -> _Scope:
        while (inner := _wrapped(function)) is not None:
            function = inner
        nested = map(_classes_in, self._owner.__mro__ if self._owner else ())
        parameters = {p.__name__: p for p in getattr(function, "__type_params__", ())}
        return _Scope(self.unresolved, parameters, *nested, getattr(function, "__globals__", {}))


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function, **_LAZY)
    except (TypeError, ValueError):  # a built-in function may not tell
        return None


def owner_of(function: Any) -> type | None:
    """The class of the method that a function is, or wraps as `@batched` and `partial` do."""
    while function is not None and not isinstance(function, type):
        if (bound_to := getattr(function, "__self__", None)) is not None:
            return bound_to if isinstance(bound_to, type) else type(bound_to)
        is_partial = isinstance(function, functools.partial)
        function = function.func if is_partial else getattr(function, "__wrapped__", None)
    return None


def _wrapped(function: Any) -> Any:
    """One step towards the function whose source has the annotations."""
    if isinstance(function, functools.partial):
        return function.func
    if isinstance(function, type):
        return inspect.getattr_static(function, "__init__")
    if hasattr(function, "__wrapped__"):
        return inspect.unwrap(function)
    return None if inspect.isroutine(function) else type(function).__call__


def _text(annotation: Any) -> str:
    if isinstance(annotation, typing.ForwardRef):
        return annotation.__forward_arg__
    return annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")


def _own_annotations(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(cls)


def _classes_in(cls: type) -> dict[str, Any]:
    """Only those: a field's default, or a method, may have the name of a class in the module."""
    nested = {name: value for name, value in vars(cls).items() if isinstance(value, type)}
    return nested | {p.__name__: p for p in getattr(cls, "__type_params__", ())}


def _arguments_for(variable: typing.TypeVar, owner: type | None) -> list[Any]:
    """What a service's class, such as `class Users(Store[User])`, has put in a variable's place."""
    return [
        argument
        for cls in (owner.__mro__ if owner else ())
        for base in vars(cls).get("__orig_bases__", ())
        for parameter, argument in zip(
            getattr(typing.get_origin(base), "__parameters__", ()),
            typing.get_args(base),
            strict=False,
        )
        if parameter is variable and argument is not variable
    ]
