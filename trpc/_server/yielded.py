"""What a session yields, as a service. Sessions are many and short, so a class is read once."""

import functools
from collections.abc import Mapping
from types import MappingProxyType, ModuleType

from .._protocol import Method
from .dispatcher import Dispatcher
from .endpoints import Handler, endpoints

_MOST_CLASSES = 256
_NAMESPACES = (dict, MappingProxyType, ModuleType, type)


@functools.lru_cache(_MOST_CLASSES)
def _methods_of_class(cls: type) -> dict[str, Method]:
    """Empty, until the class's first instance has filled it in."""
    return {}


class Yielded:
    def __init__(self, service: object, dispatcher: Dispatcher) -> None:
        self._service = service
        self._handlers: dict[str, Handler] = {}
        cls: type = type(service)
        # A class that a function defines may be new for each session, and may hold its state.
        has_own_methods = isinstance(service, _NAMESPACES) or "<locals>" in cls.__qualname__
        known = {} if has_own_methods else _methods_of_class(cls)
        if not known:
            self._handlers = {name: Handler(name, f) for name, f in endpoints(service).items()}
            known.update({name: handler.method for name, handler in self._handlers.items()})
        self.methods: Mapping[str, Method] = known
        admitted = dispatcher.settings.admitted
        if has_own_methods:
            admitted.add_once([handler.function for handler in self._handlers.values()])
        else:
            admitted.add_service(cls)

    def handler(self, name: str) -> Handler | None:
        handler = self._handlers.get(name)
        if handler is None and name in self.methods:
            function = getattr(self._service, name, None)
            if callable(function):
                handler = self._handlers[name] = Handler(name, function)
        return handler
