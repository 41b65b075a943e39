"""`RpcWorker`: the endpoints in front of an engine."""

import dataclasses
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import trpc

from .._engine.endpoints import engine_endpoints
from .._engine.ranks import ranks_for, ranks_of_this_process
from .._engine.source import EngineSource, Model, checked_model
from .._types import Delta, GenerationRequest, RequestId, Response, SamplingParams
from .life import WorkerLife
from .prompts import Prompt, token_ids_of
from .requests import Mailbox, News, Progress
from .serving import DEFAULT_GRACE, run_rank
from .state import EngineState, EventNumbering


class _Connection:
    """What the worker keeps for one client between its calls."""

    def __init__(self, state: EngineState) -> None:
        self.mailbox = Mailbox()
        self.stats = state.stats.reader()
        self.events = state.events.reader()
        self.number = EventNumbering()


class RpcWorker(WorkerLife):
    """A trpc service around one engine. `async with` owns the engine's thread and its ranks.

    `model` is a model's name or folder, or a factory of engines. Further keywords go to the engine,
    as does `engine_options`, which is for those whose names the worker uses itself.
    `max_queued` requests may wait beyond a full batch, a reader may be `max_unread` responses
    behind, and `health` fails once a step has taken `step_timeout` seconds.
    """

    def __init__(
        self,
        model: Model,
        *,
        ranks: int | Literal["torchrun"] = 1,
        max_queued: int = 1024,
        max_unread: int = 65536,
        step_timeout: float = 60.0,
        engine_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        limits = {"max_queued": max_queued, "max_unread": max_unread, "step_timeout": step_timeout}
        for name, value in limits.items():
            if not value > 0:
                raise ValueError(f"{name} must be above 0, not {value!r}")
        source = EngineSource(checked_model(model), {**options, **(engine_options or {})})
        super().__init__(source, ranks_for(source, ranks), max_unread)
        self._max_queued = max_queued
        self._step_timeout = step_timeout
        self._connections: dict[Hashable, _Connection] = {}
        self._engine_endpoints: dict[str, Callable[..., Any]] = {}
        self._engine_calls = 0

    @classmethod
    def main_task(
        cls,
        model: Model,
        rpc_addr: str,
        *,
        key: bytes | None = None,
        insecure: bool = False,
        grace: float = DEFAULT_GRACE,
        ranks: int | None = None,
        **options: Any,
    ) -> None:
        """Each rank's entry point, for the main thread. Rank 0 loads, then serves at `rpc_addr`.

        Returns after `shutdown`, or after SIGTERM and a drain. Raises what was fatal to the engine.
        """
        worker = cls(model, ranks=ranks_of_this_process(ranks), **options)
        run_rank(worker, rpc_addr, key=key, insecure=insecure, grace=grace)

    def _adopt(self, engine: object) -> None:
        self._generates = hasattr(engine, "add_request")
        self._engine_endpoints = engine_endpoints(
            engine, self._thread, self._admit_engine_call, taken=trpc.endpoints(self)
        )

    def _drain(self) -> None:
        super()._drain()
        for connection in self._connections.values():
            if not connection.mailbox.requests:
                connection.mailbox.close()

    def _all_endpoints(self) -> dict[str, Callable[..., Any]]:
        return {**trpc.endpoints(self), **self._engine_endpoints}

    def _observe(self, observer: Callable[[Progress], None]) -> None:
        self._requests.observers.append(observer)

    # Admission

    def _check_room(self) -> None:
        self._check_ready()
        limit = self._max_queued + self._state.latest_stats.get("maxNumActiveRequests", 0)
        if len(self._requests) + self._engine_calls >= limit:
            raise trpc.RPCOverloaded(
                f"the worker's queue is full ({limit} requests): retry later, or raise max_queued"
            )

    def _check_generates(self) -> None:
        self._check_room()
        if not self._generates:
            offered = ", ".join(self._engine_endpoints) or "nothing"
            raise TypeError(f"{self._source.name} generates no text; it offers {offered}")

    @contextmanager
    def _admit_engine_call(self) -> Iterator[None]:
        self._check_room()
        self._engine_calls += 1
        try:
            yield
        finally:
            self._engine_calls -= 1

    def _connection(self) -> _Connection:
        self._check_ready()
        call = _current_call()
        peer = None if call is None else call.peer
        connection = self._connections.get(peer)
        if connection is None:
            connection = self._connections[peer] = _Connection(self._state)
            if peer is not None:
                peer.on_close(partial(self._forget_connection, peer))
        return connection

    def _forget_connection(self, peer: Hashable) -> None:
        self._requests.abandon(self._connections.pop(peer).mailbox)

    # Endpoints

    @trpc.endpoint
    async def setup_engine(self) -> None:
        """Load the model. Twice is fine."""
        await self._load()
        call = _current_call()
        if call is not None and call.server not in self._servers:
            self._attach(call.server)
            for name, handler in self._engine_endpoints.items():
                call.server.register_function(handler, name)

    @trpc.endpoint
    async def shutdown(self) -> None:
        """Answer, then stop the server, the engine and every rank."""
        call = _current_call()
        self._shut_down(self._servers if call is None else [call.server, *self._servers])

    @trpc.endpoint
    async def health(self) -> None:
        """Raise unless the engine is loaded and its steps make progress."""
        self._check_ready()
        if (busy := self._thread.busy_for) > self._step_timeout:
            raise RuntimeError(
                f"the engine has made no progress for {busy:.1f} s "
                f"(step_timeout is {self._step_timeout:g} s): restart the worker"
            )

    @trpc.endpoint
    async def info(self) -> dict[str, Any]:
        """The model, its device, context length and block size, and the number of ranks."""
        self._check_ready()
        reported = await self._thread.call(
            lambda engine: getattr(engine, "info", dict)(), changes_state=False
        )
        return {"model": self._source.name, **reported, "ranks": self._ranks.size}

    @trpc.endpoint
    async def tokenize(self, prompt: Prompt) -> list[int]:
        """The token ids that `generate` would make of `prompt`."""
        self._check_ready()
        token_ids: list[int] = await self._thread.call(
            partial(token_ids_of, prompt), changes_state=False
        )
        return token_ids

    @trpc.endpoint
    async def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        cache_salt: str | None = None,
        resume_token_ids: Sequence[int] = (),
    ) -> AsyncIterator[Delta]:
        """Stream a delta per step for text, token ids or chat messages. Closing it aborts."""
        self._check_generates()
        stops = (stop,) if isinstance(stop, str) else stop
        params = SamplingParams(max_tokens, temperature, top_k, top_p, seed, stops, ignore_eos)

        def prepare(engine: Any, engine_id: int) -> GenerationRequest:
            token_ids = token_ids_of(prompt, engine)
            return GenerationRequest(engine_id, token_ids, params, cache_salt, resume_token_ids)

        mailbox = Mailbox()
        self._requests.add(mailbox, 0, prepare)
        try:
            while True:
                [(_, item)] = await mailbox.take_step()
                if isinstance(item, BaseException):
                    raise item
                yield item
                if item.finish_reason is not None:
                    return
        finally:
            self._requests.abandon(mailbox)

    @trpc.endpoint
    async def submit(self, request: GenerationRequest) -> None:
        """Queue a request under this connection. Its news, a refusal too, comes as responses."""
        if not isinstance(request, GenerationRequest):
            raise TypeError(f"submit takes a GenerationRequest, not {type(request).__name__}")
        if not isinstance(request.id, int | str):
            raise TypeError(f"a request's id is an int or a str, not {type(request.id).__name__}")
        self._check_generates()
        mailbox = self._connection().mailbox
        if request.id in mailbox.requests:
            raise ValueError(f"request {request.id!r} is still running: use another id")
        if mailbox.unread >= self._max_unread:
            raise trpc.RPCOverloaded(f"{mailbox.unread} responses are unread: fetch them first")
        self._requests.add(mailbox, request.id, lambda _, id: dataclasses.replace(request, id=id))

    @trpc.endpoint
    async def abort_request(self, id: RequestId) -> None:
        """End a request of this connection, as `cancelled`. One that has ended is no error."""
        self._requests.abort(self._connection().mailbox, id)

    @trpc.endpoint
    async def fetch_responses(self, timeout: float | None = None) -> list[Response]:
        """All of this connection's unread responses, after waiting up to `timeout` for one."""
        return _responses(await self._connection().mailbox.take_all(timeout))

    @trpc.endpoint
    async def fetch_responses_async(self, timeout: float | None = None) -> list[Response]:
        """The same as `fetch_responses`."""
        return await self.fetch_responses(timeout)

    @trpc.endpoint
    async def fetch_responses_loop_async(self) -> AsyncIterator[list[Response]]:
        """Stream this connection's responses, a list per step."""
        mailbox = self._connection().mailbox
        while news := await mailbox.take_step():
            yield _responses(news)

    @trpc.endpoint
    async def fetch_stats(self) -> list[dict[str, Any]]:
        """The stats records since this connection last asked; at first, the present state."""
        return self._connection().stats.read_nowait()

    @trpc.endpoint
    async def fetch_stats_async(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """Like `fetch_stats`, but waits up to `timeout` for a record."""
        return await self._connection().stats.read(timeout)

    @trpc.endpoint
    async def fetch_stats_loop_async(
        self, timeout: float | None = None
    ) -> AsyncIterator[list[dict[str, Any]]]:
        """Stream stats records, from the present state on. `timeout` has no effect."""
        self._check_ready()
        async for records in self._state.stats.reader():
            yield records

    @trpc.endpoint
    async def fetch_kv_cache_events(self) -> list[dict[str, Any]]:
        """The cache events since this connection last asked; at first, a snapshot."""
        connection = self._connection()
        return connection.number(connection.events.read_nowait())

    @trpc.endpoint
    async def fetch_kv_cache_events_async(
        self, timeout: float | None = None
    ) -> list[dict[str, Any]]:
        """Like `fetch_kv_cache_events`, but waits up to `timeout` for an event."""
        connection = self._connection()
        return connection.number(await connection.events.read(timeout))

    @trpc.endpoint
    async def fetch_kv_cache_events_loop_async(
        self, timeout: float | None = None
    ) -> AsyncIterator[list[dict[str, Any]]]:
        """Stream cache events, from a snapshot on. `timeout` has no effect."""
        self._check_ready()
        number = EventNumbering()
        async for events in self._state.events.reader():
            yield number(events)


def _current_call() -> trpc.CallContext | None:
    try:
        return trpc.current_call()
    except RuntimeError:
        return None  # An endpoint called as a plain method, in this process.


def _responses(news: list[News]) -> list[Response]:
    return [
        Response(client_id, error=f"{type(item).__name__}: {item}")
        if isinstance(item, BaseException)
        else Response(client_id, item)
        for client_id, item in news
    ]
