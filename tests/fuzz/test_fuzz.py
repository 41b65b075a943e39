"""The fuzzer's own parts, without atheris, and what it has found."""

import random

import cbor2
import pytest

import trpc
from trpc._codec import Decoder, tags
from trpc._errors import ProtocolError
from trpc._limits import Limits

from .seeds import seeds
from .targets import feed
from .trees import BODY, TAG, cbor_of, mutate


def test_every_seed_is_accepted():
    refusals = [(seed, feed(cbor2.dumps(seed))) for seed in seeds()]
    assert [pair for pair in refusals if pair[1] is not None] == []


def test_a_mutated_seed_is_accepted_or_refused_cleanly():
    dice = random.Random(0)
    originals = seeds()
    donors = [steps for _, steps in originals]
    outcomes = set()
    for _ in range(2000):
        target, steps = cbor2.loads(cbor2.dumps(dice.choice(originals)))
        mutate(steps, dice, lambda data: data[: dice.randrange(len(data) + 1)], donors)
        outcomes.add((target, feed(cbor2.dumps([target, steps])) is None))
    assert len(outcomes) == 8  # each target both accepts and refuses


@pytest.mark.parametrize("dtype", ["S0", "U0", "S", "U"])
def test_an_array_with_items_of_no_size_never_shows_the_receivers_memory(dtype):
    # numpy makes such items one character wide, and leaves them as it found them.
    body = cbor_of([TAG, tags.ARRAY, [dtype, 0, [1000], 0]])
    try:
        array = Decoder(Limits()).decode(body)
    except ProtocolError:
        return
    assert array.nbytes == 0


def test_unregistered_keys_of_one_type_do_not_all_collide():
    keys = [trpc.Unregistered("Key", {"id": number, "path": [number]}) for number in range(100)]
    assert len(set(map(hash, keys))) > 90


def test_an_input_that_allocates_much_is_a_find():
    trpc.register(type("Greedy", (), {}), name="fuzz.Greedy", encode=list, decode=list)
    body = [TAG, tags.REGISTERED, ["fuzz.Greedy", [TAG, tags.RANGE, [0, 2**18, 1]]]]
    with pytest.raises(AssertionError, match="allocated much"):
        feed(cbor2.dumps(["values", [["value", [BODY, body], b""]]]))
