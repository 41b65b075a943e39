"""Values between real clients and servers: what is admitted where, and real weights."""

import collections
import contextlib
import dataclasses
import enum
import pathlib
from collections.abc import AsyncIterator
from typing import Generic, TypeVar

import pydantic
import pytest

import trpc

from ..faults.watching import error_of
from ..probe import Probe, client_of, collect, upload


class Size(enum.Enum):
    SMALL = 2


class Request(pydantic.BaseModel):
    texts: list[str] = pydantic.Field(min_length=1)
    size: Size = Size.SMALL


@dataclasses.dataclass
class Embedding:
    text: str
    vector: list[float]


class Embedder:
    def embed(self, request: Request) -> list[Embedding]:
        return [Embedding(text, [0.0] * request.size.value) for text in request.texts]

    async def embed_each(self, requests: AsyncIterator[Request]) -> AsyncIterator[Embedding]:
        async for request in requests:
            yield self.embed(request)[0]

    @trpc.batched(max_size=4)
    def sizes(self, requests: "list[Request]") -> "list[Size]":
        return [request.size for request in requests]

    async def type_of(self, value):
        return type(value).__name__


@contextlib.asynccontextmanager
async def make_embedder() -> AsyncIterator[Embedder]:
    yield Embedder()


REQUEST, EMBEDDING = Request(texts=["a"]), Embedding("a", [0.0, 0.0])


async def check_embedder(embedder):
    assert await embedder.embed(REQUEST) == [EMBEDDING]
    assert await collect(embedder.embed_each(upload([REQUEST])).remote_streaming()) == [EMBEDDING]
    assert await embedder.sizes(REQUEST) is Size.SMALL


async def passing_on(request, proceed):
    assert request.method != "embed" or type(request.args[0]) is Request
    return await proceed()


@pytest.mark.parametrize("middleware", [[], [passing_on]], ids=["plain", "middleware"])
async def test_the_signature_is_the_registration(backend, make_address, middleware):
    async with trpc.serve(Embedder(), make_address("unix"), middleware=middleware) as server:
        async with trpc.connect(server.address, Embedder, middleware=middleware) as embedder:
            await check_embedder(embedder)


async def test_a_joined_service_admits_its_classes_on_both_sides():
    async with trpc.testing.joined(Embedder()) as embedder:
        await check_embedder(embedder)


@pytest.mark.parametrize(
    ("factory", "service"),
    [(Embedder, None), (make_embedder, None), (f"{__name__}:Embedder", Embedder)],
    ids=["class", "function", "name"],
)
def test_spawn_admits_the_classes_of_what_its_factory_gives(factory, service):
    with trpc.spawn(factory, service=service) as embedder:
        assert embedder.embed(REQUEST).remote_future().result() == [EMBEDDING]


class Configured:
    def __init__(self, defaults: "Request"):
        self._defaults = defaults

    def first_text(self):
        return self._defaults.texts[0]


def test_a_factorys_parameters_admit_the_classes_of_its_arguments():
    with trpc.spawn(Configured, args=[REQUEST]) as configured:
        assert configured.first_text().remote() == "a"


async def test_pools_and_groups_admit_their_services_classes():
    async with trpc.pool(Embedder, 1) as embedders, trpc.group(Embedder, 1) as ranks:
        await check_embedder(embedders)
        assert await ranks.embed(REQUEST) == [[EMBEDDING]]


async def test_classes_are_admitted_on_one_blocks_connections_and_only_for_parameters(make_address):
    async with (
        trpc.serve(Embedder(), make_address("inproc")) as server,
        trpc.serve({"type_of": Embedder().type_of}, make_address("inproc")) as other_server,
        trpc.connect(server.address, Embedder) as typed,
        trpc.connect(server.address) as untyped,
        trpc.connect(other_server.address, Embedder) as stranger,
    ):
        assert await typed.type_of(REQUEST) == "Request"
        assert await typed.type_of(EMBEDDING) == "Unregistered"
        assert await stranger.type_of(REQUEST) == "Unregistered"
        assert "give `connect`" in str(await error_of(untyped.embed(REQUEST), trpc.RPCEncodeError))
        other_server.register_function(Embedder().embed)
        assert await stranger.embed(REQUEST) == [EMBEDDING]


async def test_a_request_that_is_not_valid_fails_its_call_alone():
    async with trpc.testing.joined(Embedder()) as embedder:
        empty = Request.model_construct(texts=[])
        error = await error_of(embedder.embed(request=empty), trpc.RPCEncodeError)
        assert "at kwargs['request']" in str(error)
        assert "at least 1 item" in str(error)
        assert isinstance(error.cause, ValueError)
        await check_embedder(embedder)


async def test_everyday_values_cross_each_transport_from_the_first_call_on(address):
    value = collections.OrderedDict(path=pathlib.Path("a"), ids=list(range(1000)), span=range(3))
    async with client_of(Probe(), address) as client:
        assert repr(await client.echo(value)) == repr(await client.echo(value)) == repr(value)


@pytest.mark.worker
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_a_real_models_state_dict_crosses_the_wire_and_loads_strictly(dtype, make_address):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name, dtype = "HuggingFaceTB/SmolLM2-135M-Instruct", getattr(torch, dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    prompt = torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        expected, state = model(prompt).logits, model.state_dict()
        async with client_of(Probe(), make_address("unix")) as client:
            arrived = await client.echo(state)
        for weight in state.values():
            weight.zero_()
        model.load_state_dict(arrived, strict=True)
        assert torch.equal(model(prompt).logits, expected)
    assert (type(arrived), arrived._metadata) == (type(state), state._metadata)
    assert {weight.dtype for weight in arrived.values()} == {dtype}


T = TypeVar("T")


class Store(Generic[T]):
    @dataclasses.dataclass
    class Query:
        text: str

    @trpc.batched()
    def types_of(self, items: list[T], queries: "list[Query]"):
        return [(type(a).__name__, type(b).__name__) for a, b in zip(items, queries, strict=True)]


class Embeddings(Store[Embedding]): ...


async def test_a_batched_method_admits_its_classs_type_arguments_and_nested_classes(make_address):
    async with (
        trpc.serve(Embeddings(), make_address("unix")) as server,
        trpc.connect(server.address, Embeddings) as store,
    ):
        assert await store.types_of(EMBEDDING, Store.Query("a")) == ("Embedding", "Query")


def _service_with(job, result):
    class Jobs:
        async def run(self, job: job) -> job:
            return result

        async def run_each(self, jobs: AsyncIterator[job]):
            return len([job async for job in jobs])

    return Jobs


async def test_a_field_that_the_peer_lacks_fails_an_argument_or_upload_and_no_result(make_address):
    ours = dataclasses.make_dataclass("Job", [("dry_run", bool, False)])
    theirs = dataclasses.make_dataclass("Job", [("seconds", int, 0)])
    async with (
        trpc.serve(_service_with(theirs, theirs(5))(), make_address("unix")) as server,
        trpc.connect(server.address, _service_with(ours, None)) as jobs,
    ):
        assert await jobs.run(ours()) == ours()
        assert await jobs.run_each(upload([ours()])) == 1
        for call in (jobs.run(ours(True)), jobs.run_each(upload([ours(True)]))):
            with pytest.raises(trpc.RPCError, match="no field 'dry_run'"):
                await call
