"""What a child is to run, checked before anything starts."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from .._limits import check_seconds
from .._options import ClientSettings, ConnectOptions, ServeOptions, ServerSettings, check_names
from .._runtime import Backend, check_backend
from .._transport import Address
from . import control, names


class ChildOptions(ServeOptions, ConnectOptions, total=False):
    """The keywords that `spawn`, `pool` and `group` share. `make_plan` has their defaults."""

    args: Iterable[Any]
    kwargs: Mapping[str, Any] | None
    address: str | None
    backend: Backend
    grace: float
    one_thread: bool
    forward_logs: bool
    child_options: Mapping[str, Any] | None


@dataclass(frozen=True)
class Plan:
    factory: Callable[..., Any] | str
    args: list[Any]
    kwargs: dict[str, Any]
    #: None is a private one for each child.
    address: Address | None
    backend: Backend
    grace: float
    one_thread: bool
    forward_logs: bool
    #: For the child's `serve`, with each middleware by its name.
    server_options: dict[str, Any]
    client: ClientSettings
    #: How long the child's server may take to close, once it has cancelled its calls.
    longest_close: float

    def without_arguments(self) -> Self:
        """For whoever has made a copy of the arguments, and must not keep them alive as well."""
        return replace(self, args=[], kwargs={})

    def instructions(self) -> dict[str, Any]:
        """For a child process: code by its names, and the arguments as they are now."""
        factory = names.name_of(self.factory)
        arguments: dict[int | str, Any] = dict(enumerate(self.args))
        arguments |= self.kwargs.items()
        code = {
            key: names.name_of(value) for key, value in arguments.items() if names.is_code(value)
        }
        data = {key: value for key, value in arguments.items() if key not in code}
        return {
            "factory": factory,
            "code": code,
            "arguments": control.pack(data, f"the arguments of {factory}", self.factory),
            "positional": len(self.args),
            "main": names.main_script(),
            "argv": list(sys.argv),
            "options": self.server_options,
            "backend": self.backend,
            "grace": self.grace,
            "one_thread": self.one_thread,
        }


def make_plan(
    factory: Callable[..., Any] | str,
    *,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    address: str | None = None,
    backend: Backend = "asyncio",
    grace: float = 30.0,
    one_thread: bool = False,
    forward_logs: bool = False,
    service: type | None = None,
    child_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Plan:
    if names.is_importing_main:
        raise RuntimeError(
            "the main script started a process while a child was importing it; put that under "
            '`if __name__ == "__main__":`'
        )
    check_backend(backend)
    check_seconds("grace", grace)
    check_names(options, set(ChildOptions.__annotations__))
    parsed = None if address is None else Address.parse(address)
    has_context = any(each.get("tls") is not None for each in (options, child_options or {}))
    if has_context or (parsed is not None and parsed.scheme == "tls"):
        raise ValueError(
            "a child cannot serve tls://, since an ssl.SSLContext cannot be sent to another "
            "process; use tcp:// with a key, or start it with `trpc serve --tls-cert` and connect"
        )
    server_options = ServerSettings.pick(options | {"middleware": (), "tensor_device": None})
    server_options = {"allow_remote_shutdown": True, **server_options, **(child_options or {})}
    middleware = [names.name_of(entry) for entry in server_options.pop("middleware")]
    if server_options["tensor_device"] is not None:
        server_options["tensor_device"] = str(server_options["tensor_device"])
    if one_thread and server_options.setdefault("num_workers", 1) != 1:
        raise ValueError("one_thread=True leaves no room for num_workers; give one or the other")
    server = ServerSettings.parse(server_options)
    if parsed is not None and parsed.scheme in ("inproc", "memory"):
        raise ValueError(f"{parsed} cannot reach another process; use unix://, ipc:// or tcp://")
    return Plan(
        factory,
        list(args),
        dict(kwargs or {}),
        parsed,
        backend,
        grace,
        bool(one_thread),
        bool(forward_logs),
        server_options | {"middleware": middleware},
        ClientSettings.for_service(service or factory, ClientSettings.pick(options)),
        server.thread_timeout + server.close_timeout,
    )
