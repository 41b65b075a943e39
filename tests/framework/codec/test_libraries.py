"""The classes of pydantic, msgspec and attrs, and transformers' outputs."""

import enum
import sys
from typing import Annotated, Generic, TypeVar

import attrs
import msgspec
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trpc

from .strategies import nested
from .trips import encode, exactly, seeded, trip

pytestmark = pytest.mark.usefixtures("own_registry")
T = TypeVar("T")


class Role(enum.Enum):
    USER = "user"


class Message(pydantic.BaseModel):
    role: Role
    text: str = pydantic.Field(alias="content", min_length=1)


class Chat(pydantic.BaseModel, strict=True, extra="allow"):
    messages: list[Message]
    stop: tuple[str, ...] = ()
    callback: pydantic.HttpUrl | None = None
    key: pydantic.SecretStr | None = None

    @pydantic.computed_field
    def length(self) -> int:
        return len(self.messages)


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Ids(pydantic.RootModel[list[int]]):
    pass


class Vector(pydantic.BaseModel, arbitrary_types_allowed=True):
    values: np.ndarray


class Plugin(pydantic.BaseModel):
    entry: pydantic.ImportString


class Span(msgspec.Struct, rename="camel", tag=True, frozen=True):
    first_token: Annotated[int, msgspec.Meta(ge=0)]
    role: Role = Role.USER
    note: str | msgspec.UnsetType = msgspec.UNSET


class Spans(msgspec.Struct, array_like=True, kw_only=True):
    spans: list[Span]
    raw: bytes = b""


@attrs.frozen(cache_hash=True)
class Limit:
    _most: int = attrs.field(validator=attrs.validators.ge(0), converter=lambda most: 2 * most)
    role: Role = Role.USER
    twice: int = attrs.Factory(lambda self: 2 * self._most, takes_self=True)


@attrs.define(slots=False)
class Limits:
    limits: list[Limit]


HELLO = Message(role=Role.USER, content="hello")


@pytest.mark.parametrize(
    "value",
    [
        HELLO,
        Chat(messages=[HELLO] * 20, stop=("a",), more=1),
        Chat(messages=[], callback="https://example.org/a", key=pydantic.SecretStr("secret")),
        Page[Message](items=[HELLO]),
        Ids([1, 2]),
        Span(1),
        Spans(spans=[Span(1, note="a")] * 20, raw=b"\xff"),
        Limit(1),
        Limits([Limit(1)] * 20),
    ],
    ids=lambda value: type(value).__name__,
)
def test_register_takes_a_librarys_class_and_those_that_its_fields_name(value):
    with pytest.raises(trpc.RPCEncodeError, match=r"trpc\.register"):
        encode(value)
    trpc.register(type(value))
    for arrived in (trip(value), trip([value] * 20)[-1]):
        assert (type(arrived), arrived, repr(arrived)) == (type(value), value, repr(value))


def test_a_librarys_objects_arrive_as_themselves_inside_any_container():
    for cls in (Chat, Page[Message], Ids, Spans, Limits):
        trpc.register(cls)
    counts = st.integers(0, 2**40)
    messages = st.builds(Message, role=st.just(Role.USER), content=st.text(min_size=1))
    spans = st.builds(Span, counts, note=st.text() | st.just(msgspec.UNSET))
    limits = st.builds(Limit, counts)
    objects = st.one_of(
        messages,
        spans,
        limits,
        st.builds(Chat, messages=st.lists(messages), stop=st.tuples(st.text())),
        st.builds(Page[Message], items=st.lists(messages)),
        st.builds(Ids, st.lists(counts)),
        st.builds(Spans, spans=st.lists(spans), raw=st.binary()),
        st.builds(Limits, st.lists(limits)),
    )

    @seeded(60)
    @given(nested(objects))
    def check(value):
        assert exactly(trip(value)) == exactly(value)

    check()


def test_a_model_remembers_which_fields_were_set():
    trpc.register(Chat)
    assert trip(Chat(messages=[], key=None)).model_fields_set == {"messages", "key"}


def test_a_model_holds_an_array_as_it_is():
    trpc.register(Vector)
    assert trip(Vector(values=np.arange(3))).values.tolist() == [0, 1, 2]


def test_an_attrs_class_fills_in_defaults_and_can_be_hashed():
    trpc.register(Limit)
    assert {trip(trpc.Unregistered("Limit", {"_most": 6, "added": 1}))} == {Limit(3)}


@pytest.mark.parametrize(
    ("cls", "fields", "error_type"),
    [
        (Message, {"role": "user", "text": ""}, pydantic.ValidationError),
        (Span, {"first_token": -1}, msgspec.ValidationError),
        (Span, {"first_token": "1"}, msgspec.ValidationError),
        (Limit, {"_most": -1}, ValueError),
    ],
)
def test_an_invalid_record_fails_with_its_librarys_own_error(cls, fields, error_type):
    trpc.register(cls)
    with pytest.raises(trpc.RPCEncodeError, match=rf"value\['k'\]: .*{cls.__name__}") as caught:
        trip({"k": trpc.Unregistered(cls.__name__, fields)})
    assert type(caught.value.cause) is error_type


def test_registering_pydantics_base_class_points_to_subclasses():
    with pytest.raises(TypeError, match="subclasses=True"):
        trpc.register(pydantic.BaseModel)
    trpc.register(pydantic.BaseModel, encode=dict, decode=dict)
    with pytest.raises(trpc.RPCEncodeError, match="subclasses=True"):
        encode(Ids([1]))
    trpc.register(pydantic.BaseModel, subclasses=True, encode=dict, decode=dict)
    assert trip(Ids([1])) == {"root": [1]}


@pytest.mark.parametrize("field", [Plugin, list[Plugin | None], pydantic.ImportString[int]])
def test_a_model_that_would_import_what_a_peer_names_cannot_be_registered(field):
    with pytest.raises(TypeError, match="ImportString"):
        trpc.register(pydantic.create_model("Outer", inner=(field, ...)))
    assert "this" not in sys.modules


@pytest.mark.parametrize("vast", [range(2**26), np.empty((2**40, 0))], ids=["range", "array"])
def test_pydantic_is_not_given_the_chance_to_make_a_vast_list_of_a_few_bytes(vast):
    trpc.register(Page)
    with pytest.raises(trpc.RPCEncodeError, match="send it a list"):
        trip(trpc.Unregistered("Page", {"items": vast}))
    assert trip([vast, Page(items=[1])])[1] == Page(items=[1])


@pytest.mark.worker
def test_a_model_output_keeps_its_items_and_each_is_sent_once():
    torch = pytest.importorskip("torch")
    outputs = pytest.importorskip("transformers.modeling_outputs")
    trpc.register(outputs.CausalLMOutput)
    output = outputs.CausalLMOutput(logits=torch.arange(1000.0), attentions=(torch.ones(1),))
    output["added"] = 1
    arrived = trip(output)
    assert list(arrived.keys()) == ["logits", "attentions", "added"]
    assert arrived[0] is arrived["logits"] is arrived.logits
    assert (arrived.logits.tolist(), arrived.loss, arrived[2]) == (output[0].tolist(), None, 1)
    assert len(encode(output)) < 2 * output.logits.nbytes
