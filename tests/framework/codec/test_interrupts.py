"""A signal's handler runs between any two steps of Python, and may raise, or use the codec too."""

import collections
import gc
import itertools
import pathlib
import sys
import threading

import numpy as np
import pytest

import trpc
from trpc._codec import Decoder, Encoder
from trpc._limits import Limits

from .strategies import Pair
from .trips import as_received, exactly

ENCODER, DECODER = Encoder(Limits()), Decoder(Limits())
VALUE = {
    "flat": {"a": 1},
    "records": [{"id": 1, "tags": ["a"]}, Pair((1,), {2})],
    "packed": [{"id": 1000 + n, "tags": ["a"]} for n in range(16)],
    ("others",): [np.ones(2), collections.OrderedDict(a=range(2)), pathlib.Path("a"), KeyError(1)],
}


def round_trip(value):
    return DECODER.decode(as_received(ENCODER.encode(value, "a value")))


def round_trip_as_arguments(value):
    payload, _ = ENCODER.encode_arguments("method", [value], {})
    return DECODER.decode_arguments(as_received(payload))[0][0]


def fail_to_rebuild(value):
    try:
        round_trip([value, trpc.Unregistered("tests.values.Pair", {})])
    except trpc.RPCEncodeError:
        return value


def with_handler_at_calls(handler, function, value):
    """Python looks for signals as each of its functions starts, whoever has called it."""
    earlier = sys.gettrace()
    gc.disable()  # its callbacks are other libraries' code
    sys.settrace(lambda frame, event, _: handler(frame))
    try:
        return function(value)
    finally:
        sys.settrace(earlier)
        gc.enable()


@pytest.mark.parametrize("function", [round_trip, round_trip_as_arguments, fail_to_rebuild])
@pytest.mark.parametrize("value", [VALUE, {"flat": 1}], ids=["nested", "flat"])
def test_ctrl_c_is_raised_wherever_it_lands(function, value):
    function(value)  # so that every run makes the same calls
    for landing in itertools.count():
        calls = itertools.count()
        interrupt = KeyboardInterrupt()

        def handler(frame, calls=calls, landing=landing, interrupt=interrupt):
            # The tracer also hears of a generator that is being closed, where no signal is handled.
            if frame.f_code.co_name != "<genexpr>" and next(calls) == landing:
                raise interrupt

        try:
            with_handler_at_calls(handler, function, value)
        except KeyboardInterrupt as raised:
            assert raised is interrupt
        else:
            assert next(calls) == landing > 5, "the interrupt was swallowed"
            return


def test_a_handler_may_use_the_codec_wherever_it_lands():
    other = [Pair(bytearray(b"b"), {"key": np.zeros(3)})]
    arrivals = []
    arrived = with_handler_at_calls(lambda _: arrivals.append(round_trip(other)), round_trip, VALUE)
    assert repr(arrived) == repr(VALUE)
    assert {repr(arrival) for arrival in arrivals} == {repr(other)}


def test_threads_share_an_encoder_and_a_decoder_while_one_changes_what_is_sent():
    shared = {"list": [], "dict": {}}
    problems = []

    def send(number):
        own = [Pair(np.full(3, number), {f"key {n}": n}) for n in range(20)]
        for _ in range(50):
            arrived = round_trip([own, shared])
            if exactly(arrived[0]) != exactly(own) or arrived[1].keys() != shared.keys():
                problems.append(arrived)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    threads = [threading.Thread(target=send, args=(number,)) for number in range(3)]
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            for number in range(30):
                shared["list"].append([number])
                shared["dict"][number] = number
            shared["list"].clear()
            shared["dict"].clear()
    finally:
        sys.setswitchinterval(interval)
    assert not problems
