"""Which classes an endpoint's annotations admit."""

import dataclasses
import enum
import functools
import sys
from collections.abc import AsyncIterator, Callable
from typing import (
    TYPE_CHECKING,
    Annotated,
    ClassVar,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import attrs
import msgspec
import pydantic
import pytest
from typing_extensions import TypeAliasType

import trpc
from trpc._codec import Admitted

from .trips import decode, encode, trip

if TYPE_CHECKING:
    import torch

pytestmark = pytest.mark.usefixtures("own_registry")
T = TypeVar("T")


class Kind(enum.Enum):
    LEAF = 1


@dataclasses.dataclass
class Leaf:
    kind: "Kind" = Kind.LEAF


@dataclasses.dataclass
class Tree:
    children: "list[Tree | Leaf]"
    weights: "torch.Tensor | None" = None


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


class LeafBox(Box[Leaf]):
    pass


class Row(NamedTuple):
    leaf: Leaf


class Options(TypedDict):
    leaf: NotRequired["Leaf"]


class Model(pydantic.BaseModel):
    later: "Later"


class Later(pydantic.BaseModel):
    leaf: Leaf


class Struct(msgspec.Struct):
    leaf: "Leaf"


@attrs.define
class Attrs:
    leaf: "Leaf"


@dataclasses.dataclass
class Unrelated:
    shared: ClassVar[Leaf]


@pydantic.dataclasses.dataclass(frozen=True)
class Checked:
    count: pydantic.PositiveInt = pydantic.Field(alias="n")


class Plugin(pydantic.BaseModel):
    entry: pydantic.ImportString


class Plugins(pydantic.BaseModel):
    plugins: list[Plugin]


def taking(*annotations, returns=None, **options):
    admitted = Admitted(**options)
    for annotation in annotations:

        def endpoint(argument): ...

        endpoint.__annotations__ = {"argument": annotation, "return": returns}
        admitted.add([endpoint])
    return admitted


@pytest.mark.parametrize(
    "annotation",
    [
        *(Leaf, "Leaf", list["Leaf"], Leaf | None, dict[str, tuple[Leaf, ...]]),
        *(AsyncIterator[Leaf], trpc.Stream[Leaf], Annotated[Leaf, "no such name"]),
        *(Tree, Box[Leaf], LeafBox, Row, Options, Model, Struct, Attrs),
        NewType("New", Leaf),
        TypeVar("Bound", bound=Leaf),
        TypeAliasType("Alias", list["Leaf"]),
        "tuple[torch.Tensor, Leaf] | Missing",
        "Missing[Leaf]",
    ],
    ids=str,
)
def test_a_class_is_admitted_through_fields_unions_and_generics(annotation):
    assert trip([Leaf(), Kind.LEAF], admitted=taking(annotation)) == [Leaf(), Kind.LEAF]


@pytest.mark.parametrize(
    "annotation",
    [Unrelated, Callable[[Leaf], Leaf], type[Leaf], Literal["Leaf"], Annotated[int, Leaf]],
    ids=str,
)
def test_a_class_that_is_mentioned_but_is_not_the_values_is_not_admitted(annotation):
    with pytest.raises(trpc.RPCEncodeError, match="name it in an endpoint's annotations"):
        encode(Leaf(), admitted=taking(annotation))


def test_each_kind_of_class_arrives_with_its_type():
    leaf = Leaf()
    values = [Tree([Tree([]), leaf]), Row(leaf), Struct(leaf), Attrs(leaf), Checked(n=1)]
    admitted = taking(*map(type, values), Model, Literal[Kind.LEAF])
    values.append(Model(later=Later(leaf=leaf)))
    assert repr(trip(values, admitted=admitted)) == repr(values)
    assert trip([leaf] * 50, admitted=admitted) == [leaf] * 50


def test_pydantic_validates_its_own_dataclass():
    with pytest.raises(trpc.RPCEncodeError, match="greater than 0"):
        trip(trpc.Unregistered("Checked", {"count": 0}), admitted=taking(Checked))


def test_a_server_builds_only_what_its_parameters_name():
    server = taking(Kind, returns=Row, only_parameters=True)
    client = taking(Kind, returns=Row)
    payload = encode(Row(Leaf()), admitted=server)
    assert decode(payload, client) == Row(Leaf())
    inert = trpc.Unregistered("Row", {"leaf": trpc.Unregistered("Leaf", {"kind": Kind.LEAF})})
    assert decode(payload, server) == inert


def test_nothing_is_admitted_to_the_whole_process():
    payload = encode(Kind.LEAF, admitted=taking(Kind))
    assert decode(payload) == trpc.Unregistered("Kind", "LEAF")


def test_an_explicit_registration_wins_even_if_it_comes_later():
    admitted = taking(Leaf)
    trpc.register(Leaf, name="leaf", encode=lambda _: 0, decode=lambda _: "my own")
    assert trip(Leaf(), admitted=admitted) == "my own"
    trpc.register(enum.Enum("Kind", "OTHER"))
    with pytest.raises(trpc.RPCEncodeError, match="has the same name"):
        encode(Kind.LEAF, admitted=admitted)


def test_of_two_classes_with_one_name_neither_is_admitted_until_one_is_registered():
    other = dataclasses.make_dataclass("Leaf", [])
    admitted = taking(Leaf, other)
    for value in (Leaf(), other(), trpc.Unregistered("Leaf", {})):
        with pytest.raises(trpc.RPCEncodeError, match="has the same name"):
            trip(value, admitted=admitted)
    assert trip(Kind.LEAF, admitted=admitted) is Kind.LEAF
    trpc.register(other, name="other.Leaf")
    assert trip([Leaf(), other()], admitted=admitted) == [Leaf(), other()]


def test_a_class_with_a_field_that_imports_is_not_admitted():
    admitted = taking(Plugins, Kind)
    for value in (
        Plugin(entry="math"),
        trpc.Unregistered("Plugin", {"entry": "this"}),
        trpc.Unregistered("Plugins", {"plugins": [{"entry": "this"}]}),
    ):
        with pytest.raises(trpc.RPCEncodeError, match="ImportString"):
            trip(value, admitted=admitted)
    assert "this" not in sys.modules
    assert trip(Kind.LEAF, admitted=admitted) is Kind.LEAF


def test_an_annotation_that_cannot_be_resolved_fails_only_what_uses_it():
    @dataclasses.dataclass
    class Local: ...

    broken = pydantic.create_model("Broken", field=("Nowhere", ...))
    admitted = taking("Local", "any old prose!", "1 / 0", 3, broken, pydantic.BaseModel, Kind)
    assert trip(Kind.LEAF, admitted=admitted) is Kind.LEAF
    with pytest.raises(trpc.RPCEncodeError, match="'Local' cannot be resolved"):
        encode(Local(), admitted=admitted)
    with pytest.raises(trpc.RPCEncodeError, match="pydantic cannot validate it"):
        trip(trpc.Unregistered("Broken", {}), admitted=admitted)


def _takes_a_leaf(first, leaf: "Leaf"): ...


class _Callable:
    def __call__(self, *leaves: "Leaf"): ...

    @functools.cache  # noqa: B019
    def cached(self, **leaves: "Leaf"): ...


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(_takes_a_leaf, 1),
        functools.partial(functools.partial(_Callable()), 1),
        functools.wraps(_takes_a_leaf)(eval("lambda *args: None", {})),
        _Callable(),
        _Callable().cached,
    ],
)
def test_annotations_are_found_through_wrappers(function):
    admitted = Admitted()
    admitted.add([function, print, max, dict])
    assert trip(Leaf(), admitted=admitted) == Leaf()


def test_a_services_nested_classes_and_type_arguments_are_admitted():
    class Store(Generic[T]):
        class Mode(enum.Enum):
            FAST = 1

        def put(self, item: T, mode: "Mode"): ...

    class Leaves(Store[Leaf]): ...

    admitted = Admitted()
    admitted.add([Leaves.put], Leaves)
    assert trip([Leaf(), Store.Mode.FAST], admitted=admitted) == [Leaf(), Store.Mode.FAST]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_missing_name_in_lazy_annotations_hides_nothing_else():
    scope = {"Leaf": Leaf, "__name__": __name__}
    exec("class Lazy:\n a: Missing\n b: Leaf\ndef f(a: Missing, b: Lazy): ...", scope)
    dataclasses.dataclass(scope["Lazy"])
    admitted = Admitted()
    admitted.add([scope["f"]])
    assert trip(scope["Lazy"](1, Leaf()), admitted=admitted).b == Leaf()
