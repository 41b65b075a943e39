"""The methods that every server has. No Python method can take their names."""

from collections.abc import Callable, Iterable
from typing import Any

from .._served import served
from .call import ServerCall
from .dispatcher import Dispatcher
from .endpoints import Handler
from .session import ServedSession
from .stacks import stack_of

_MOST_CALLS_LISTED = 1000


def reflection_handlers(
    dispatcher: Dispatcher, calls: Iterable[ServerCall], shut_down: Callable[[], None]
) -> Iterable[Handler]:
    settings = dispatcher.settings

    async def describe(stacks: bool = False) -> dict[str, Any]:
        now = dispatcher.runtime.now()
        own = served.get()
        within = own.within if isinstance(own, ServerCall) else None
        handlers = dispatcher.handlers
        if isinstance(within, ServedSession) and (yielded := within.yielded) is not None:
            handlers = {name: found for name in yielded.methods if (found := yielded.handler(name))}
        others = [call for call in calls if call is not own]
        return {
            "address": dispatcher.address,
            "methods": [
                handler.describe()
                for name, handler in sorted(handlers.items())
                if name not in built_in
            ],
            "calls": [
                {
                    "method": call.handler.name,
                    "state": "queued" if call.state == "queued" else "running",
                    "seconds": now - call.arrived,
                    **({"stack": stack_of(call)} if stacks else {}),
                }
                for call in others[:_MOST_CALLS_LISTED]
            ],
            "call_count": len(others),
        }

    async def setting(name: str) -> Any:
        harmless = {
            "address": dispatcher.address,
            "num_workers": settings.num_workers,
            "timeout": settings.thread_timeout,
            **settings.limits.by_name(),
        }
        if name not in harmless:
            raise AttributeError(f"a server does not tell {name!r}, only {', '.join(harmless)}")
        return harmless[name]

    async def shutdown() -> None:
        if not settings.allow_remote_shutdown:
            raise PermissionError("this server was not started with allow_remote_shutdown=True")
        shut_down()

    built_in = {
        f"trpc.{function.__name__}": Handler(f"trpc.{function.__name__}", function)
        for function in (describe, setting, shutdown)
    }
    return built_in.values()
