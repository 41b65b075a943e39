"""A value's trip through the codec, and what it means to arrive the same."""

import collections
import dataclasses
import datetime as dt
import decimal
import struct
import tracemalloc

import pydantic
import pytest
from hypothesis import HealthCheck, settings

import trpc
from trpc._codec import Admitted, Decoder, Encoder, Received
from trpc._codec.cbor import TAG, head
from trpc._codec.parcel import allocate
from trpc._limits import LARGE, Limits


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
    )


def as_received(payload):
    """As the protocol hands it over: in writable memory of its own only if it is large."""
    if isinstance(payload, bytes):
        return payload
    if len(payload) <= LARGE:
        return Received(payload.body, memoryview(payload.data()))
    memory = allocate(len(payload))
    for _ in payload.copy_into(memory):
        pass
    return Received(payload.body, memory[: payload.data_size])


def encode(value, admitted=None, **limits):
    return Encoder(Limits(**limits), admitted).encode(value, "the value")


def decode(payload, admitted=None, **limits):
    return Decoder(Limits(**limits), None, admitted).decode(as_received(payload))


def trip(value, admitted=None, **limits):
    return decode(encode(value, admitted, **limits), admitted, **limits)


def exactly(value):
    """Compares equal only for the same types throughout, the same bits and the same order."""
    kind = type(value)
    if isinstance(value, list | tuple | collections.deque):
        return kind, [exactly(item) for item in value], getattr(value, "maxlen", None)
    if isinstance(value, dict):
        extras = [getattr(value, name, None) for name in ("default_factory", "_metadata")]
        return kind, [exactly(pair) for pair in value.items()], extras
    if kind is slice:
        return kind, exactly([value.start, value.stop, value.step])
    if hasattr(value, "shape") and hasattr(value, "tolist") and kind is not type:
        return kind, value.dtype, tuple(value.shape), repr(value.tolist())
    if kind in (set, frozenset):
        return kind, sorted(repr(exactly(member)) for member in value)
    if dataclasses.is_dataclass(value):
        return kind, [exactly(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if kind is float:
        return kind, "nan" if value != value else struct.pack("d", value)
    if kind in (range, complex, decimal.Decimal, dt.datetime, dt.time):
        return kind, repr(value)
    return kind, value


def admitting(*classes, **options):
    def endpoint(argument): ...

    endpoint.__annotations__ = {"argument": tuple[classes]}
    admitted = Admitted(**options)
    admitted.add([endpoint])
    return admitted


def arrive(value, *classes):
    """As an argument, alone. In a long list it must arrive the same."""
    client = admitting(type(value), *classes)
    server = admitting(type(value), *classes, only_parameters=True)
    alone = decode(encode(value, client), server)
    assert repr(decode(encode([value] * 20, client), server)) == repr([alone] * 20)
    return alone


def forged(cls, fields):
    return arrive(trpc.Unregistered(cls.__qualname__, fields), cls)


def model_of(annotation, default=..., **config):
    return pydantic.create_model("Model", __config__=config, x=(annotation, default))


def tagged(tag, *parts):
    """The payload of a tag that holds any parts at all."""
    payload = as_received(encode([*parts]))
    if isinstance(payload, bytes):
        return head(TAG, tag) + payload
    return Received(head(TAG, tag) + payload.body, payload.data)


def refusal_of(tag, *parts):
    """Why a receiver does not build it. Finding that out must take next to no memory."""
    payload = tagged(tag, *parts)
    tracemalloc.start()
    try:
        with pytest.raises(trpc.RPCEncodeError) as caught:
            Decoder(Limits()).decode(payload)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    return str(caught.value)
