"""Record classes are generated, with every way to convert a field that their kind has."""

import collections
import dataclasses
from typing import Annotated, Any, NamedTuple

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trpc

from .trips import admitting, decode, encode, exactly, seeded

TYPES = {
    int: st.integers(),
    float: st.floats(allow_nan=False),
    str: st.text(max_size=5),
    bytes: st.binary(max_size=5),
    list[int]: st.lists(st.integers(), max_size=20),
    tuple[str, ...]: st.lists(st.text(max_size=2), max_size=3).map(tuple),
}
ANY_VALUE = st.one_of(*TYPES.values(), st.none())
REQUIRED = object()


def doubled(value):
    """It keeps the type, and a second run shows."""
    return value if value is None else value * 2


class Field(NamedTuple):
    name: str
    annotation: Any
    default: Any
    # Where it is converted: by a validator of its own, by the class's hook, or nowhere.
    converted_by: str | None


def hook_for(fields, assign=object.__setattr__):
    def hook(self, *_):
        for field in fields:
            if field.converted_by == "hook":
                assign(self, field.name, doubled(getattr(self, field.name)))
        if hasattr(self, "__dict__"):
            vars(self)["_derived"] = [getattr(self, field.name) for field in fields]
        return self

    return hook


def all_by_hook(fields):
    return [field._replace(converted_by=field.converted_by and "hook") for field in fields]


def spec_of(field, annotation, wrap):
    if field.default is REQUIRED:
        return field.name, annotation
    return field.name, annotation, wrap(default_factory=lambda: field.default)


def validated(field, option):
    if field.converted_by != "validator":
        return field.annotation
    kind = pydantic.AfterValidator if option else pydantic.BeforeValidator
    return Annotated[field.annotation, kind(doubled)]


def make_dataclass(fields, option):
    specs = [spec_of(field, field.annotation, dataclasses.field) for field in fields]
    namespace = {"__post_init__": hook_for(all_by_hook(fields))}
    return dataclasses.make_dataclass("Record", specs, namespace=namespace, slots=option)


def make_container(fields, option):
    def post_init(self):
        hook_for(all_by_hook(fields))(self)
        self.update((field.name, getattr(self, field.name)) for field in fields)

    specs = [spec_of(field, field.annotation, dataclasses.field) for field in fields]
    bases = (collections.OrderedDict if option else dict,)
    namespace = {"__post_init__": post_init}
    return dataclasses.make_dataclass("Record", specs, bases=bases, namespace=namespace)


def make_named_tuple(fields, option):
    defaults = [field.default for field in fields if field.default is not REQUIRED]
    base = collections.namedtuple("Record", [field.name for field in fields], defaults=defaults)

    def new(cls, **given):
        values = zip(fields, base(**given), strict=True)
        return base.__new__(cls, *(doubled(v) if f.converted_by else v for f, v in values))

    return type("Record", (base,), {"__new__": new, **({"__slots__": ()} if option else {})})


def make_attrs(fields, option):
    def converting(self, attribute, value):
        object.__setattr__(self, attribute.name, doubled(value))

    members = {
        field.name: attrs.field(
            default=attrs.NOTHING if field.default is REQUIRED else field.default,
            converter=doubled if field.converted_by == "validator" else None,
            validator=converting if field.converted_by == "validator" else None,
        )
        for field in fields
    }
    body = {"__attrs_post_init__": hook_for(fields)}
    return attrs.make_class("Record", members, class_body=body, slots=option)


def make_struct(fields, option):
    specs = [spec_of(field, field.annotation, msgspec.field) for field in fields]
    namespace = {"__post_init__": hook_for(all_by_hook(fields), setattr)}
    return msgspec.defstruct("Record", specs, namespace=namespace, dict=option)


def make_model(fields, option):
    hook = hook_for(fields)
    members = {"__annotations__": {field.name: validated(field, option) for field in fields}}
    members |= {field.name: field.default for field in fields if field.default is not REQUIRED}
    if option:
        members |= {"model_post_init": hook, "_private": pydantic.PrivateAttr(0)}
    else:
        members["hook"] = pydantic.model_validator(mode="after")(hook)
    return type("Record", (pydantic.BaseModel,), members)


def make_pydantic_dataclass(fields, option):
    specs = [spec_of(field, validated(field, option), dataclasses.field) for field in fields]
    cls = dataclasses.make_dataclass("Record", specs, namespace={"__post_init__": hook_for(fields)})
    return pydantic.dataclasses.dataclass(cls)


MAKERS = [
    make_dataclass,
    make_container,
    make_named_tuple,
    make_attrs,
    make_struct,
    make_model,
    make_pydantic_dataclass,
]


@st.composite
def records(draw, make):
    fields = []
    for number in range(draw(st.integers(1, 4))):
        annotation = draw(st.sampled_from([*TYPES]))
        # None is a default that does not have the field's type.
        default = draw(st.just(REQUIRED) | st.none() | TYPES[annotation])
        converted_by = draw(st.sampled_from([None, "validator", "hook"]))
        fields.append(Field(f"field{number}", annotation, default, converted_by))
    fields.sort(key=lambda field: field.default is not REQUIRED)
    cls = make(fields, draw(st.booleans()))
    arguments = st.fixed_dictionaries(
        {f.name: TYPES[f.annotation] for f in fields if f.default is REQUIRED},
        optional={f.name: TYPES[f.annotation] for f in fields if f.default is not REQUIRED},
    )
    given = draw(st.lists(arguments, min_size=1, max_size=3)) * draw(st.sampled_from([1, 16]))
    return [field.name for field in fields], [cls(**each) for each in given]


def state(record, names):
    return (
        type(record),
        exactly([getattr(record, name) for name in names]),
        exactly(dict(sorted(getattr(record, "__dict__", {}).items()))),
        exactly([*record.items()]) if isinstance(record, dict) else None,
        getattr(record, "__pydantic_fields_set__", None),
    )


def check_arrival(names, sent):
    client, server = admitting(type(sent[0])), admitting(type(sent[0]), only_parameters=True)
    for sender, receiver in [(client, server), (server, client)]:
        arrived = decode(encode(sent, sender), receiver)
        assert [state(each, names) for each in arrived] == [state(each, names) for each in sent]


@pytest.mark.parametrize("make", MAKERS)
@seeded(40)
@given(data=st.data())
def test_a_record_that_its_constructor_made_arrives_equal(make, data):
    check_arrival(*data.draw(records(make)))


@pytest.mark.parametrize("make", [make for make in MAKERS if make is not make_named_tuple])
@seeded(30)
@given(data=st.data())
def test_a_record_that_was_changed_afterwards_arrives_equal_or_is_refused(make, data):
    names, sent = data.draw(records(make))
    assign = setattr if make is make_struct else object.__setattr__
    assign(sent[-1], data.draw(st.sampled_from(names)), data.draw(ANY_VALUE))
    try:
        check_arrival(names, sent)
    except trpc.RPCEncodeError:
        assert make in (make_struct, make_model, make_pydantic_dataclass)  # which check types
